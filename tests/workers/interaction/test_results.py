import pytest

from ditto_trio.contracts import ContractError, ErrorInfo, to_json
from ditto_trio.workers.interaction import OBSERVE, OUTPUT, InteractionError, OutputReceipt
from tests.support.tool_calls import runtime_with

pytestmark = pytest.mark.anyio

SUCCESS = {"callId": "1", "source": "look", "status": "success"}
DELIVERY = {"deliveryId": "d", "message": {"role": "assistant", "content": "hi"}}


def text(value):
    return {"type": "text", "text": value}


@pytest.mark.parametrize(
    ("fields", "content"),
    [
        ({"content": "hi"}, "hi"),
        ({"content": [text("hi")]}, "hi"),
        ({"content": [text("a"), text("b")]}, [text("a"), text("b")]),
        ({"content": [text("a"), 1]}, [{"type": "json", "data": [text("a"), 1]}]),
        ({"structuredContent": False}, [{"type": "json", "data": False}]),
        (
            {
                "status": "timeout",
                "error": {"code": "SLOW", "message": "Too slow."},
                "content": "part",
                "structuredContent": {"n": 1},
                "references": [{"uri": "u", "mediaType": "text/plain"}],
                "metadata": {"a_b": 1},
            },
            [
                text("timeout: SLOW: Too slow."),
                text("part"),
                {"type": "json", "data": {"n": 1}},
                {"type": "reference", "reference": {"uri": "u", "mediaType": "text/plain"}},
            ],
        ),
    ],
)
async def test_an_observation_has_the_parts_in_order_and_every_other_field(fields, content):
    result = {**SUCCESS, **fields}
    async with runtime_with() as runtime:
        observation = await runtime.invoke(OBSERVE, {"result": result})
    result.pop("content", None)
    assert to_json(observation) == {**result, "message": {"role": "tool", "name": "look", "content": content}}


@pytest.mark.parametrize(
    "fields", [{}, {"status": "failed"}, {"content": "a", "callId": ""}, {"status": "ok"}]
)
async def test_an_invalid_result_is_not_observed(fields):
    async with runtime_with() as runtime:
        with pytest.raises(ContractError):
            await runtime.invoke(OBSERVE, {"result": {**SUCCESS, **fields}})


class Sink:
    def __init__(self, receipt):
        self.receipt = receipt
        self.delivered = []

    async def deliver(self, input, ctx):
        self.delivered.append(input.message.content)
        return self.receipt


@pytest.mark.parametrize(
    "receipt",
    [
        OutputReceipt(delivery_id="d", status="accepted"),
        OutputReceipt(delivery_id="d", status="unknown", error=ErrorInfo(code="LOST", message="No answer.")),
    ],
)
async def test_output_gives_the_receipt_and_neither_retries_nor_drops_repeats(receipt):
    sink = Sink(receipt)
    async with runtime_with(output=sink) as runtime:
        assert [await runtime.invoke(OUTPUT, DELIVERY) for _ in range(2)] == [receipt] * 2
        with pytest.raises(ContractError, match="deliveryId"):
            await runtime.invoke(OUTPUT, {**DELIVERY, "deliveryId": " "})
    assert sink.delivered == ["hi", "hi"]


@pytest.mark.parametrize(
    "receipt",
    [None, {"deliveryId": "other", "status": "accepted"}, {"deliveryId": "d", "status": "rejected"}],
)
async def test_a_bad_receipt_raises_and_says_that_delivery_may_have_happened(receipt):
    async with runtime_with(output=Sink(receipt)) as runtime:
        with pytest.raises(InteractionError, match="may have been delivered"):
            await runtime.invoke(OUTPUT, DELIVERY)
