"""Calling workers in other processes and on other machines, and serving them."""

from ._artifacts import InMemoryArtifactStore, PayloadCodec
from ._call import RemoteCall
from ._caller import RemoteTransport, TransportOptions
from ._http_client import create_http_transport
from ._http_server import create_worker_http_handler
from ._ipc import create_ipc_transport, serve_worker_ipc
from ._process import WorkerProcess, open_worker_process
from ._receiver import OutgoingReply, Receiver

__all__ = [
    "InMemoryArtifactStore",
    "OutgoingReply",
    "PayloadCodec",
    "Receiver",
    "RemoteCall",
    "RemoteTransport",
    "TransportOptions",
    "WorkerProcess",
    "create_http_transport",
    "create_ipc_transport",
    "create_worker_http_handler",
    "open_worker_process",
    "serve_worker_ipc",
]
