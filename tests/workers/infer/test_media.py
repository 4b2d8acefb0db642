import base64
import json
import socket
from dataclasses import dataclass

import anyio
import pytest

from ditto_trio._support.messages import MEDIA_TOKENS, content_of, estimate_tokens
from ditto_trio.checkpoints import Checkpoint, SqliteCheckpointStore
from ditto_trio.contracts import (
    ContractError,
    Media,
    Message,
    NodeType,
    NoWorkerAvailableError,
    ToolCall,
    from_json,
    to_json,
)
from ditto_trio.runtime import Graph, Runtime
from ditto_trio.testing import ScriptedProvider
from ditto_trio.transports import create_ipc_transport, serve_worker_ipc
from ditto_trio.workers import infer
from tests.support.infer import (
    ALL_KINDS,
    HELLO,
    call,
    sample,
    scripted,
    sent,
    served,
    text_reply,
    tool_result,
)
from tests.support.model_server import Reply

pytestmark = pytest.mark.anyio

CHAT = "openai-compatible"
PNG = Media(data=b"\x89PNG picture", media_type="image/png")
PDF = Media(data=b"%PDF paper", media_type="application/pdf", name="a.pdf")
DATA, URL = PNG["data"], "https://pictures.invalid/cat.png?signature=secret"
AS_URL = f"data:image/png;base64,{DATA}"
IMAGES = {
    CHAT: {"type": "image_url", "image_url": {"url": AS_URL}},
    "openai-responses": {"type": "input_image", "image_url": AS_URL, "detail": "auto"},
    "anthropic": {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": DATA}},
    "gemini": {"inlineData": {"mimeType": "image/png", "data": DATA}},
}
DRAW = NodeType("ART.DRAW", type(None), Message)
CALLS = [ToolCall(id="c1", name="look"), ToolCall(id="c2", name="look")]


@pytest.fixture
def anyio_backend():
    """Nothing here depends on the event loop."""
    return "trio"


def asking(*content):
    return [Message(role="user", content=list(content))]


def after_a_tool_gave(content):
    asked = Message(role="assistant", content="", metadata={"actionRequests": to_json(CALLS)})
    return [*HELLO, asked, tool_result(CALLS[0], content), tool_result(CALLS[1], "Nothing")]


def turns(request):
    return request.json.get("messages") or request.json.get("input") or request.json["contents"]


def parts(request):
    return turns(request)[0].get("content") or turns(request)[0]["parts"]


def test_media_survives_json_and_shows_neither_bytes_nor_a_signature():
    message = from_json(Message, json.loads(json.dumps(to_json(asking("See", PDF)[0]))))
    assert (Media.from_part(message.content[1]).data, from_json(Media, to_json(PDF))) == (b"%PDF paper", PDF)
    assert (repr(PNG), "secret" in repr(Media(url=URL))) == ("<Media image/png, 12 bytes>", False)


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({}, "either"),
        ({"data": b"x", "url": URL}, "either"),
        ({"data": b"x"}, "media_type"),
        ({"data": b"x", "media_type": "png"}, "media_type"),
        ({"data": "text", "media_type": "image/png"}, "bytes"),
        ({"url": "cat.png"}, "pass its bytes"),
    ],
)
def test_wrong_media_is_refused_at_once(fields, complaint):
    with pytest.raises(ContractError, match=complaint):
        Media(**fields)


def test_media_is_lifted_out_of_any_value():
    @dataclass
    class Report:
        charts: list[Media]

    assert content_of(Report([PNG])) == [{"type": "json", "data": {"charts": ["[image/png]"]}}, PNG]
    assert (content_of(["See", PNG]), content_of({"a": [1]})) == (
        [{"type": "text", "text": "See"}, PNG],
        None,
    )


@pytest.mark.parametrize("kind", ALL_KINDS)
async def test_our_image_and_every_vendors_become_this_vendors(kind):
    text, *images = parts(await sent(kind, asking("See", PNG, *IMAGES.values())))
    assert (text["text"], images) == ("See", [IMAGES[kind]] * 5)


@pytest.mark.parametrize(
    ("kind", "document", "link"),
    [
        (
            CHAT,
            '"file": {"filename": "a.pdf", "file_data": "data:application/pdf',
            '"image_url": {"url": "https',
        ),
        ("openai-responses", '"input_file", "filename": "a.pdf"', '"image_url": "https'),
        ("anthropic", '"document", "source": {"type": "base64"', '"image", "source": {"type": "url"'),
        ("gemini", '"inlineData": {"mimeType": "application/pdf"', '"fileData": {"mimeType": "image/png"'),
    ],
)
async def test_documents_links_and_text_files_are_translated(kind, document, link):
    notes = Media(data="Año".encode(), media_type="text/plain; charset=utf-8")
    first, second, third = parts(await sent(kind, asking(PDF, Media(url=URL), notes)))
    assert (document in json.dumps(first), link in json.dumps(second), third["text"]) == (True, True, "Año")


@pytest.mark.parametrize("kind", ALL_KINDS)
@pytest.mark.parametrize("image", [PNG, IMAGES[CHAT]])
async def test_image_in_a_tool_result_is_an_image_and_the_results_stay_together(kind, image):
    text = json.dumps(turns(await sent(kind, after_a_tool_gave(["Here", image]))))
    assert (text.count(DATA), json.dumps(IMAGES[kind]) in text) == (1, True)
    if kind in (CHAT, "gemini"):
        assert text.index("Here") < text.index("Nothing") < text.index(DATA)


@pytest.mark.parametrize(
    ("kind", "dialect", "media", "named"),
    [
        (CHAT, "deepseek", PNG, "image/png"),
        (CHAT, "ollama", Media(url=URL), "image/png at a URL"),
        ("anthropic", None, Media(data=b"ID3", media_type="audio/mpeg"), "audio/mpeg"),
        ("gemini", None, {"type": "image", "source": {"type": "file", "file_id": "f1"}}, "another vendor"),
    ],
)
async def test_what_a_vendor_cannot_take_is_an_error_in_a_prompt_and_words_in_a_result(
    kind, dialect, media, named
):
    async with served(Reply(), kind=kind, provider={"dialect": dialect}) as (runtime, server):
        error = (await sample(runtime, asking("See", media))).error
    assert (error.code, named in error.message, server.requests) == ("INVALID_INPUT", True, [])
    body = (await sent(kind, after_a_tool_gave([media]), provider={"dialect": dialect})).body.decode()
    assert ("Left out" in body, named in body, DATA in body, "secret" in body) == (True, True, False, False)


async def test_budgets_do_not_count_an_image_by_its_bytes():
    (message,), budget = (
        asking(Media(data=bytes(1_000_000), media_type="image/png")),
        infer.TokenBudget(10**7),
    )
    async with scripted(ScriptedProvider("A void."), budget=budget) as runtime:
        await sample(runtime, [message], generation=infer.GenerationConfig(max_tokens=1))
    assert MEDIA_TOKENS < estimate_tokens(message) < budget.spent < MEDIA_TOKENS + 100


async def test_judge_sees_an_image_and_not_its_base64():
    provider = ScriptedProvider({"issues": [], "assessment": {"summary": "Fine."}})
    target = infer.ReflectTarget(result=Message(role="assistant", content="A cat."))
    async with scripted(provider) as runtime:
        await call(
            runtime, infer.REFLECT, infer.ReflectInput(mode="critique", target=target, messages=asking(PNG))
        )
    text, image = provider.requests[0].messages[1].content
    assert (base64.b64encode(PNG.data).decode() in text, image) == (False, PNG)


@pytest.mark.parametrize("kind", ALL_KINDS)
async def test_another_vendors_text_part_is_its_text_in_every_role(kind):
    marked = [{"type": "text", "text": "Words", "cache_control": {"type": "ephemeral"}}]
    history = [
        Message(role=role, content=marked) for role in ("system", "system", "user", "assistant", "user")
    ]
    body = (await sent(kind, history)).body
    assert (body.count(b'"Words"'), b"cache_control" in body) == (5, kind in (CHAT, "anthropic"))


async def test_media_reaches_the_vendor_after_a_checkpoint_and_a_transport(tmp_path):
    async def draw(_, ctx):
        drawn.append(1)
        return Message(role="user", content=["See", PNG])

    async def look(plan):
        question = (
            await plan.run(Graph("draw").node("draw", DRAW, [], lambda *_: None, handler=draw), None)
        )["draw"]
        ask = Graph("ask").node("ask", infer.SAMPLE, [], lambda *_: infer.SampleInput(messages=[question]))
        return (await plan.run(ask, None))["ask"].unwrap().text

    drawn, (ours, theirs) = [], socket.socketpair()
    with ours, theirs:
        async with (
            SqliteCheckpointStore(tmp_path / "runs.sqlite") as store,
            anyio.create_task_group() as group,
            served(text_reply(CHAT, "A cat")) as (far, server),
            Runtime() as runtime,
        ):
            with pytest.raises(NoWorkerAvailableError):
                await runtime.plan(look, checkpoint=Checkpoint(store, "run"))
            await group.start(serve_worker_ipc, far, theirs)
            async with create_ipc_transport(id="far", channel=ours) as transport:
                await transport.register_workers(runtime, [infer.SAMPLE])
                assert await runtime.plan(look, checkpoint=Checkpoint(store, "run")) == "A cat"
    assert (drawn, parts(server.requests[0])[1]) == ([1], IMAGES[CHAT])
