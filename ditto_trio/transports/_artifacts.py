"""Payloads: a value on the wire, either inline or as a reference into a store that both ends can reach."""

import json
import logging
import uuid

import anyio.lowlevel

from ditto_trio._support.canonical import dump_json
from ditto_trio.contracts import (
    ContractError,
    DittoError,
    JsonObject,
    JsonValue,
    Reference,
    from_json,
    to_json,
)
from ditto_trio.runtime import ArtifactStore

from ._checks import BYTES, SOME_BYTES

logger = logging.getLogger("ditto_trio.transports")

INLINE_LIMIT = 65536
_RELEASE_TIMEOUT = 5.0


class InMemoryArtifactStore:
    """An `ArtifactStore` for runtimes in one process. It refuses to hold more than `max_bytes` of JSON."""

    def __init__(self, *, max_bytes: float = 256 * 2**20) -> None:
        self._room = SOME_BYTES.check("max_bytes", max_bytes)
        self._texts: dict[str, bytes] = {}

    async def put(self, value: JsonValue) -> Reference:
        """Store a copy of a value, or raise a `DittoError` with the code `ARTIFACT_STORE_FULL`."""
        await anyio.lowlevel.checkpoint()
        text = dump_json(to_json(value))
        if len(text) > self._room:
            raise DittoError(
                f"The artifact store has room for {self._room:.0f} more bytes, not for {len(text)}. "
                "Delete artifacts that are no longer needed, or raise max_bytes.",
                code="ARTIFACT_STORE_FULL",
            )
        uri = f"ditto://artifact/{uuid.uuid4()}"
        self._texts[uri] = text
        self._room -= len(text)
        return Reference(uri=uri, media_type="application/json")

    async def get(self, reference: Reference) -> JsonValue:
        """Give a copy of the value, or raise a `DittoError` with the code `ARTIFACT_NOT_FOUND`."""
        await anyio.lowlevel.checkpoint()
        if reference.uri not in self._texts:
            raise DittoError(
                "There is no such artifact: it was deleted, or is in another store.",
                code="ARTIFACT_NOT_FOUND",
            )
        return json.loads(self._texts[reference.uri])

    async def delete(self, reference: Reference) -> bool:
        """Forget a value, and say whether it was there."""
        await anyio.lowlevel.checkpoint()
        text = self._texts.pop(reference.uri, b"")
        self._room += len(text)
        return bool(text)


class PayloadCodec:
    """Turns values into wire payloads and back. The built-in transports do this by themselves.

    With a `store`, a value whose JSON is larger than `inline_limit_bytes` travels as a reference.
    """

    def __init__(
        self, store: ArtifactStore | None = None, *, inline_limit_bytes: float = INLINE_LIMIT
    ) -> None:
        self._store = store
        self._inline_limit = BYTES.check("inline_limit_bytes", inline_limit_bytes)

    async def encode(self, value: object) -> JsonObject:
        """Give the payload for a value. `release` it once it has been decoded, or never will be."""
        plain = to_json(value)
        if self._store is None or len(dump_json(plain)) <= self._inline_limit:
            return {"kind": "inline", "value": plain}
        return {"kind": "reference", "reference": to_json(await self._store.put(plain))}

    async def decode(self, payload: JsonObject) -> JsonValue:
        """Give the value that a payload holds or refers to, in wire shape."""
        if not is_payload(payload):
            raise ContractError(
                'A payload is {"kind": "inline", "value": ...} or {"kind": "reference", ...}.'
            )
        if payload["kind"] == "inline":
            return payload["value"]
        if self._store is None:
            raise DittoError(
                "A payload came by reference, but there is no artifact store here. "
                "Give both runtimes the same one, with Runtime(artifacts=...).",
                code="NO_ARTIFACT_STORE",
            )
        return await self._store.get(_reference(payload))

    async def release(self, payload: JsonObject) -> None:
        """Delete the artifact behind a payload, if there is one."""
        if self._store is not None and payload["kind"] == "reference":
            await self._store.delete(_reference(payload))


async def release_quietly(codec: PayloadCodec, payload: JsonObject) -> None:
    """Release a payload, also in a cancelled scope. A failure is logged, as it must not hide the outcome."""
    if payload["kind"] == "reference":
        try:
            with anyio.fail_after(_RELEASE_TIMEOUT, shield=True):
                await codec.release(payload)
        except Exception:
            logger.exception("An artifact could not be deleted")


def is_payload(data: JsonValue) -> bool:
    if not isinstance(data, dict):
        return False
    if data.get("kind") == "inline":
        return "value" in data
    reference = data.get("reference")
    return data.get("kind") == "reference" and type(reference) is dict and type(reference.get("uri")) is str


def _reference(payload: JsonObject) -> Reference:
    return from_json(Reference, payload["reference"], ignore_unknown=True)
