import contextvars
import itertools
import math
import subprocess
import sys

import anyio
import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode, get_current_span

from ditto_trio import (
    Loop,
    Message,
    Retry,
    RunStoppedError,
    Runtime,
    StepTimeoutError,
    StopSignal,
    Usage,
    WorkerAddress,
    create_infer_worker,
    create_interaction_worker,
    from_json,
)
from ditto_trio.adapters.otel import OtelInstrument
from ditto_trio.flows import run_react_flow
from ditto_trio.runtime import Invocation
from ditto_trio.testing import ScriptedProvider
from ditto_trio.workers import infer, interaction
from ditto_trio.workers.interaction import ToolError, ToolResult, tool
from tests.support.flows import EVERYTHING, call
from tests.support.lab import DO, Gate, background, gives, graph_of, lab, raises, step
from tests.support.records import troubled_graph

pytestmark = pytest.mark.anyio

ASK = infer.SampleInput(messages=[Message(role="user", content="secret question")])
USAGE = Usage(input_tokens=11, output_tokens=4, cached_input_tokens=3)


class Tracing:
    def __init__(self):
        self._exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
        provider.add_span_processor(SimpleSpanProcessor(self._exporter))
        self.tracer = provider.get_tracer("application")
        self.instruments = [OtelInstrument(tracer_provider=provider)]

    @property
    def spans(self):
        return self._exporter.get_finished_spans()

    def named(self, name):
        (span,) = (span for span in self.spans if span.name == name)
        return span

    def steps(self):
        return {span.attributes["ditto.step.id"]: span for span in self.having("ditto.step.id")}

    def having(self, attribute):
        return [span for span in self.spans if attribute in span.attributes]

    def failed(self):
        errors = (span for span in self.spans if span.status.status_code is StatusCode.ERROR)
        return {span.name: span.attributes["error.type"] for span in errors}

    def paths(self):
        """Give each span as the names that lead to it, with a step known by its id."""
        by_id = {span.context.span_id: span for span in self.spans}

        def path(span):
            name = span.attributes.get("ditto.step.id", span.name)
            return f"{path(by_id[span.parent.span_id])} > {name}" if span.parent else name

        return sorted(map(path, self.spans))

    def runtime(self, model=None, **interactions):
        workers = [create_infer_worker(), create_interaction_worker(**interactions)]
        providers = {"script": model} if model else {}
        return Runtime(workers=workers, providers=providers, sandbox=EVERYTHING, instruments=self.instruments)


@pytest.fixture
def tracing(caplog):
    yield Tracing()
    # The SDK only logs a wrong attribute, or a context that is detached in the wrong task.
    assert [each.message for each in caplog.get_records("call") if each.name.startswith("opentel")] == []


def gen_ai(span):
    return {key.removeprefix("gen_ai."): v for key, v in span.attributes.items() if key.startswith("gen_ai.")}


async def test_spans_nest_as_the_work_does_also_in_parallel_steps(tracing):
    async def query(ctx):
        with tracing.tracer.start_as_current_span(f"query of {ctx.execution.node_id}"):
            await anyio.lowlevel.checkpoint()

    async def nest(ctx):
        await ctx.run(graph_of("inner", leaf=query), None)

    async def body(plan):
        await plan.run(graph_of(a=query, b=query, c=step(nest, "a", "b")), None)

    async with lab(instruments=tracing.instruments) as runtime:
        with tracing.tracer.start_as_current_span("request") as request:
            await runtime.plan(body)
            assert get_current_span() is request
    assert [path.removeprefix("request > plan body > ") for path in tracing.paths()] == [
        "request",
        "request > plan body",
        "run g",
        "run g > a",
        "run g > a > query of a",
        "run g > b",
        "run g > b > query of b",
        "run g > c",
        "run g > c > run inner",
        "run g > c > run inner > leaf",
        "run g > c > run inner > leaf > query of leaf",
    ]
    assert tracing.failed() == {}


async def test_streamed_loop_is_one_span_whose_rounds_have_their_own_run_ids(tracing):
    loop = Loop(
        graph=graph_of(a=gives(1)), bind=lambda n: n, update=lambda n, _: n + 1, done=lambda n, _: n == 2
    )
    async with lab(instruments=tracing.instruments) as runtime:
        with tracing.tracer.start_as_current_span("request"):
            async with runtime.stream(runtime.loop, loop, 0) as events:
                run_ids = {event.run_id async for event in events}
    assert tracing.paths() == ["request", "request > loop g", *["request > loop g > a"] * 2]
    assert {span.attributes["ditto.graph.run_id"] for span in tracing.having("ditto.step.id")} == run_ids


async def test_step_that_succeeds_on_a_retry_has_not_failed(tracing):
    outcomes = [gives(1), raises(KeyError())]
    graph = graph_of(a=step(lambda ctx: outcomes.pop()(ctx), retry=Retry(backoff=0)))
    async with lab(instruments=tracing.instruments, host_id="here") as runtime:
        await runtime.run(graph, None)
    attributes = dict(tracing.named(f"step {DO}").attributes)
    assert attributes.pop("ditto.graph.run_id")
    assert attributes == {
        "ditto.graph.id": "g",
        "ditto.step.id": "a",
        "ditto.step.node": DO,
        "ditto.step.status": "succeeded",
        "ditto.step.attempts": 2,
        "ditto.worker.id": "lab",
        "ditto.worker.host": "here",
    }
    assert tracing.failed() == {}


async def test_only_the_failed_step_and_its_run_are_errors_and_no_message_is_recorded(tracing):
    async with lab(instruments=tracing.instruments) as runtime:
        with pytest.raises(LookupError):
            await runtime.run(troubled_graph(), None, error_grace=0)
    assert {
        id: (span.attributes["ditto.step.status"], span.status.is_ok) for id, span in tracing.steps().items()
    } == {
        "first": ("succeeded", True),
        "unwanted": ("skipped", True),
        "bad": ("failed", False),
        "slow": ("succeeded", True),
        "endless": ("cancelled", True),
    }
    assert tracing.failed() == {f"step {DO}": "LookupError", "run g": "LookupError"}
    assert not any("secret" in span.to_json() for span in tracing.spans)


@pytest.mark.parametrize(
    ("way", "anyio_backend"),
    [*itertools.product(["scope", "signal", "shutdown"], ["trio", "asyncio"]), ("native", "asyncio")],
)
async def test_cancelled_is_not_reported_as_failed(way, anyio_backend, tracing):
    gate, signal = Gate(), StopSignal()

    async def nest(ctx):
        await ctx.invoke(DO, gate)

    async def body(plan):
        await plan.run(graph_of(a=nest), None)

    async with (
        lab(instruments=tracing.instruments) as runtime,
        background(runtime.plan, body, signal=signal, native=way == "native") as job,
    ):
        await gate.started.wait()
        if way == "shutdown":
            await runtime.close(timeout=0)
        elif way == "signal":
            signal.stop(grace=0)
        else:
            job.cancel()
    assert job.cancelled or isinstance(job.error, RunStoppedError)
    assert (len(tracing.spans), tracing.failed()) == (5, {})
    status = "stopped" if way in ("signal", "shutdown") else "cancelled"
    assert tracing.named("plan body").attributes["ditto.call.status"] == status
    assert {span.attributes["ditto.step.status"] for span in tracing.steps().values()} == {"cancelled"}


async def test_steps_own_timeout_is_a_failure(tracing):
    async with lab(instruments=tracing.instruments) as runtime:
        with pytest.raises(StepTimeoutError):
            await runtime.run(graph_of(a=step(Gate(), timeout=0.001)), None)
    assert tracing.failed() == dict.fromkeys([f"step {DO}", "run g"], StepTimeoutError.code)


@pytest.mark.parametrize("wire_shape", [False, True])
async def test_model_call_follows_the_genai_conventions(wire_shape, tracing):
    wire = {
        "messages": [{"role": "user", "content": "secret question"}],
        "model": {"model": "small"},
        "generation": {"maxTokens": 50, "temperature": 0.5, "stop": ["END"]},
    }
    async with tracing.runtime(ScriptedProvider(["secret answer", USAGE])) as runtime:
        await runtime.invoke(infer.SAMPLE, wire if wire_shape else from_json(infer.SampleInput, wire))
    span = tracing.named("chat small")
    assert span.kind is SpanKind.CLIENT
    assert gen_ai(span) == {
        "operation.name": "chat",
        "provider.name": "script",
        "request.model": "small",
        "request.max_tokens": 50,
        "request.temperature": 0.5,
        "request.stop_sequences": ("END",),
        "response.model": "small",
        "response.finish_reasons": ("stop",),
        "usage.input_tokens": 11,
        "usage.output_tokens": 4,
        "usage.cache_read.input_tokens": 3,
    }
    assert not any("secret" in span.to_json() for span in tracing.spans)


async def test_failed_model_call_is_an_error_though_its_run_goes_on(tracing):
    async with tracing.runtime(ScriptedProvider(infer.InferError("secret", code="RATE_LIMITED"))) as runtime:
        await runtime.invoke(infer.SAMPLE, ASK)
    assert tracing.failed() == {"chat": "RATE_LIMITED"}


async def test_cancelled_model_call_claims_no_tokens_and_no_error(tracing):
    async with tracing.runtime(ScriptedProvider([lambda _: scope.cancel(), math.inf])) as runtime:
        with anyio.CancelScope() as scope:
            await runtime.invoke(infer.SAMPLE, ASK)
    assert (gen_ai(tracing.named("chat")), tracing.failed()) == ({"operation.name": "chat"}, {})


async def test_tokens_of_a_reasoning_strategy_count_once(tracing):
    model = ScriptedProvider({"answer": "42", "solutionSummary": "Add"}, usage=USAGE, repeat=True)
    request = {"messages": ASK.messages, "strategy": {"name": "self-consistency"}}
    async with tracing.runtime(model) as runtime:
        (await runtime.invoke(infer.TRAJECTORY, request)).unwrap()
    counts = [gen_ai(span)["usage.input_tokens"] for span in tracing.having("gen_ai.usage.input_tokens")]
    assert sum(counts) == 11 * len(model.requests) > 11


async def test_agents_tool_calls_follow_the_genai_conventions(tracing):
    @tool
    async def look(key: str) -> str:
        return "secret result"

    @tool
    async def book() -> str:
        raise ToolError("secret reason", code="SOLD_OUT")

    model = ScriptedProvider([call("a", "look", key="secret"), call("b", "book")], "Done")
    async with tracing.runtime(model, tools=[look, book]) as runtime:
        await run_react_flow(runtime, "Go", tools=[look, book])
    assert gen_ai(tracing.named("execute_tool look")) == {
        "operation.name": "execute_tool",
        "tool.name": "look",
        "tool.call.id": "a",
        "tool.type": "function",
    }
    assert tracing.failed() == {"execute_tool book": "SOLD_OUT"}
    finishes = [gen_ai(span)["response.finish_reasons"] for span in tracing.spans if span.name == "chat"]
    assert finishes == [("tool_call",), ("stop",)]
    assert len({span.context.trace_id for span in tracing.spans}) == 1
    assert not any("secret" in span.to_json() for span in tracing.spans)


async def test_mcp_call_is_a_tool_call_and_discovery_is_not(tracing):
    class Server:
        async def list_tools(self, cursor):
            return {"tools": [{"name": "now", "inputSchema": {"type": "object"}}]}

        async def call_tool(self, name, arguments):
            return ToolResult(content="Noon")

    async with tracing.runtime(mcp={"clock": Server()}) as runtime:
        await runtime.invoke(interaction.MCP, {"operation": "discover"})
        await runtime.invoke(
            interaction.MCP, {"operation": "invoke", "server": "clock", "call": call("a", "now")}
        )
    (span,) = tracing.having("gen_ai.operation.name")
    assert (span.name, gen_ai(span)["tool.type"]) == ("execute_tool now", "extension")


@pytest.mark.parametrize("caller_traces", [True, False])
async def test_received_call_continues_its_callers_trace_and_only_one_side_claims_the_tokens(
    caller_traces, tracing
):
    address = WorkerAddress(worker_id="far", worker_type="INFER", host_id="there", process_id="1")
    server = Runtime(
        workers={"far": create_infer_worker()},
        providers={"script": ScriptedProvider(["Hi", USAGE])},
        host_id="there",
        process_id="1",
        instruments=tracing.instruments,
    )

    class Link:
        id, available = "link", True

        async def invoke(self, invocation: Invocation):
            # With no context variables, so that the trace can only have come in the invocation.
            async with anyio.create_task_group() as group:
                contextvars.Context().run(group.start_soon, self._serve, invocation)
            return self.output

        async def _serve(self, invocation):
            self.output = await server.receive(invocation)

    instruments = tracing.instruments if caller_traces else []
    async with server, Runtime(transports=[Link()], instruments=instruments) as client:
        client.register_remote(address=address, capabilities=[infer.SAMPLE], transport_id="link")
        await client.invoke(infer.SAMPLE, ASK)
    node = infer.SAMPLE.name
    caller = f"invoke {node} > {node} > " if caller_traces else ""
    assert tracing.paths()[-1] == f"{caller}receive {node} > {node}"
    assert tracing.named(f"receive {node}").kind is SpanKind.SERVER
    assert [span.name for span in tracing.having("gen_ai.usage.input_tokens")] == ["chat"]


OFF = """
import sys, anyio
from ditto_trio import Runtime, define_worker
from ditto_trio.runtime import GraphRecord, StepRecord

StepRecord.__init__ = GraphRecord.__init__ = None  # making one would now raise

async def main():
    async with Runtime(workers=[define_worker("T", nodes={"T.NAP": lambda s, _: anyio.sleep(s)})]) as runtime:
        await runtime.invoke("T.NAP", 0)

anyio.run(main)
print([name for name in sys.modules if "opentelemetry" in name])
sys.modules["opentelemetry"] = None
import ditto_trio.adapters.otel
"""


def test_without_an_instrument_nothing_is_loaded_or_recorded_and_a_missing_extra_is_explained():
    done = subprocess.run([sys.executable, "-c", OFF], capture_output=True, text=True)
    assert done.stdout == "[]\n"
    assert "ditto-trio[otel]" in done.stderr.splitlines()[-1]
