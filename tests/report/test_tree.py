"""One record shows plans, graphs and steps as a tree, however it is looked at."""

import json
import re
from contextlib import suppress

import pytest

from ditto_trio import ContractError, RunRecord, StopSignal
from ditto_trio.report import dump_record, load_record, render_timeline
from tests.support.lab import DO, Gate, background, gives, graph_of, lab, raises
from tests.support.records import AGENTS, agents, record_of_agents, trip

pytestmark = pytest.mark.anyio

TREE = [
    (0, "agent support", "failed", 70),
    (1, "model", "succeeded", 35),
    (1, "tools", None, None),
    (2, "look_up", "succeeded", None),
    (2, "stock", "succeeded", None),
    (1, "agent researcher", "failed", 35),
    (2, "model", "succeeded", 35),
    (2, "search", "failed", None),
    (1, "refund", "failed", None),
]


def tree(record):
    return [(row.depth, row.name, row.status, row.tokens) for row in record.summary().rows]


async def record_of_plan(fn):
    record = RunRecord()
    async with lab() as runtime:
        with suppress(LookupError):
            await runtime.plan(fn, record=record)
    return record


async def test_agents_and_tools_go_by_name_and_an_agent_has_the_tokens_of_all_inside_it():
    record = await record_of_agents()
    assert tree(record) == TREE
    summary = record.summary()
    assert (summary.tokens, summary.failed_step.label, type(summary.error)) == (70, "refund", IndexError)


async def test_saved_tree_prints_and_draws_like_the_live_one_and_keeps_messages_out():
    record = await record_of_agents()
    loaded = load_record(dump_record(record, payloads=True))
    assert str(loaded) == str(record)
    assert render_timeline(loaded, payloads=True) == render_timeline(record, payloads=True)
    assert "no such order" not in dump_record(record) + render_timeline(record) + str(record)


def test_stored_tree_is_read_and_written_back_unchanged():
    assert tree(agents()) == TREE
    assert dump_record(agents(), payloads=True) == AGENTS.read_text(encoding="utf-8")


def test_table_gives_an_agent_a_line_with_its_tokens_and_its_error():
    lines = str(agents()).splitlines()
    assert re.fullmatch(r"agent support: +\(failed\) .* 70  IndexError", lines[1])
    assert re.fullmatch(r"  agent researcher: +\(failed\) .* 35  KeyError", lines[6])
    assert "call_0" not in str(agents())


@pytest.mark.parametrize(("where", "field"), [("plans", "parent"), ("graphs", "plan")])
@pytest.mark.parametrize("number", [-1, 2])
def test_saved_record_that_names_a_missing_plan_is_refused(where, field, number):
    data = json.loads(AGENTS.read_bytes())
    data[where][1][field] = number
    with pytest.raises(ContractError, match=rf"{where}\[1\].{field}"):
        load_record(json.dumps(data))


async def test_plan_inside_a_step_is_under_that_step_and_the_calls_own_plan_has_no_heading():
    async def innermost(plan):
        await plan.invoke(DO, gives(1))

    async def inner(plan):
        await plan.plan(innermost)

    async def nest(ctx):
        await ctx.plan(inner)
        await ctx.invoke(DO, gives(2))

    async def outer(plan):
        await plan.run(graph_of(top=nest), None)

    rows = [row[:2] for row in tree(await record_of_plan(outer))]
    assert rows == [(0, "g"), (1, "top"), (2, "inner"), (3, "innermost"), (4, DO), (2, DO)]


async def test_error_of_a_plans_own_is_not_blamed_on_a_step_whose_error_it_caught():
    async def body(plan):
        with suppress(KeyError):
            await plan.invoke(DO, raises(KeyError()))
        raise IndexError

    record = await record_of_plan(body)
    summary = record.summary()
    assert (summary.failed_step, summary.stopped_at) == (None, record.stopped_at)
    assert re.match(r"Stopped by an error at .* \(IndexError\)\. 1 failed", str(record).splitlines()[-1])


async def test_call_that_returned_a_failure_did_not_run_to_its_end():
    record = await record_of_plan(lambda plan: plan.invoke(DO, gives(1)))
    record.error = LookupError()
    assert str(record).splitlines()[-1].startswith("Ended with an error (LookupError). ")


async def test_stopped_agent_has_not_failed():
    record, gate, signal = RunRecord(), Gate(), StopSignal()

    async def wait(plan):
        await plan.invoke(DO, gate)

    async with lab() as runtime:
        async with background(runtime.plan, wait, name="agent a", record=record, signal=signal):
            await gate.started.wait()
            assert tree(record)[0][2] == "running"
            signal.stop(grace=0)
    assert (tree(record)[0][2], record.summary().error) == ("stopped", None)


def test_only_steps_that_were_running_at_the_stop_were_told_to_stop():
    told = [row.name for row in trip().summary().rows if row.depth and row.stopped_at]
    assert told == ["reserve flight", "write guide", "compare tours"]


def test_doubt_about_an_earlier_attempt_is_printed_and_saved():
    record = trip()
    record.graphs[0].steps["weather"].unknown_attempts = 1
    assert " 2 (1 unknown)" in str(load_record(dump_record(record)))
