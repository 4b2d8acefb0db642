import datetime
import math
from dataclasses import dataclass
from functools import partial

import anyio
import pytest
from pydantic import BaseModel, field_validator

from ditto_trio import (
    Agent,
    ConfigError,
    ContractError,
    GraphError,
    Media,
    Message,
    PermissionDeniedError,
    RunRecord,
    RunStoppedError,
    Runtime,
    SandboxPolicy,
    StopSignal,
    ToolCall,
    ToolContext,
    Usage,
    create_infer_worker,
)
from ditto_trio.agents import AgentError, Conversation, ToolError, tool
from ditto_trio.testing import ScriptedProvider
from ditto_trio.workers.infer import GenerationConfig, InferError, SampleOutput
from ditto_trio.workers.interaction import ToolResult
from tests.support.flows import EVERYTHING, call, contents, statuses
from tests.support.infer import text_reply
from tests.support.model_server import serve

pytestmark = pytest.mark.anyio

TEN = Usage(input_tokens=6, output_tokens=4, total_tokens=10)


@dataclass
class Shop:
    orders: dict[int, str]


class Answer(BaseModel):
    day: datetime.date
    count: int

    @field_validator("count")
    @classmethod
    def positive(cls, count):
        if count < 1:
            raise ValueError("count starts at 1")
        return count


async def look_up(order: int, ctx: ToolContext[Shop]) -> str:
    """Say what became of an order."""
    return ctx.deps.orders[order]


def echo(text: str) -> str:
    return text


async def failure_of(run):
    with pytest.raises(AgentError) as raised:
        await run
    return raised.value


async def test_a_plain_function_gets_the_deps_and_the_answer_is_typed():
    model = ScriptedProvider(call("a", "look_up", order=7), {"day": "2026-01-02", "count": 5.0}, usage=TEN)
    agent = Agent(
        model,
        name="support",
        instructions=lambda shop: f"{len(shop.orders)} order",
        tools=[look_up],
        deps_type=Shop,
        output_type=Answer,
    )
    result = await agent.run("Where is it?", deps=Shop({7: "shipped"}))
    assert result.output == Answer(day=datetime.date(2026, 1, 2), count=5)
    assert (result.agent, result.usage.total_tokens, result.usage.estimated) == ("support", 20, None)
    assert [message.content for message in model.requests[1].messages] == [
        "1 order",
        "Where is it?",
        "",
        "shipped",
    ]
    assert contents(result.history)[0] == "Where is it?"
    assert (model.requests[0].timeout, model.requests[0].cache_prompt) == (600, True)


@pytest.mark.parametrize(
    ("slip", "words"),
    [
        (call("a", "ehco"), "ehco"),
        (ToolCall(id="a", name="echo", arguments="{not json"), "JSON"),
        (call("a", "echo", text=1), "text"),
        ("Sure!", "not JSON"),
        ({"day": "soon", "count": 1}, "day"),
        ({"day": "2026-01-02", "count": 0}, "count starts at 1"),
        ({"day": "2026-01-02", "count": 13}, "unlucky"),
        (" ", "empty"),
    ],
)
async def test_a_slip_goes_back_to_the_model_twice_in_a_row_and_no_more(slip, words):
    good = {"day": "2026-01-02", "count": 1}
    model = ScriptedProvider(slip, slip, call("b", "echo", text="x"), slip, good, slip, slip, slip, usage=TEN)
    agent = Agent(
        model, tools=[echo], output_type=Answer, check_output=lambda it: "unlucky" if it.count == 13 else None
    )
    assert (await agent.run("Go")).output.count == 1
    assert words in model.requests[1].messages[-1].content
    error = await failure_of(agent.run("Go"))
    assert (error.code, error.usage.total_tokens) == ("TOO_MANY_RETRIES", 30)
    assert Conversation(error.history.messages) == error.history


async def test_check_output_may_be_async_see_the_deps_and_raise():
    async def known(text, ctx):
        if text not in ctx.deps:
            raise ValueError("Name a city that we serve.")

    model = ScriptedProvider("Paris", "Oslo")
    assert (await Agent(model, check_output=known).run("Go", deps=["Oslo"])).output == "Oslo"
    assert "that we serve" in model.requests[1].messages[-1].content


async def test_a_tools_own_error_is_told_to_the_model_but_its_exception_ends_the_run():
    def full() -> str:
        raise ToolError("We are full.")

    def broken() -> str:
        raise KeyError("hunter2")

    model = ScriptedProvider(*(call(id, "full") for id in "abc"), call("d", "broken"), usage=TEN)
    error = await failure_of(Agent(model, tools=[full, broken]).run("Go"))
    assert (error.code, type(error.__cause__), error.usage.total_tokens) == ("TOOL_FAILED", KeyError, 40)
    assert statuses(error.history) == dict.fromkeys("abcd", "failed")
    assert "hunter2" not in f"{error}{error.history.to_json()}"


async def test_the_next_model_answers_if_one_fails_and_the_last_failure_is_raised():
    down = ScriptedProvider(InferError("Down.", code="PROVIDER_UNREACHABLE"), repeat=True)
    assert (await Agent([down, ScriptedProvider("Hi")]).run("Go")).output == "Hi"
    error = await failure_of(Agent(down).run("Go"))
    assert (error.code, error.usage.total_tokens) == ("PROVIDER_UNREACHABLE", 0)


async def test_a_failed_assert_in_a_script_reaches_the_test():
    def script(request):
        assert request.actions, "no tools"

    with pytest.raises(AssertionError, match="no tools"):
        await Agent(ScriptedProvider(script)).run("Go")


@pytest.mark.parametrize(
    ("limit", "code", "calls"),
    [
        ({}, "MAX_STEPS", 50),
        ({"max_steps": 2}, "MAX_STEPS", 2),
        ({"max_total_tokens": 25}, "MAX_TOKENS", 3),
        ({"max_cost": 1}, "MAX_COST", 4),
    ],
)
async def test_a_limit_ends_the_run_before_calls_whose_results_nobody_would_read(limit, code, calls):
    async def nothing() -> None: ...

    model = ScriptedProvider(call("a", "nothing"), usage=Usage(total_tokens=10, cost=0.25), repeat=True)
    error = await failure_of(Agent(model, tools=[nothing]).run("Go", **limit))
    assert (error.code, len(model.requests), error.usage.cost) == (code, calls, calls / 4)
    assert error.history.messages[-1].metadata["status"] == "not_started"


async def test_each_reply_is_capped_at_the_tokens_that_are_left():
    model = ScriptedProvider(call("a", "echo", text="x"), "Done", usage=TEN)
    await Agent(model, tools=[echo], generation=GenerationConfig(max_tokens=15), max_total_tokens=22).run(
        "Go"
    )
    assert [request.generation.max_tokens for request in model.requests] == [15, 12]


async def test_max_cost_is_not_kept_by_taking_an_unknown_price_for_zero():
    error = await failure_of(Agent(ScriptedProvider("Hi", usage=TEN), max_cost=1).run("Go"))
    assert (error.code, error.usage.cost) == ("COST_UNAVAILABLE", None)


async def test_a_reply_that_was_cut_off_is_no_answer():
    cut = SampleOutput(message=Message(role="assistant", content="Once"), finish_reason="length")
    assert (await failure_of(Agent(ScriptedProvider(cut)).run("Go"))).code == "MAX_TOKENS"


async def test_a_stopped_call_counts_as_its_prompt_and_what_had_arrived():
    stop = StopSignal()
    model = ScriptedProvider(["y" * 40, lambda _: stop.stop(0), math.inf])
    error = await failure_of(Agent(model).run("x" * 400, signal=stop))
    assert isinstance(error, RunStoppedError)
    assert error.usage == Usage(input_tokens=100, output_tokens=10, total_tokens=110, estimated=True)
    assert error.history.messages[-1].metadata == {"interrupted": True}


async def test_a_timeout_is_an_error_with_a_true_history():
    async def hang() -> None:
        await anyio.sleep_forever()

    error = await failure_of(Agent(ScriptedProvider(call("a", "hang")), tools=[hang], timeout=0.3).run("Go"))
    assert error.code == "TIMEOUT"
    assert set(statuses(error.history).values()) <= {"cancelled", "not_started"}


async def test_media_and_broken_characters_in_a_prompt_reach_the_model_well_formed():
    model, picture = ScriptedProvider("A cat", "Yes"), Media(data=b"png", media_type="image/png")
    result = await Agent(model).run(["What is this? \ud83d", picture])
    assert model.requests[0].messages[0].content == [
        {"type": "text", "text": "What is this? \ufffd"},
        dict(picture),
    ]
    await Agent(model).run(["\udc00?"], history=result.history)
    assert contents(result.history)[2:] == ["\ufffd?", "Yes"]


@pytest.mark.parametrize(
    ("answer", "paid", "told"),
    [
        (True, [5], "Paid"),
        (False, [], "not approved"),
        ({"approved": False, "reason": "Too much."}, [], "Too much."),
        ({"approved": True, "arguments": {"amount": 2}}, [2], 'to {"amount": 2}'),
        ({"approved": True, "arguments": {"amount": "two"}}, [], "which do not fit"),
        (None, [], "nobody was asked"),
    ],
)
async def test_an_approver_may_allow_deny_or_edit_a_call(answer, paid, told):
    effects = []

    @tool(requires_approval=True)
    async def pay(amount: int) -> str:
        effects.append(amount)
        return "Paid"

    async def approver(call, ctx):
        return answer

    agent = Agent(ScriptedProvider(call("a", "pay", amount=5), "Done"), tools=[pay])
    result = await agent.run("Go", approver=None if answer is None else approver)
    assert effects == paid
    assert told in str(contents(result.history)[2])


async def test_an_approver_that_raises_is_named_and_its_call_never_started():
    agent = Agent(ScriptedProvider(call("a", "echo", text="x")), tools=[tool(requires_approval=True)(echo)])
    error = await failure_of(agent.run("Go", approver=lambda call, ctx: 1 / 0))
    assert ("approver of echo" in str(error), statuses(error.history)) == (True, {"a": "not_started"})


class Server:
    name = "files"

    def __init__(self):
        self.listed = 0

    async def list_tools(self, cursor):
        self.listed += 1
        return {"tools": [{"name": "read.v2"}]}

    async def call_tool(self, name, arguments):
        return ToolResult(content=f"ran {name}")


async def test_an_open_agent_keeps_its_runtime_and_the_tools_of_its_mcp_servers():
    server, record = Server(), RunRecord()
    agent = Agent(ScriptedProvider(call("a", "files_read_v2"), "Done", repeat=True), tools=[server])
    async with agent:
        await agent.run("Go")
        result = await agent.run("Go", record=record)
        with pytest.raises(GraphError, match="open already"):
            await agent.__aenter__()
    assert (server.listed, contents(result.history)[2]) == (1, "ran read.v2")
    assert [step.label for graph in record.graphs for step in graph.steps.values()] == [
        "model",
        "files_read_v2",
        "model",
    ]
    assert (await agent.run("Go")).output == "Done"


async def test_its_own_sandbox_allows_exactly_its_tools_its_servers_and_its_model(monkeypatch):
    async def policy(ctx: ToolContext) -> None:
        seen.append(ctx.step.services.sandbox.policy)

    seen = []
    async with serve(text_reply("openai-compatible", "Hi")) as server:
        monkeypatch.setenv("GROQ_API_KEY", "key")
        monkeypatch.setenv("GROQ_BASE_URL", server.url)
        below = Agent("groq:small", name="below")
        model = ScriptedProvider([call("a", "policy"), call("b", "below", task="Greet")], "Done")
        result = await Agent(model, tools=[policy, Server(), below]).run("Go")
    assert seen == [SandboxPolicy(tools=["policy"], mcp=["files"], network=[server.url.removesuffix("/v1")])]
    assert contents(result.history)[3] == "Hi"


async def test_it_runs_on_a_runtime_in_a_plan_and_inside_a_tool():
    async def consult(ctx: ToolContext) -> str:
        return (await Agent(tools=[echo]).run("Well?", on=ctx)).output

    model = ScriptedProvider(call("a", "consult"), call("b", "echo", text="x"), "Inner", "Outer", repeat=True)
    agent = Agent(tools=[consult])
    async with Runtime(
        providers={"script": model}, sandbox=EVERYTHING, workers=[create_infer_worker()]
    ) as runtime:
        record = RunRecord()
        assert contents((await agent.run("Go", on=runtime, record=record)).history)[2:] == ["Inner", "Outer"]
        assert record.graphs[0].steps["sample"].worker.worker_type == "INFER"
        assert (await runtime.plan(lambda plan: agent.run("Go", on=plan))).output == "Outer"


@pytest.mark.parametrize("denied", [echo, Server()])
async def test_what_the_runtimes_sandbox_denies_is_refused_before_any_model_call(denied):
    model = ScriptedProvider()
    agent = Agent(model, tools=[Agent(model, name="below", tools=[denied])])
    async with Runtime() as runtime:
        with pytest.raises(PermissionDeniedError, match=r"echo|files"):
            await agent.run("Go", on=runtime)
    assert model.requests == []


def no_schema(lock: anyio.Lock) -> None: ...


def loop_of(model):
    agent = Agent(model, name="a", tools=[Agent(model, name="b", handoffs=[lambda: agent])])
    return agent


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (partial(Agent, tools=[echo, tool(name="echo")(look_up)]), "Two tools of agent are called 'echo'"),
        (partial(Agent, tools=[echo, Agent(name="echo")]), "called 'echo'"),
        (partial(Agent, tools=[Server(), Server()]), "Two MCP servers"),
        (partial(Agent, tools=[no_schema]), "lock"),
        (partial(Agent, tools=echo), "must be a list"),
        (partial(Agent, tools=[look_up]), "look_up needs deps of type Shop"),
        (partial(Agent, deps_type=Shop), "agent needs deps of type Shop"),
        (partial(Agent, tools=[look_up], deps_type=int), "deps_type of agent is int"),
        (partial(Agent, handoffs=[Agent(name="b", deps_type=Shop)], deps_type=int), "b needs deps"),
        (partial(Agent, handoffs=[Agent(name="b", output_type=Answer)]), "output_type Answer does not fit"),
        (partial(Agent, handoffs=[echo]), "must be an Agent"),
        (partial(Agent, output_type=anyio.Lock), "output_type"),
        (partial(Agent, name="two words"), "name"),
        (partial(Agent, max_steps=0), "max_steps"),
        (partial(Agent, max_cost=-1), "max_cost"),
        (partial(Agent, before_model=["hook"]), "take functions"),
        (lambda model: Agent("nobody:x"), "nobody"),
        (loop_of, "its own tool.*max_depth"),
    ],
)
async def test_bad_set_up_is_refused_before_any_model_call(make, words):
    model = ScriptedProvider()
    with pytest.raises(ConfigError, match=words):
        await make(model).run("Go")
    assert model.requests == []


@pytest.mark.parametrize(
    ("given", "error"),
    [
        ({"prompt": " "}, ContractError),
        ({"prompt": None}, ContractError),
        ({"prompt": 7}, ContractError),
        ({"history": []}, ContractError),
        ({"on": "runtime"}, ConfigError),
        ({"timeout": 0}, ConfigError),
        ({"max_turns": 3}, TypeError),
    ],
)
async def test_bad_arguments_are_refused(given, error):
    with pytest.raises(error):
        await Agent(ScriptedProvider()).run(**{"prompt": "Go", **given})


async def test_a_copy_has_the_changes_and_all_the_rest():
    agent = Agent("openai:big", name="kept", tools=[echo])
    copy = agent.replace(model=ScriptedProvider(call("a", "echo", text="x"), "Done"))
    assert ((await copy.run("Go")).agent, agent.model) == ("kept", "openai:big")
