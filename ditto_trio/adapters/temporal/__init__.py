"""Jobs that Temporal queues. Needs the extra `temporal`."""

from ditto_trio._support.extras import needs_extra

with needs_extra("temporal"):
    from ._queue import TemporalJobQueue

__all__ = ["TemporalJobQueue"]
