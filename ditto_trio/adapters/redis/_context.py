"""Scoped contexts, under the keys and in the JSON that the TypeScript runtime uses."""

import json
import uuid

from ditto_trio._support.canonical import dump_json
from ditto_trio._support.rules import SECONDS
from ditto_trio.config import RuntimeConfig
from ditto_trio.contracts import ContractError, from_json, to_json
from ditto_trio.workers.context import (
    Context,
    ContextError,
    ContextScope,
    StoredContext,
    scope_key,
    state_conflict_error,
)

from ._store import FORMAT, RedisStore, check_format, milliseconds

# ARGV: the expected version as JSON (null to create), the new value, and its lifetime.
_COMPARE_AND_SET = """
local text, version = redis.call('GET', KEYS[1]), cjson.null
if text then
  local readable, stored = pcall(cjson.decode, text)
  if not readable or type(stored) ~= 'table' or type(stored.version) ~= 'string' then return 0 end
  version = stored.version
end
if version ~= cjson.decode(ARGV[1]) then return 0 end
redis.call('SET', KEYS[1], ARGV[2])
if ARGV[3] ~= '-1' then redis.call('PEXPIRE', KEYS[1], ARGV[3]) end
return 1
"""


class RedisContextStore(RedisStore):
    """A `ContextStateStore` in Redis. Use it as an async context manager.

    A scope expires `ttl` seconds after its last write. `ttl` and `key_prefix` default to `config`'s.
    `timeout` bounds connecting and each command.

    The key is `key_prefix` (`ditto:context:`) and `scope:<hash>`, so a scope's text cannot reach another key.
    The value is JSON `{"version", "context"}`, as the TypeScript runtime has it. That is format 1, which has
    no `format` key. A later format is refused with UNSUPPORTED_FORMAT.
    """

    _ERROR = ContextError
    _UNAVAILABLE = "STATE_STORE_UNAVAILABLE"

    def __init__(
        self,
        url: str,
        *,
        ttl: float | None = None,
        key_prefix: str | None = None,
        timeout: float = 5,
        config: RuntimeConfig | None = None,
    ) -> None:
        configured = (config or RuntimeConfig()).context.cache
        super().__init__(url, configured.key_prefix if key_prefix is None else key_prefix, timeout)
        self._ttl = configured.ttl if ttl is None else ttl
        SECONDS.check("ttl", self._ttl)

    async def get(self, scope: ContextScope) -> StoredContext | None:
        """Give what the scope holds, or `None`."""
        key = self._prefix + scope_key(scope)
        text = await self._read(b"GET", key)
        if text is None:
            return None
        try:
            stored = json.loads(text)
            # The first format has no marker, since the TypeScript runtime writes none.
            check_format(stored.get("format", FORMAT), f"The context at {key}")
            return from_json(StoredContext, stored, ignore_unknown=True)
        except (ValueError, AttributeError, RecursionError, ContractError):
            message = f"The Redis key {key} does not hold a stored context. Delete it, or change key_prefix."
            raise ContextError(message, code="INVALID_STATE") from None

    async def compare_and_set(
        self, scope: ContextScope, expected_version: str | None, context: Context
    ) -> StoredContext:
        """Store `context`, if the scope is still at `expected_version`."""
        # Decoded first, so that nothing is written that could not be read back.
        stored = from_json(StoredContext, {"version": str(uuid.uuid4()), "context": context})
        args = (dump_json(expected_version), dump_json(to_json(stored)), milliseconds(self._ttl))
        if not await self._write(b"EVAL", _COMPARE_AND_SET, 1, self._prefix + scope_key(scope), *args):
            raise state_conflict_error()
        return stored
