"""Trace context crosses each transport. The worker process serves this module's `workers`."""

from contextlib import asynccontextmanager

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from ditto_trio import Runtime, define_worker
from ditto_trio.adapters.otel import OtelInstrument
from tests.support.placements import Server


def recording():
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    return exporter, provider


def family(exporter):
    spans = exporter.get_finished_spans()
    return [
        [span.context.trace_id, span.context.span_id, span.parent and span.parent.span_id] for span in spans
    ]


@asynccontextmanager
async def workers():
    exporter, provider = recording()
    trace.set_tracer_provider(provider)

    async def spans(_, ctx):
        return family(exporter)

    yield {"w": define_worker("W", nodes={"W.SPANS": spans})}


@pytest.mark.anyio
@pytest.mark.parametrize("kind", ["ipc", "http", "nats"])
async def test_a_remote_handlers_spans_descend_from_the_callers_step(kind, request):
    exporter, provider = recording()
    nats = request.getfixturevalue("broker") if kind == "nats" else None
    with Server(kind, "--otel", nats=nats, target="tests.transports.test_tracing:workers") as server:
        async with (
            server.transport() as transport,
            Runtime(instruments=[OtelInstrument(tracer_provider=provider)]) as runtime,
        ):
            await transport.register_workers(runtime, ["W.SPANS"])
            await runtime.invoke("W.SPANS", None)
            ours = family(exporter)
            theirs = await runtime.invoke("W.SPANS", None)
    assert len({trace_id for trace_id, _, _ in ours + theirs}) == 1
    assert theirs[-1][2] == ours[0][1]  # spans end innermost first
