"""Spans for calls and steps."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import cast

from ditto_trio._support.errors import summarise
from ditto_trio._support.extras import needs_extra
from ditto_trio._support.usage import total_tokens
from ditto_trio.contracts import Usage
from ditto_trio.runtime import StepRecord

from ._genai import MODEL_NODES, operation_of

with needs_extra("otel"):
    from opentelemetry import context, propagate
    from opentelemetry.trace import (
        Span,
        SpanKind,
        StatusCode,
        TracerProvider,
        get_current_span,
        get_tracer,
        set_span_in_context,
    )

# Set for a step whose remote caller traces it too. Only one of them may claim its tokens.
_TRACED_BY_CALLER = context.create_key("ditto_trio.traced_by_caller")
_AGENT = context.create_key("ditto_trio.agent")


class _Agent:
    """One run of an agent, which adds up the tokens of its own model calls and of its sub-agents'."""

    def __init__(self, name: str, outer: "_Agent | None") -> None:
        self.name = name
        self.outer = outer
        # Not under `gen_ai.usage`, where a sum over all spans would count each token again.
        self.tokens: Counter[str] = Counter()

    def spend(self, usage: Usage) -> None:
        self.tokens["ditto.agent.input_tokens"] += usage.input_tokens or 0
        self.tokens["ditto.agent.output_tokens"] += usage.output_tokens or 0
        self.tokens["ditto.agent.total_tokens"] += total_tokens(usage) or 0
        if self.outer is not None:
            self.outer.spend(usage)


def _current_agent() -> _Agent | None:
    return cast(_Agent | None, context.get_value(_AGENT))


class OtelInstrument:
    """Makes a span for each call and each step. Pass it as `Runtime(instruments=[OtelInstrument()])`.

    It uses the global tracer provider unless it is given one, and the global propagator for remote calls.
    Spans hold no inputs, outputs or error messages.

    - A call is `run GRAPH`, `invoke NODE`, `loop GRAPH`, `plan FUNCTION` or `cleanup GRAPH`, and one from
      another process is `receive NODE`. It has `ditto.call.kind`, `.name` and `.status`.
    - An agent is a call named `invoke_agent NAME`. It adds `gen_ai.operation.name` and `.agent.name`, and
      `ditto.agent.input_tokens`, `.output_tokens` and `.total_tokens`, which include its sub-agents'.
    - A step, with all its attempts, is `step NODE`. It has `ditto.graph.id` and `.run_id`; `ditto.step.id`,
      `.label`, `.node`, `.status`, `.attempts` and `.unknown_attempts`; `ditto.worker.id` and `.host`; and
      `gen_ai.agent.name`. The spans that its handler makes are its children.
    - A step that samples or reasons is one `chat MODEL`, with the tokens of all its model calls. It adds
      `gen_ai.operation.name`, `.provider.name`, `.request.*`, `.response.*` and `.usage.*`.
    - A step that calls a tool, also over MCP, is `execute_tool TOOL`. It adds `gen_ai.operation.name`,
      `.tool.name`, `.tool.call.id` and `.tool.type`.
    """

    def __init__(self, *, tracer_provider: TracerProvider | None = None) -> None:
        self._tracer = get_tracer("ditto_trio", tracer_provider=tracer_provider)

    @contextmanager
    def call(self, kind: str, name: str, trace: Mapping[str, str]) -> Iterator[None]:
        """Trace a call. One from another process continues its caller's trace."""
        parent, role = context.get_current(), SpanKind.INTERNAL
        if kind == "receive":
            parent, role = propagate.extract(trace), SpanKind.SERVER
            traced = get_current_span(parent).get_span_context().is_valid
            parent = context.set_value(_TRACED_BY_CALLER, traced, parent)
        attributes = {"ditto.call.kind": kind, "ditto.call.name": name}
        title, agent = f"{kind} {name}", None
        if kind == "plan" and name.startswith("agent "):
            agent = _Agent(name.removeprefix("agent "), _current_agent())
            title, parent = f"invoke_agent {agent.name}", context.set_value(_AGENT, agent, parent)
            attributes |= {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": agent.name}
        with self._span(title, parent, role, attributes) as span:
            status = "cancelled"
            try:
                yield
                status = "succeeded"
            except Exception as error:
                status = _note_error(span, error)
                raise
            finally:
                span.set_attribute("ditto.call.status", status)
                if agent is not None:
                    span.set_attributes(agent.tokens)

    @contextmanager
    def step(self, step: StepRecord) -> Iterator[None]:
        """Trace a step, with all its attempts."""
        served = bool(context.get_value(_TRACED_BY_CALLER))
        parent = context.set_value(_TRACED_BY_CALLER, False) if served else context.get_current()
        role = SpanKind.CLIENT if step.node in MODEL_NODES and not served else SpanKind.INTERNAL
        attributes = {
            "ditto.graph.id": step.graph_id,
            "ditto.graph.run_id": step.run_id,
            "ditto.step.id": step.id,
            "ditto.step.node": step.node,
        }
        if step.label is not None:
            attributes["ditto.step.label"] = step.label
        if agent := _current_agent():
            attributes["gen_ai.agent.name"] = agent.name
        # Named after the node, as step ids may be as many as a user's documents.
        with self._span(f"step {step.node}", parent, role, attributes) as span:
            yield
            # A step that was restored from a checkpoint made no attempt, and is in an earlier trace.
            if agent and step.node in MODEL_NODES and step.attempts and step.usage:
                agent.spend(step.usage)
            if span.is_recording():
                _describe(span, step, served)

    def trace(self) -> Mapping[str, str]:
        """Give the headers that carry the current span to a remote worker."""
        carrier: dict[str, str] = {}
        propagate.inject(carrier)
        return carrier

    @contextmanager
    def _span(
        self, name: str, parent: context.Context, kind: SpanKind, attributes: Mapping[str, str]
    ) -> Iterator[Span]:
        # Not `start_as_current_span`, which records exceptions' text and drops the parent's baggage.
        span = self._tracer.start_span(name, parent, kind, attributes)
        token = context.attach(set_span_in_context(span, parent))
        try:
            yield span
        finally:
            context.detach(token)
            span.end()


def _describe(span: Span, step: StepRecord, served: bool) -> None:
    span.set_attributes({"ditto.step.status": step.status, "ditto.step.attempts": step.attempts})
    if step.unknown_attempts:
        span.set_attribute("ditto.step.unknown_attempts", step.unknown_attempts)
    if step.worker is not None:
        span.set_attributes(
            {"ditto.worker.id": step.worker.worker_id, "ditto.worker.host": step.worker.host_id}
        )
    if step.status in ("failed", "unknown") and step.error is not None:
        _note_error(span, step.error)
    if not served and (operation := operation_of(step)):
        span.update_name(operation.name)
        span.set_attributes(
            {name: value for name, value in operation.attributes.items() if value is not None}
        )
        if operation.error is not None:
            _fail(span, operation.error)


def _note_error(span: Span, error: BaseException) -> str:
    """Mark the span as failed unless the error only says that work was stopped, and give the status."""
    summary = summarise(error)
    if summary.status == "failed":
        _fail(span, summary.code or summary.type)
    return summary.status


def _fail(span: Span, error_type: str) -> None:
    span.set_attribute("error.type", error_type)
    span.set_status(StatusCode.ERROR)
