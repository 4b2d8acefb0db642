import itertools
import json
import math

import pytest

from ditto_trio import ContractError, DittoError, RunRecord
from ditto_trio.report import dump_record, load_record, render_timeline
from tests.support.lab import gives, graph_of, raises
from tests.support.records import SECRETS, TRIP, record_of, record_with_secrets, trip, troubled_graph

pytestmark = pytest.mark.anyio


def edited(change):
    data = json.loads(TRIP.read_bytes())
    change(data)
    return json.dumps(data)


def test_stored_version_1_is_read_and_written_back_unchanged():
    record = trip()
    assert [graph.graph_id for graph in record.graphs] == ["research", "book"]
    assert record.steps is record.graphs[1].steps
    hotel, guide = record.steps["reserve hotel"], record.steps["write guide"]
    assert (record.stop_reason, hotel.status, hotel.input) == ("error", "failed", "hotel")
    assert (hotel.error.type, hotel.error.message) == ("SoldOut", "No room is left.")
    assert (guide.usage.output_tokens, guide.worker.worker_id) == (871, "model")
    assert dump_record(record, payloads=True) == TRIP.read_text(encoding="utf-8")


async def test_loaded_record_prints_and_draws_like_the_live_one():
    async def nest(ctx):
        await ctx.run(graph_of("inner", leaf=gives(1)), None)

    for record in (
        await record_of(troubled_graph(), error_grace=0),
        await record_of(graph_of(outer=nest)),
        RunRecord(),
    ):
        loaded = load_record(dump_record(record, payloads=True))
        assert (str(loaded), list(loaded.steps)) == (str(record), list(record.steps))
        assert render_timeline(loaded, payloads=True) == render_timeline(record, payloads=True)


async def test_payloads_and_messages_are_saved_only_when_asked_for():
    record = await record_with_secrets()
    full = dump_record(record, payloads=True)
    assert all(secret in full for secret in SECRETS)
    for text in (dump_record(record), dump_record(load_record(full))):
        assert [secret for secret in SECRETS if secret in text] == []
        error = load_record(text).steps["b"].error
        assert (error.type, error.message) == ("LookupError", None)
        assert error.raised_at.startswith("records.py:")


async def test_error_group_is_known_by_its_first_member():
    group = ExceptionGroup("both", [DittoError("no", code="SOLD_OUT"), KeyError()])
    record = RunRecord()
    with pytest.raises(ExceptionGroup):
        await record_of(graph_of(a=raises(group)), record=record)
    assert load_record(dump_record(record)).steps["a"].error.code == "SOLD_OUT"


class Unprintable(LookupError):
    def __repr__(self):
        raise RuntimeError("half built")

    __str__ = __repr__


def circular():
    loop = []
    loop.append(loop)
    return loop


@pytest.mark.parametrize(
    ("make", "saved"),
    [
        (lambda: math.nan, "nan"),
        (circular, "[[...]]"),
        (itertools.count, "count(0)"),
        (lambda: {"ids": itertools.count()}, "{'ids': count(0)}"),
        (lambda: b"\xff", "b'\\xff'"),
        (Unprintable, "<Unprintable>"),
        (lambda: "caf\udce9", "caf?"),
    ],
)
async def test_output_with_no_json_form_is_saved_as_text(make, saved):
    text = dump_record(await record_of(graph_of(a=gives(make()))), payloads=True)
    assert load_record(text.encode()).steps["a"].output == saved


async def test_error_that_cannot_be_printed_is_saved_without_its_message():
    text = dump_record(await record_of(graph_of(a=raises(Unprintable()))), payloads=True)
    assert load_record(text).steps["a"].error.type == "Unprintable"


def test_fields_of_a_later_release_and_a_byte_order_mark_are_ignored():
    text = edited(lambda data: data["graphs"][0]["steps"][0].update(cost=3))
    assert str(load_record(f"\ufeff{text}")) == str(load_record(text.encode("utf-8-sig"))) == str(trip())


def test_later_version_is_refused_with_advice():
    with pytest.raises(ContractError, match=r"version 2.*Upgrade") as caught:
        load_record(edited(lambda data: data.update(version=2)))
    assert caught.value.code == "UNSUPPORTED_FORMAT"


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "not JSON"),
        (b"\xff\xfe\xfd", "not JSON"),
        ("[" * 100_000, "not JSON"),
        ("[]", "dump_record"),
        (edited(lambda data: data.pop("graphs")), "graphs"),
        (edited(lambda data: data["graphs"][1]["steps"][2].update(status="fine")), r"steps\[2\].status"),
        (edited(lambda data: data["graphs"][0].update(startedAt=math.nan)), "not a JSON number"),
        (edited(lambda data: data["graphs"][0].update(parent={"runId": "x", "stepId": "y"})), "parent"),
    ],
    ids=lambda value: value[:12],
)
def test_what_is_not_a_record_is_refused(text, complaint):
    with pytest.raises(ContractError, match=complaint):
        load_record(text)
