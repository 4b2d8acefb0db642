import contextvars
import math

import anyio
import pytest

from ditto_trio import (
    START,
    ConfigError,
    ErrorInfo,
    Graph,
    GraphError,
    NodeResult,
    NodeType,
    RunRecord,
    Runtime,
    RuntimeConfig,
    Step,
    define_worker,
    optional,
)
from tests.support.lab import DO, Gate, background, gives, graph_of, lab, settle, statuses, step

pytestmark = pytest.mark.anyio

SHOUT = NodeType("TEXT.SHOUT", str, str)


async def shout(text, ctx):
    return text.upper()


TEXTS = define_worker("TEXT", nodes={SHOUT: shout})


async def test_bind_sees_the_run_input_and_only_its_declared_dependencies():
    seen = []
    graph = (
        Graph("g")
        .node("a", SHOUT, [], lambda text, _: text)
        .node("b", "TEXT.SHOUT", ["a"], lambda _, out: out["a"] + "b")
        .node("c", SHOUT, ["b"], lambda text, out: seen.append((text, out)) or "c")
    )
    async with Runtime(workers=[TEXTS]) as runtime:
        results = await runtime.run(graph, "a")
    assert results == {"a": "A", "b": "AB", "c": "C"}
    assert seen == [("a", {"b": "AB"})]
    for mapping in (results, seen[0][1]):
        with pytest.raises(TypeError):
            mapping["a"] = "changed"


async def test_typed_form_passes_outputs_in_the_order_they_are_joined():
    a, b, c = Step("a", SHOUT), Step("b", SHOUT), Step("c", SHOUT)
    graph = (
        Graph[str]("greet")
        .step(a, START, lambda text: text)
        .step(b, START, lambda text: text[::-1])
        .step(c, b & a & b, lambda _, *parts: "-".join(parts))
    )
    async with Runtime(workers=[TEXTS]) as runtime:
        results = await runtime.run(graph, "hi")
    assert results[c] == results["c"] == results.get(c) == "IH-HI-IH"
    assert c in results


async def test_graphs_that_grow_from_one_base_do_not_share_steps():
    base = graph_of(a=gives(1))
    left = base.node("x", DO, ["a"], lambda *_: gives("left"))
    right = base.node("x", DO, [], lambda *_: gives("right"))
    async with lab() as runtime:
        assert await runtime.run(base, None) == {"a": 1}
        assert await runtime.run(left, None) == {"a": 1, "x": "left"}
        assert await runtime.run(right, None) == {"a": 1, "x": "right"}
    with pytest.raises(GraphError, match="not an earlier step"):
        base.node("y", DO, ["x"], print)


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        (("a", DO, [], print), {}, GraphError, "already has a step 'a'"),
        (("b", DO, ["later"], print), {}, GraphError, "'later', which is not an earlier step"),
        (("b", DO, ["b"], print), {}, GraphError, "not an earlier step"),
        (("b", DO, "a", print), {}, GraphError, r"write \['a'\]"),
        (("b", DO, [Step("a", "OTHER.NODE")], print), {}, GraphError, "not an earlier step"),
        ((" ", DO, [], print), {}, GraphError, "non-blank"),
        (("b", "NODOT", [], print), {}, GraphError, "with a dot"),
        (("b", DO, [], shout), {}, GraphError, "plain function"),
        (("b", DO, [], print), {"when": shout}, GraphError, "when of step"),
        (("b", DO, [], print), {"timeout": -1}, ConfigError, "timeout of step 'b'"),
        (("b", DO, [], print), {"cancel_grace": math.nan}, ConfigError, "cancel_grace"),
        (("b", DO, [], print), {"retry": 3}, ConfigError, "must be a Retry"),
        (("b", DO, [], print), {"timout": 3}, TypeError, "timout"),
    ],
)
def test_wrong_step_is_refused_when_it_is_added(arguments, options, error, message):
    with pytest.raises(error, match=message):
        graph_of(a=gives(1)).node(*arguments, **options)


async def test_wrong_run_options_are_refused():
    async with lab() as runtime:
        with pytest.raises(TypeError, match=r"Unknown option 'timeout'.*cancel_grace"):
            await runtime.run(graph_of(), None, timeout=1)
        with pytest.raises(ConfigError, match="concurrency"):
            await runtime.run(graph_of(), None, concurrency=0)
        with pytest.raises(ConfigError, match="RunRecord"):
            await runtime.run(graph_of(), None, record=RunRecord)
        with pytest.raises(ConfigError, match="Checkpoint"):
            await runtime.run(graph_of(), None, checkpoint="order-17")
        with pytest.raises(GraphError, match="use invoke"):
            await runtime.run(DO, None)


async def test_empty_graph_gives_no_results():
    async with lab() as runtime:
        assert await runtime.run(Graph(), None) == {}


async def test_step_starts_when_its_own_dependency_ends_while_an_unrelated_one_is_slow():
    slow, after = Gate(), Gate()
    graph = graph_of(slow=slow, quick=gives(1), after=step(after, "quick"))
    async with lab() as runtime, background(runtime.run, graph, None) as job:
        await after.started.wait()
        assert slow.outcome != "finished"
        after.open()
        slow.open()
    assert list(job.result) == ["slow", "quick", "after"]


async def test_every_step_of_a_wide_fork_runs_at_once():
    gates = {f"s{i}": Gate() for i in range(50)}
    async with lab() as runtime, background(runtime.run, graph_of(**gates), None):
        await settle()
        assert {gate.outcome for gate in gates.values()} == {"running"}
        for gate in gates.values():
            gate.open()


@pytest.mark.parametrize(("configured", "given", "expected"), [(2, None, 2), (2, 3, 3), (2, math.inf, 6)])
async def test_concurrency_comes_from_the_call_then_the_configuration(configured, given, expected):
    gates = [Gate() for _ in range(6)]
    graph = graph_of(**{f"s{i}": gate for i, gate in enumerate(gates)})
    async with (
        lab(config=RuntimeConfig(graph_concurrency=configured)) as runtime,
        background(runtime.run, graph, None, concurrency=given),
    ):
        await settle()
        assert [gate.outcome for gate in gates] == ["running"] * expected + [None] * (6 - expected)
        for gate in gates:
            gate.open()


async def test_ready_steps_start_first_in_first_out():
    order = []

    async def note(ctx):
        order.append(ctx.execution.node_id)

    async with lab() as runtime:
        await runtime.run(graph_of(a=note, after_a=step(note, "a"), b=note), None, concurrency=1)
    assert order == ["a", "b", "after_a"]


async def test_skipped_step_skips_its_dependants_unless_they_call_it_optional():
    maybe, needs, copes = Step("maybe", SHOUT), Step("needs", SHOUT), Step("copes", SHOUT)
    graph = (
        Graph("g")
        .step(maybe, START, lambda text: text, when=lambda text: text != "skip")
        .step(needs, maybe, lambda _, text: text)
        .step(copes, optional(needs), lambda _, text: repr(text))
        .node("by_id", SHOUT, [optional("maybe")], lambda _, out: repr(out["maybe"]))
    )
    record = RunRecord()
    async with Runtime(workers=[TEXTS]) as runtime:
        assert await runtime.run(graph, "skip", record=record) == {"copes": "NONE", "by_id": "NONE"}
        assert (await runtime.run(graph, "go"))[copes] == "'GO'"
    assert list(statuses(record).values()) == ["skipped", "skipped", "succeeded", "succeeded"]


async def test_failed_node_result_is_data_for_dependants_but_failed_in_the_record():
    failure = NodeResult(node=DO, status="failed", error=ErrorInfo(code="NOPE", message="no"))
    record = RunRecord()
    async with lab() as runtime:
        results = await runtime.run(graph_of(a=gives(failure), b=step(gives(2), "a")), None, record=record)
    assert results["a"] is failure
    assert statuses(record) == {"a": "failed", "b": "succeeded"}
    assert (record.steps["a"].error.code, record.stop_reason) == ("NOPE", None)


async def test_record_holds_worker_times_input_and_nested_graphs():
    inner = gives("inner")

    async def outer(ctx):
        return (await ctx.run(graph_of("inside", i=inner), None))["i"]

    record = RunRecord()
    async with lab() as runtime:
        await runtime.run(graph_of(a=outer), None, record=record)
    a = record.steps["a"]
    assert (a.output, a.input, a.worker.worker_id, a.attempts) == ("inner", outer, "lab", 1)
    assert [(graph.graph_id, graph.parent) for graph in record.graphs] == [("g", None), ("inside", a)]
    i = record.graphs[1].steps["i"]
    assert a.started_at <= i.started_at <= i.ended_at <= a.ended_at


async def test_ten_thousand_steps_in_a_chain_run_without_recursion():
    async def add_one(number, ctx):
        return number + 1

    graph = Graph("long").node("0", "N.ADD", [], lambda start, _: start)
    for i in range(1, 10_000):
        graph = graph.node(str(i), "N.ADD", [str(i - 1)], lambda _, out: next(iter(out.values())))
    async with Runtime(workers=[define_worker("N", nodes={"N.ADD": add_one})]) as runtime:
        assert (await runtime.run(graph, 0))["9999"] == 10_000


class Incomparable:
    def __eq__(self, other):
        raise ValueError("like an array")


@pytest.mark.parametrize("value", ["step", Incomparable(), []])
@pytest.mark.parametrize("concurrency", [1, None])
async def test_context_variables_reach_handlers_and_never_come_back(concurrency, value):
    variable = contextvars.ContextVar("variable")
    original = []
    variable.set(original)

    async def change(ctx):
        seen = variable.get()
        variable.set(value)
        return seen

    async with lab() as runtime:
        graph = graph_of(**{f"s{i}": change for i in range(8)})
        results = await runtime.run(graph, None, concurrency=concurrency)
    assert all(seen is original for seen in results.values())
    assert variable.get() is original


async def test_caller_deadline_reaches_the_handler():
    async def look(ctx):
        return anyio.current_effective_deadline(), ctx.deadline

    async with lab() as runtime:
        with anyio.fail_after(100) as scope:
            assert await runtime.invoke(DO, look) == (scope.deadline, scope.deadline)
            assert await runtime.invoke(DO, look, cancel_grace=5) == (math.inf, scope.deadline)
            nested = await runtime.invoke(DO, lambda ctx: ctx.invoke(DO, look), cancel_grace=5)
            assert nested == (math.inf, scope.deadline)
        assert await runtime.invoke(DO, look) == (math.inf, math.inf)
