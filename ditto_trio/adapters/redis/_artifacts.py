"""Artifacts: large payloads that travel by reference, and expire if nobody deletes them."""

import json
import re
import uuid

from ditto_trio._support.canonical import dump_json
from ditto_trio._support.rules import SECONDS
from ditto_trio.contracts import DittoError, JsonValue, Reference, to_json

from ._store import FORMAT, RedisStore, check_format, milliseconds

_SCHEME = "ditto://artifact/"


class RedisArtifactStore(RedisStore):
    """An `ArtifactStore` in Redis, which several hosts can share. Use it as an async context manager.

    An artifact expires `ttl` seconds after it was put. `timeout` bounds connecting and each command.

    The key is `key_prefix` and a UUID, referred to as `ditto://artifact/<uuid>`. The value is JSON
    `{"format": 1, "value"}`. A later format is refused with UNSUPPORTED_FORMAT.
    """

    # An artifact whose reference never came back is as good as absent.
    _IN_DOUBT = "STORE_UNAVAILABLE"

    def __init__(
        self, url: str, *, ttl: float = 3600, key_prefix: str = "ditto:artifact:", timeout: float = 5
    ) -> None:
        super().__init__(url, key_prefix, timeout)
        SECONDS.check("ttl", ttl)
        self._lifetime = milliseconds(ttl)

    async def put(self, value: JsonValue) -> Reference:
        """Store a value and give a new reference to it."""
        id, text = str(uuid.uuid4()), dump_json({"format": FORMAT, "value": to_json(value)})
        expiry = () if self._lifetime < 0 else ("PX", self._lifetime)
        await self._write(b"SET", self._prefix + id, text, *expiry)
        return Reference(uri=_SCHEME + id, media_type="application/json")

    async def get(self, reference: Reference) -> JsonValue:
        """Give the value, or raise a `DittoError` with the code `ARTIFACT_NOT_FOUND`."""
        key = self._key(reference)
        text = key and await self._read(b"GET", key)
        if not text:
            raise DittoError(
                "There is no such artifact: it was deleted, has expired, or is in another store.",
                code="ARTIFACT_NOT_FOUND",
            )
        stored = json.loads(text)
        check_format(stored.get("format"), "The artifact")
        return stored["value"]

    async def delete(self, reference: Reference) -> bool:
        """Remove the artifact, and say whether it was there."""
        key = self._key(reference)
        return bool(key and await self._write(b"DEL", key))

    def _key(self, reference: Reference) -> str | None:
        # A reference may come from a peer, and must not name any other key.
        match = re.fullmatch(_SCHEME + "([0-9a-f-]{36})", reference.uri)
        return self._prefix + match[1] if match else None
