import pytest

from ditto_trio import RunRecord, StopSignal, Usage
from tests.support.lab import DO, Gate, background, gives, graph_of, lab, step
from tests.support.records import SECRETS, record_of, record_with_secrets, trip

pytestmark = pytest.mark.anyio

TRIP = """\
step              node                    status          start      took  worker  attempts  tokens  error
research:
  read request    INFER.REASONING.SAMPLE  succeeded      0.2 ms  111.2 ms  model                212
  weather         TRAVEL.FORECAST         succeeded    111.6 ms  121.3 ms  travel         2
  visa rules      TRAVEL.SEARCH           skipped
book:                                     (error)
  find flights    TRAVEL.SEARCH           succeeded    233.8 ms  121.2 ms  travel
  reserve flight  TRAVEL.RESERVE          drained      355.1 ms  421.5 ms  travel
  find hotels     TRAVEL.SEARCH           succeeded    233.8 ms  160.8 ms  travel
  reserve hotel   TRAVEL.RESERVE          failed       394.7 ms  171.0 ms  travel                    SoldOut
  write guide     INFER.REASONING.SAMPLE  drained      233.9 ms  452.0 ms  model              1,273
  compare tours   TRAVEL.SEARCH           cancelled    234.3 ms  733.1 ms  travel
  confirm         INFER.REASONING.SAMPLE  not started
Stopped by an error at 565.5 ms. 4 succeeded, 1 skipped, 2 drained, 1 failed, \
1 cancelled, 1 not started in 967.6 ms, 1,485 tokens."""


def test_table_shows_every_step_and_when_the_stop_began():
    assert str(trip()) == TRIP


async def test_table_holds_no_payload_and_no_error_message():
    table = str(await record_with_secrets())
    assert "LookupError" in table
    assert [secret for secret in SECRETS if secret in table] == []


async def test_nested_calls_are_indented_under_their_step_and_their_tokens_count_once():
    class Reply:
        usage = Usage(input_tokens=3, output_tokens=4)

    async def outer(ctx):
        await ctx.invoke(DO, gives(None))
        return (await ctx.run(graph_of("inner", leaf=gives(Reply)), None))["leaf"]

    _, *rows, footer = str(await record_of(graph_of(top=outer, next=step(gives(1), "top")))).splitlines()
    names = [(len(row) - len(row.lstrip()), row.split()[0]) for row in rows]
    assert names == [(0, "g:"), (2, "top"), (4, DO), (4, "inner:"), (6, "leaf"), (2, "next")]
    assert footer.startswith("Ran to its end. 4 succeeded in ")
    assert footer.endswith(", 7 tokens.")


async def test_control_characters_are_spelled_out_and_wide_ones_keep_the_columns():
    _, _, *rows, _ = str(await record_of(graph_of(**{"a\n\x1b[2J": gives(1), "茶茶": gives(1)}))).splitlines()
    assert [row.partition(DO)[0] for row in rows] == ["  a\\n\\x1b[2J  ", "  茶茶        "]


async def test_footer_follows_a_call_from_before_its_start_to_its_stop():
    record, gate, signal = RunRecord(), Gate(), StopSignal()
    assert str(record) == "Nothing has run."
    async with lab() as runtime, background(runtime.invoke, DO, gate, record=record, signal=signal):
        await gate.started.wait()
        assert str(record).splitlines()[-1].startswith("Still running. 1 running")
        signal.stop(grace=0)
    assert str(record).splitlines()[-1].startswith("Stopped on request at ")
