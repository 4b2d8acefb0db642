"""Calling workers in other processes and on other machines, and serving them."""

from ._artifacts import InMemoryArtifactStore, PayloadCodec

__all__ = ["InMemoryArtifactStore", "PayloadCodec"]
