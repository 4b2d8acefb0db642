import pytest

from ditto_trio import LoopLimitError, RunRecord
from ditto_trio.agentfiles import AgentFileError
from tests.support.agent_files import agent, call, count, graph, leaf, op, ref, repeat, run, when

pytestmark = pytest.mark.anyio


def reaches(number, path="result"):
    return op("gte", ref(path), number)


async def test_nodes_may_come_in_any_order_and_the_default_output_has_them_all():
    main = graph(leaf("b", "a", input=[ref("nodes.a")]), leaf("a", input=ref("input")))
    assert await run(agent(main), 1) == {"b": [1], "a": 1}


async def test_a_false_condition_skips_all_that_follows_and_branches_rejoin_in_the_output():
    main = graph(
        leaf("route", input=ref("input")),
        leaf("yes", "route"),
        leaf("no", "route", input="no"),
        leaf("both", "yes", "no"),
        conditions=[when("route", "yes", ref("result")), when("route", "no", op("not", ref("input")))],
        output=[ref("nodes.yes", "skipped"), ref("nodes.no.deep.path", "none"), ref("nodes.both.x")],
    )
    record = RunRecord()
    assert await run(agent(main), True, record=record) == [None, "none", None]
    assert [record.steps[id].status for id in ("yes", "no", "both")] == ["succeeded", "skipped", "skipped"]
    assert await run(agent(main), False) == ["skipped", "none", None]
    with pytest.raises(AgentFileError, match="must give a boolean"):
        await run(agent(main), 1)


async def test_conditions_may_sit_on_the_input_and_the_output():
    main = graph(
        leaf("a", input=ref("input")),
        conditions=[
            when("@input", "a", reaches(1)),
            when("a", "@output", reaches(2)),
            when("@input", "@output", reaches(3)),
        ],
        output=[ref("nodes.a", "no a"), ref("input", "no input")],
    )
    outputs = [await run(agent(main), number) for number in range(4)]
    assert outputs == [["no a", "no input"], ["no a", "no input"], [2, "no input"], [3, 3]]
    assert await run(agent(graph(leaf("a", input=1), conditions=[when("a", "@output", False)]))) == {
        "a": None
    }


@pytest.mark.parametrize("output", [{"ok": 1}, {}])
async def test_an_unmet_requirement_fails_the_run_before_dependants_start(output):
    main = graph(leaf("a", input=ref("input"), require={"path": "ok", "equals": True}), leaf("b", "a"))
    record = RunRecord()
    with pytest.raises(AgentFileError, match='at "ok", where true is required') as caught:
        await run(agent(main), output, record=record)
    (fault,) = caught.value.diagnostics
    assert (fault.path, fault.graph_id, fault.node_id) == ("/graphs/main/nodes/0/require", "main", "a")
    statuses = {id: step.status for id, step in record.steps.items()}
    assert statuses == {"a": "succeeded", "a:require": "failed", "b": "not_started"}
    assert await run(agent(main), {"ok": True}) == {"a": {"ok": True}, "b": None}


async def test_a_subgraph_runs_between_the_calls_dependencies_and_its_dependants():
    inner = graph(leaf("x", input=ref("input")), leaf("y"), leaf("unread", "y"), output=[ref("nodes.x")])
    middle = graph(call("deep", "inner", input=ref("input.n")))
    main = graph(
        leaf("a", input=5),
        call("c", "middle", "a", input={"n": ref("nodes.a")}),
        leaf("z", "c", input=ref("nodes.c")),
    )
    log = []
    assert (await run(agent(main, graphs={"inner": inner, "middle": middle}), log=log))["z"] == {"deep": [5]}
    assert (log[0], sorted(log[1:-1]), log[-1]) == ("a", ["c/deep/unread", "c/deep/x", "c/deep/y"], "z")


async def test_a_call_is_skipped_by_its_own_conditions_and_not_by_those_inside():
    inner = graph(
        leaf("x", input=ref("input.none", None)),
        conditions=[when("@input", "x", ref("input"))],
        output=ref("nodes.x", "x skipped"),
    )
    main = graph(
        call("c", "inner", input=ref("input.inner")),
        leaf("after", "c", input=[ref("nodes.c")]),
        conditions=[when("@input", "c", ref("input.outer"))],
        output=ref("nodes.after", "call skipped"),
    )
    file = agent(main, graphs={"inner": inner})
    assert await run(file, {"outer": True, "inner": True}) == [None]
    assert await run(file, {"outer": True, "inner": False}) == ["x skipped"]
    assert await run(file, {"outer": False}) == "call skipped"


async def test_a_local_loop_repeats_the_paths_from_entry_to_end_and_others_see_the_last_round():
    main = graph(
        count("side"),
        count("a"),
        count("b", "a", "side"),
        leaf("branch", "a", input=ref("nodes.a")),
        loops=[repeat("a", "b", 3)],
    )
    log = []
    assert await run(agent(main), log=log) == {"side": 1, "a": 3, "b": 3, "branch": 3}
    assert [id for id in log if id != "side"] == [
        "a#0.0.0",
        "b#0.0.0",
        "a#0.0.1",
        "b#0.0.1",
        "a",
        "b",
        "branch",
    ]


async def test_until_ends_a_loop_early_and_the_rounds_left_are_recorded_as_skipped():
    main = graph(
        count("a"), leaf("z", "a", input=ref("nodes.a")), loops=[repeat("a", "a", 4, until=reaches(2))]
    )
    record = RunRecord()
    assert await run(agent(main), record=record) == {"a": 2, "z": 2}
    statuses = [step.status for step in record.steps.values() if step.node == "TEST.COUNT"]
    assert statuses == ["succeeded", "succeeded", "skipped", "skipped"]


async def test_until_is_not_tested_on_a_skipped_end_or_after_the_last_round():
    def file(rounds, until):
        nodes = count("a"), count("b", "a"), leaf("z", "b", input="ran")
        return agent(
            graph(
                *nodes, conditions=[when("a", "b", reaches(3))], loops=[repeat("a", "b", rounds, until=until)]
            )
        )

    assert await run(file(5, True)) == {"a": 3, "b": 1, "z": "ran"}
    assert await run(file(2, True)) == {"a": 2, "b": None, "z": None}
    assert await run(file(3, ref("result.missing"))) == {"a": 3, "b": 1, "z": "ran"}


async def test_loops_nest_in_each_other_and_in_subgraphs():
    inner = graph(count("x"), loops=[repeat("x", "x", 2)], output=ref("nodes.x"))
    loops = [repeat("a", "a", 3, until=reaches(2)), repeat("a", "c", 5, until=reaches(4))]
    log = []
    file = agent(graph(count("a"), call("c", "inner", "a"), loops=loops), graphs={"inner": inner})
    assert await run(file, log=log) == {"a": 3, "c": 4}
    assert log == [
        *["a#0.0.0#0.1.0", "a#0.0.1#0.1.0", "c/x#1.0.0#0.1.0", "c/x#0.1.0"],
        *["a#0.0.0#0.1.1", "c/x#1.0.0#0.1.1", "c/x#0.1.1"],
    ]


def swapping(rounds, **more):
    step = {
        "graph": "other",
        "input": ref("state.a"),
        "assign": {"a": ref("state.b"), "b": ref("state.a"), "n": ref("result.tick")},
        "transitions": [{"when": reaches(ref("input"), "state.n"), "end": "enough"}, {"next": "swap"}],
    }
    loop = {
        "entry": "swap",
        "maxIterations": rounds,
        "state": {"a": 1, "b": 2, "n": 0},
        "steps": {"swap": step},
    }
    return agent(graph(leaf("unused")), graphs={"other": graph(count("tick"))}, loop=loop | more)


async def test_the_outer_loop_assigns_from_the_old_state_and_moves_on_by_the_new():
    assert await run(swapping(41), 41) == {"a": 2, "b": 1, "n": 41}


async def test_the_outer_loop_says_why_it_ended_and_raises_when_its_rounds_run_out():
    output = [ref("termination.reason"), ref("result")]
    assert await run(swapping(2, output=output), 1) == ["enough", {"tick": 1}]
    assert await run(swapping(2, output=output, **{"while": False}), 1) == ["completed", None]
    two_rounds = {"while": op("lt", ref("state.n"), 2)}
    assert await run(swapping(2, output=output, **two_rounds), 9) == ["completed", {"tick": 2}]
    with pytest.raises(LoopLimitError, match="maxIterations") as caught:
        await run(swapping(2), 9)
    assert caught.value.state == {"a": 1, "b": 2, "n": 2}
    with pytest.raises(AgentFileError, match="must give an object"):
        await run(swapping(2, state=[]), 1)
