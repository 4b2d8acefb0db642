import math
from dataclasses import dataclass
from functools import partial

import anyio
import pytest

from ditto_trio import (
    ConfigError,
    ContractError,
    DittoError,
    ErrorInfo,
    GraphError,
    LoopLimitError,
    Message,
    NodeResult,
    NodeType,
    RunRecord,
    Runtime,
    RuntimeClosedError,
    RuntimeConfig,
    ToolCall,
    Usage,
    WorkerContext,
    create_infer_worker,
    define_worker,
    from_json,
    to_json,
)
from ditto_trio.checkpoints import Checkpoint, SqliteCheckpointStore, UnknownOutcomeError
from ditto_trio.flows import Conversation, ReactResult, run_react_flow
from ditto_trio.sandbox import SandboxPolicy
from ditto_trio.testing import ScriptedProvider
from ditto_trio.workers import infer, interaction
from ditto_trio.workers.interaction import ToolError, ToolResult, tool
from tests.support.flows import agent_runtime, call, contents, statuses

pytestmark = pytest.mark.anyio


@tool
async def echo(text: str) -> str:
    """Say it back."""
    return text


def echoes(*ids):
    return [call(id, "echo", text=id.upper()) for id in ids]


async def react(*replies, tools=(echo,), usage=None, config=None, **options):
    model, history = ScriptedProvider(*replies, usage=usage), Conversation()
    async with agent_runtime(model, tools, config=config) as runtime:
        return await run_react_flow(runtime, "Go", tools=tools, history=history, **options), history, model


async def test_the_model_sees_its_tools_results_and_answers():
    result, history, model = await react(
        ["Let me see.", *echoes("a", "b")], "Done", system="Be brief", usage=Usage(total_tokens=7)
    )
    assert (result.status, result.stop_reason, result.text) == ("completed", "completed", "Done")
    assert result.unwrap() is result.samples[1]
    assert result.result == history.messages[-1]
    assert [observation.message.content for observation in result.observations] == ["A", "B"]
    assert (result.action_requests, result.usage) == ((), Usage(total_tokens=14))
    assert contents(history) == ["Go", "Let me see.", "A", "B", "Done"]
    assert [message.content for message in model.requests[1].messages] == [
        "Be brief",
        *contents(history)[:-1],
    ]
    assert [(action.name, action.description) for action in model.requests[0].actions] == [
        ("echo", "Say it back.")
    ]
    assert from_json(ReactResult, to_json(result)) == result


async def test_the_settings_of_a_request_reach_the_model_and_the_answer_can_be_typed():
    @dataclass
    class Answer:
        size: int

    result, _, model = await react(
        echoes("a"),
        {"size": 3},
        output_schema=Answer,
        model=infer.ModelConfig(model="big"),
        generation=infer.GenerationConfig(seed=1),
        metadata={"tenant": "x"},
    )
    assert result.unwrap().value_as(Answer) == Answer(3)
    last = model.requests[1]
    assert (last.model.model, last.generation.seed, last.metadata) == ("big", 1, {"tenant": "x"})


async def test_calls_run_together_and_each_result_is_entered_at_once_in_its_own_place():
    history, seen = Conversation(), []
    second_returned = anyio.Event()

    @tool
    async def first() -> str:
        await second_returned.wait()
        seen.append(statuses(history))
        return "one"

    @tool
    async def second() -> str:
        second_returned.set()
        return "two"

    model = ScriptedProvider([call("a", "first"), call("b", "second")], "Done")
    async with agent_runtime(model, [first, second]) as runtime:
        await run_react_flow(runtime, "Go", tools=[first, second], history=history)
    assert seen == [{"a": "unknown", "b": "success"}]
    assert contents(history)[2:4] == ["one", "two"]


async def test_calls_wait_for_a_busy_worker_unless_told_not_to():
    @tool
    async def nap() -> None:
        await anyio.sleep(0.01)

    calls = [call(id, "nap") for id in "abc"]
    async with agent_runtime(ScriptedProvider(calls, "Done", calls), [nap], concurrency=1) as runtime:
        assert len((await run_react_flow(runtime, "Go", tools=[nap])).observations) == 3
        result = await run_react_flow(runtime, "Go", tools=[nap], wait_for_worker=0)
    assert (result.stop_reason, result.error.code) == ("dependency_failed", "NO_WORKER_AVAILABLE")


async def test_a_worker_that_was_never_registered_is_not_waited_for():
    model, history = ScriptedProvider(echoes("a")), Conversation()
    async with Runtime(providers={"script": model}, workers=[create_infer_worker()]) as runtime:
        result = await run_react_flow(runtime, "Go", tools=[echo], history=history, timeout=math.inf)
    assert "INTERACTION.ACT.TOOL: no registered worker" in result.error.message
    assert statuses(history) == {"a": "not_started"}


async def test_nor_is_one_that_a_tool_needs():
    @tool
    async def look_up(ctx: WorkerContext) -> str:
        return await ctx.invoke("ORDERS.STATUS", 7)

    result, _, _ = await react(call("a", "look_up"), tools=[look_up], timeout=math.inf)
    assert "ORDERS.STATUS: no registered worker" in result.error.message


async def test_a_repeated_call_id_is_named():
    result, _, _ = await react(echoes("a"), echoes("a"))
    assert "the id 'a', which an earlier call" in result.error.message


@pytest.mark.parametrize("idempotent", [True, False])
async def test_a_resume_repeats_an_interrupted_call_only_if_its_tool_is_idempotent(idempotent):
    keys = []

    @tool(idempotent=idempotent)
    async def look_up(ctx: WorkerContext) -> None:
        keys.append(ctx.idempotency_key)
        if len(keys) == 1:
            scope.cancel()
            await anyio.sleep_forever()

    model = ScriptedProvider(call("a", "look_up"), "Done")
    async with SqliteCheckpointStore(":memory:") as store, agent_runtime(model, [look_up]) as runtime:
        turn = partial(
            run_react_flow, runtime, "Go", tools=iter([look_up]), checkpoint=Checkpoint(store, "1")
        )
        with anyio.CancelScope() as scope:
            await turn()
        if idempotent:
            assert (await turn(tools=[look_up])).text == "Done"
        else:
            with pytest.raises(UnknownOutcomeError):
                await turn(tools=[look_up])
    assert keys == keys[:1] * (2 if idempotent else 1)


async def test_failed_results_go_back_to_the_model():
    @tool
    async def book() -> str:
        raise ToolError("We are full. Try another day.")

    @tool(requires_approval=True)
    async def pay() -> str:
        return "paid"

    calls = [call("a", "book"), call("b", "echo", text=1), call("c", "pay")]
    result, history, _ = await react(calls, "Sorry", tools=[book, echo, pay])
    assert result.status == "completed"
    codes = [observation.error.code for observation in result.observations]
    assert codes == ["TOOL_ERROR", "INVALID_ARGUMENTS", "APPROVAL_DENIED"]
    assert "Try another day" in history.messages[2].content
    assert history.messages[2].metadata["isError"]


async def test_a_tool_that_raises_keeps_its_siblings_results_and_its_own_words(caplog):
    started, raised = anyio.Event(), anyio.Event()

    @tool
    async def slow() -> str:
        started.set()
        await raised.wait()
        await anyio.sleep(0.01)
        return "booked"

    @tool
    async def broken() -> str:
        await started.wait()
        raised.set()
        raise KeyError("password=hunter2")

    record = RunRecord()
    result, history, _ = await react(
        [call("a", "broken"), call("b", "slow")], tools=[slow, broken], record=record
    )
    assert (result.status, result.stop_reason) == ("partial", "dependency_failed")
    assert statuses(history) == {"a": "failed", "b": "success"}
    assert "hunter2" not in f"{history.to_json()}{result}"
    assert "hunter2" in caplog.text
    assert isinstance(record.steps["a"].error, KeyError)
    with pytest.raises(DittoError, match="broken raised KeyError"):
        result.unwrap()


async def test_a_tool_that_the_sandbox_denies_tells_the_caller_and_not_the_model_which_setting():
    history = Conversation()
    async with agent_runtime(ScriptedProvider(echoes("a")), [echo], sandbox=SandboxPolicy()) as runtime:
        result = await run_react_flow(runtime, "Go", tools=[echo], history=history)
    assert result.error.code == "PERMISSION_DENIED"
    assert "ALLOW_TOOLS" in result.error.message
    assert "ALLOW_TOOLS" not in str(history.to_json())


@pytest.mark.parametrize("status", ["cancelled", "timeout", "unknown"])
async def test_a_result_that_is_neither_success_nor_failure_ends_the_flow(status):
    @tool
    async def wire() -> ToolResult:
        return ToolResult(status=status, error=ErrorInfo(code="NO_REPLY", message="The bank is silent."))

    result, history, _ = await react(call("a", "wire"), tools=[wire])
    assert (result.stop_reason, result.error.code) == ("dependency_failed", "NO_REPLY")
    assert statuses(history) == {"a": status}


async def test_no_call_runs_when_no_model_turn_is_left_to_read_its_result():
    result, history, _ = await react(echoes("a"), echoes("b"), config=RuntimeConfig(max_turns=2))
    assert (result.status, result.stop_reason) == ("partial", "max_steps")
    assert statuses(history) == {"a": "success", "b": "not_started"}
    assert [request.id for request in result.action_requests] == ["b"]


@pytest.mark.parametrize(("limit", "ran"), [(0, ""), (2, "ab"), (3, "abc")])
async def test_only_the_first_calls_within_the_budget_run(limit, ran):
    result, history, _ = await react(echoes("a", "b"), echoes("c", "d"), max_action_calls=limit)
    assert result.stop_reason == "max_action_calls"
    assert "".join(id for id, status in statuses(history).items() if status != "not_started") == ran


@pytest.mark.parametrize(
    ("limit", "reason", "caps"),
    [(20, "completed", [15, 10]), (19, "max_tokens", [15, 9]), (10, "max_tokens", [10])],
)
async def test_each_reply_is_capped_at_the_tokens_that_are_left(limit, reason, caps):
    result, _, model = await react(
        echoes("a"),
        "Done",
        usage=Usage(input_tokens=6, output_tokens=4),
        generation=infer.GenerationConfig(max_tokens=15),
        max_total_tokens=limit,
    )
    assert result.stop_reason == reason
    assert [request.generation.max_tokens for request in model.requests] == caps
    assert len(result.observations) == len(caps) - 1


async def test_unknown_usage_is_not_counted_as_zero():
    result, history, _ = await react(echoes("a"), max_total_tokens=100)
    assert (result.stop_reason, result.error.code, result.usage) == ("error", "USAGE_UNAVAILABLE", None)
    assert statuses(history) == {"a": "not_started"}


async def test_a_reply_that_hit_its_length_limit_is_no_answer():
    cut = infer.SampleOutput(message=Message(role="assistant", content="Once"), finish_reason="length")
    result, _, _ = await react(cut)
    assert (result.status, result.stop_reason, result.text) == ("partial", "max_tokens", "Once")


@pytest.mark.parametrize(
    ("second", "code"),
    [(echoes("a"), "INVALID_MODEL_OUTPUT"), (call("b", "other"), "UNDECLARED_ACTION")],
    ids=["repeated id", "undeclared tool"],
)
async def test_a_call_that_no_model_would_accept_back_neither_runs_nor_enters_the_history(second, code):
    result, history, _ = await react(echoes("a"), ["Again", second])
    assert (result.stop_reason, result.error.code) == ("error", code)
    assert contents(history) == ["Go", "", "A", "Again"]
    assert history.messages[-1].metadata == {"interrupted": True}


async def test_a_failure_of_the_model_is_a_result_and_the_turn_can_be_tried_again():
    model, history = ScriptedProvider(infer.InferError("Overloaded", code="BUSY"), "Hello"), Conversation()
    async with agent_runtime(model) as runtime:
        result = await run_react_flow(runtime, "Hi", history=history)
        assert (result.status, result.stop_reason, result.error.code) == ("failed", "error", "BUSY")
        assert (await run_react_flow(runtime, history=history)).text == "Hello"
    assert contents(history) == ["Hi", "Hello"]


@dataclass
class Pair:
    left: int
    right: int


def node_action(node, **properties):
    schema = {"type": "object", "properties": properties}
    return infer.ActionDescriptor(
        name="act", input_schema=schema, target=infer.ActionTarget(kind="node", node=node)
    )


async def react_on_node(handler, *replies):
    worker = define_worker("MATH", nodes={NodeType("MATH.ADD", Pair, object): handler})
    history, tools = Conversation(), [node_action("MATH.ADD", left={"maximum": 9})]
    async with agent_runtime(ScriptedProvider(*replies), workers=[worker]) as runtime:
        return await run_react_flow(runtime, "Go", tools=tools, history=history), history


async def test_a_node_gets_only_arguments_that_fit_its_schema_and_in_its_own_type():
    async def add(pair, ctx):
        return NodeResult(node="MATH.ADD", status="success", output={"sum": pair.left + pair.right})

    calls = [call("a", "act", left=1, right=2), call("b", "act", left=10, right=2), call("c", "act", left=1)]
    result, history = await react_on_node(add, calls, call("d", "act"), "Done")
    assert result.status == "completed"
    assert statuses(history) == {"a": "success", "b": "failed", "c": "failed", "d": "failed"}
    assert contents(history)[2] == [{"type": "json", "data": {"sum": 3}}]
    assert "INVALID_ARGUMENTS" in contents(history)[3]


FAILURE = NodeResult(node="MATH.ADD", status="failed", error=ErrorInfo(code="DOWN", message="at 10.0.0.7"))


@pytest.mark.parametrize(
    ("output", "status"), [(FAILURE, "failed"), (to_json(FAILURE), "failed"), (object(), "unknown")]
)
async def test_a_node_that_gives_no_usable_result_ends_the_flow(output, status):
    async def add(pair, ctx):
        return output

    result, history = await react_on_node(add, call("a", "act", left=1, right=2))
    assert (result.stop_reason, statuses(history)) == ("dependency_failed", {"a": status})
    assert "10.0.0.7" not in str(history.to_json())


async def test_a_descriptor_can_offer_a_tool_under_another_name():
    target = infer.ActionTarget(kind="tool", tool_name="echo")
    alias = infer.ActionDescriptor(name="repeat", input_schema=echo.input_schema, target=target)
    async with agent_runtime(ScriptedProvider(call("a", "repeat", text="x"), "Done"), [echo]) as runtime:
        result = await run_react_flow(runtime, "Go", tools=[alias])
    assert (result.observations[0].source, result.observations[0].message.content) == ("echo", "x")


async def test_what_a_tool_does_inside_stays_out_of_the_history():
    @tool
    async def consult(ctx: WorkerContext) -> str:
        await ctx.report({"type": "text_delta", "delta": "thinking"})
        asked = infer.SampleInput(messages=[Message(role="user", content="Well?")])
        aside = (await ctx.invoke(infer.SAMPLE, asked)).unwrap().text
        return aside + (await run_react_flow(runtime, "And?", tools=[echo])).text

    model = ScriptedProvider(call("a", "consult"), "Yes", echoes("a"), " indeed", "Done")
    history = Conversation()
    async with agent_runtime(model, [consult, echo]) as runtime:
        await run_react_flow(runtime, "Go", tools=[consult], history=history)
    assert contents(history) == ["Go", "", "Yes indeed", "Done"]


async def test_a_stream_shows_the_text_and_each_call_by_its_id():
    async with (
        agent_runtime(ScriptedProvider(echoes("a"), ["Do", "ne"]), [echo]) as runtime,
        runtime.stream(partial(run_react_flow, runtime, "Go", tools=[echo])) as events,
    ):
        seen = [event async for event in events]
    assert [event.payload["delta"] for event in seen if event.kind == "report"] == ["Do", "ne"]
    assert [(event.graph_id, event.step_id) for event in seen if event.kind == "ended"] == [
        ("react.sample", "sample"),
        ("react.actions", "a"),
        ("react.sample", "sample"),
    ]
    assert events.result.text == "Done"


async def test_a_flow_has_its_own_budget_and_counts_once_in_its_plan():
    model = ScriptedProvider(*(echoes(f"c{n}") for n in range(20)), "Done")

    async def parent(plan):
        result = await run_react_flow(plan, "Go", tools=[echo], max_steps=21, max_action_calls=math.inf)
        texts.append(result.text)
        await run_react_flow(plan, "More")

    texts = []
    async with agent_runtime(model, [echo]) as runtime:
        with pytest.raises(LoopLimitError):
            await runtime.plan(parent, max_graphs=1)
    assert texts == ["Done"]


async def test_a_drain_lets_a_flow_finish_and_refuses_a_new_one():
    model = ScriptedProvider([lambda _: runtime.request_close(), *echoes("a")], echoes("b"), "Done")
    history = Conversation()
    async with agent_runtime(model, [echo]) as runtime:
        assert (await run_react_flow(runtime, "Go", tools=[echo])).text == "Done"
        with pytest.raises(RuntimeClosedError):
            await run_react_flow(runtime, "More", history=history)
    assert history.messages == ()


async def test_two_flows_cannot_write_one_conversation_at_once():
    async def intrude(request):
        with pytest.raises(GraphError, match="Another flow"):
            await run_react_flow(runtime, "Me too", history=history)

    history = Conversation()
    async with agent_runtime(ScriptedProvider([intrude, "Hello"])) as runtime:
        await run_react_flow(runtime, "Hi", history=history)
    assert contents(history) == ["Hi", "Hello"]


@pytest.mark.parametrize(
    ("given", "error", "words"),
    [
        ({"prompt": " "}, ContractError, "blank"),
        ({"prompt": None}, ContractError, "nothing to answer"),
        ({"prompt": Message(role="user", content="Hi")}, ContractError, "list of Message"),
        ({"prompt": ["Hi"]}, ContractError, r"\[0\]"),
        ({"history": []}, ContractError, "must be a Conversation"),
        ({"tools": echo}, ContractError, "must be a list"),
        ({"tools": [print]}, ContractError, "@interaction.tool"),
        ({"tools": [echo, echo]}, ContractError, "twice"),
        ({"tools": [node_action(None)]}, ContractError, "needs node"),
        ({"tools": [node_action("ADD")]}, GraphError, "with a dot"),
        ({"tools": [node_action("MATH.ADD", left={"type": 1})]}, ContractError, "Invalid JSON Schema"),
        ({"model": "big"}, ContractError, "model"),
        ({"system": ["Be brief"]}, ContractError, "system"),
        ({"generation": infer.GenerationConfig(max_tokens=0)}, ContractError, "maxTokens"),
        ({"max_steps": 0}, ConfigError, "max_steps"),
        ({"max_action_calls": -1}, ConfigError, "max_action_calls"),
        ({"max_total_tokens": 1.5}, ConfigError, "max_total_tokens"),
        ({"timeout": 0}, ConfigError, "timeout"),
        ({"max_turns": 3}, TypeError, "max_turns"),
        ({"runner": "Hi"}, GraphError, "Runtime or a Plan"),
    ],
)
async def test_bad_input_raises_before_anything_happens(given, error, words):
    model, history = ScriptedProvider(), Conversation()
    async with agent_runtime(model) as runtime:
        with pytest.raises(error, match=words):
            await run_react_flow(**{"runner": runtime, "prompt": "Hi", "history": history, **given})
    assert (model.requests, history.messages) == ([], ())


async def test_mcp_tools_get_names_that_vendors_accept_and_reach_their_own_server():
    class Server:
        def __init__(self, answer):
            self.answer = answer

        async def list_tools(self, cursor):
            return {"tools": [{"name": "files/read.v2"}]}

        async def call_tool(self, name, arguments):
            return ToolResult(content=f"{self.answer} {name}")

    model = ScriptedProvider([call("a", "home_files_read_v2"), call("b", "my_work_files_read_v2")], "Done")
    history = Conversation()
    async with agent_runtime(model, mcp={"home": Server("h"), "my work": Server("w")}) as runtime:
        found = await runtime.invoke(interaction.MCP, {"operation": "discover"})
        await run_react_flow(runtime, "Go", tools=found.capabilities, history=history)
    assert contents(history)[2:4] == ["h files/read.v2", "w files/read.v2"]


@pytest.mark.parametrize(
    "slip", [call("a", "other"), ToolCall(id="a", name="echo", arguments="{"), "Three", {"size": "big"}, ""]
)
async def test_with_retries_the_model_may_correct_a_slip(slip):
    schema = {"type": "object", "properties": {"size": {"type": "integer"}}}
    result, history, _ = await react(slip, {"size": 3}, output_schema=schema, retries=1)
    assert result.unwrap().value == {"size": 3}
    assert Conversation(history.messages) == history
    result, _, _ = await react(slip, slip, output_schema=schema, retries=1)
    assert (result.stop_reason, result.error.code) == ("error", "TOO_MANY_RETRIES")


async def test_a_rejected_reply_keeps_its_usage_and_the_record_has_the_failure():
    record = RunRecord()
    result, _, _ = await react(call("a", "other"), usage=Usage(total_tokens=7), record=record)
    assert (result.usage.total_tokens, record.error.code) == (7, "UNDECLARED_ACTION")


async def test_a_return_value_that_is_not_json_is_still_a_success():
    @tool
    async def odd() -> dict:
        return {2024: math.nan, "raw": b"\xff", "text": "\ud83d"}

    result, history, _ = await react(call("a", "odd"), "Done", tools=[odd])
    assert (result.status, statuses(history)) == ("completed", {"a": "success"})
