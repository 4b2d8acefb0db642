"""Workers and events on NATS. Needs the extra `nats`."""

from ._events import create_nats_event_fabric
from ._server import serve_worker_nats
from ._transport import create_nats_transport

__all__ = ["create_nats_event_fabric", "create_nats_transport", "serve_worker_nats"]
