"""OpenTelemetry tracing. Needs the extra `otel`."""

from ._instrument import OtelInstrument

__all__ = ["OtelInstrument"]
