"""The INFER cache. An entry is a hash; each tag and namespace has an index of its entries, by expiry."""

import json
from collections.abc import Sequence

from ditto_trio._support.canonical import digest, dump_json
from ditto_trio.contracts import JsonValue, to_json
from ditto_trio.workers.infer import CacheKey, CacheLookupOutput, CacheSelector

from ._store import FORMAT, RedisStore, check_format, milliseconds

_HELPERS = """
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

-- An index forgets expired entries, and lasts as long as its longest-lived one.
local function tidy(index)
  redis.call('ZREMRANGEBYSCORE', index, '-inf', now - 1)
  local last = redis.call('ZRANGE', index, -1, -1, 'WITHSCORES')[2]
  if last == 'inf' then redis.call('PERSIST', index)
  elseif last then redis.call('PEXPIREAT', index, tonumber(last) + 1) end
end

local function indexes_of(entry)
  return cjson.decode(redis.call('HGET', entry, 'indexes') or '[]')
end

local function drop(entry)
  for _, index in ipairs(indexes_of(entry)) do
    redis.call('ZREM', index, entry)
    tidy(index)
  end
  return redis.call('DEL', entry)
end
"""

_DROP = _HELPERS + "return drop(KEYS[1])"

# KEYS: the entry, then its indexes. ARGV: the format, the value and the lifetime.
_WRITE = f"""{_HELPERS}
-- A full server refuses only a script's first write, and never a deletion.
redis.call('HSETNX', KEYS[1], 'format', ARGV[1])
drop(KEYS[1])
local indexes = {{}}
for place = 2, #KEYS do indexes[place - 1] = KEYS[place] end
redis.call('HSET', KEYS[1], 'format', ARGV[1], 'value', ARGV[2], 'indexes', cjson.encode(indexes))
local expires = 'inf'
if ARGV[3] ~= '-1' then
  expires = now + ARGV[3]
  redis.call('PEXPIREAT', KEYS[1], expires)
end
for _, index in ipairs(indexes) do
  redis.call('ZADD', index, expires, KEYS[1])
  tidy(index)
end
"""

# An index may name an entry that expired or was evicted, and was then written again with other tags.
_DROP_INDEXED = f"""{_HELPERS}
local dropped = 0
for _, entry in ipairs(redis.call('ZRANGE', KEYS[1], 0, -1)) do
  for _, index in ipairs(indexes_of(entry)) do
    if index == KEYS[1] then dropped = dropped + drop(entry) end
  end
end
redis.call('DEL', KEYS[1])
return dropped
"""


class RedisCacheStore(RedisStore):
    """A `CacheStore` in Redis. Use it as an async context manager.

    `timeout` bounds connecting and each command.

    An entry expires after its write's `ttl`. Bound the total with Redis's `maxmemory`; if Redis evicts an
    index, invalidation misses its entries. Invalidating a tag or a namespace is atomic, and keeps Redis busy
    for as long as its entries take to delete.

    After `key_prefix`, `entry:<hash>` is a hash with `format` (1), `value` (JSON) and `indexes`. `tag:<hash>`
    and `namespace:<hash>` are sorted sets of entries by expiry time, which expire with their last entry. A
    later format is refused with UNSUPPORTED_FORMAT.
    """

    def __init__(self, url: str, *, key_prefix: str = "ditto:cache:", timeout: float = 5) -> None:
        super().__init__(url, key_prefix, timeout)

    async def lookup(self, key: CacheKey) -> CacheLookupOutput:
        """Give the key's value, unless there is none or it has expired."""
        format, text = await self._read(b"HMGET", self._entry(key), "format", "value")
        if format is None:
            return CacheLookupOutput(hit=False)
        check_format(int(format), "The cache entry")
        return CacheLookupOutput(hit=True, value=json.loads(text))

    async def write(self, key: CacheKey, value: JsonValue, *, ttl: float | None, tags: Sequence[str]) -> None:
        """Replace the key's value, lifetime and tags, in one atomic action."""
        if ttl == 0:
            await self._write(b"EVAL", _DROP, 1, self._entry(key))
            return
        keys = [self._entry(key), self._key("namespace", key.namespace or "")]
        keys += (self._key("tag", tag) for tag in tags)
        await self._write(
            b"EVAL", _WRITE, len(keys), *keys, FORMAT, dump_json(to_json(value)), milliseconds(ttl)
        )

    async def invalidate(self, selector: CacheSelector) -> int:
        """Drop the entries that match, in one atomic action, and say how many were live."""
        if selector.key is not None:
            return int(await self._write(b"EVAL", _DROP, 1, self._entry(selector.key)))
        index = self._key(selector.type, selector.tag if selector.type == "tag" else selector.namespace)
        return int(await self._write(b"EVAL", _DROP_INDEXED, 1, index))

    def _entry(self, key: CacheKey) -> str:
        return self._key("entry", [key.namespace or "", key.scope, key.key])

    def _key(self, kind: str, name: JsonValue) -> str:
        # Hashed, so that no text of a user's can reach another key.
        return f"{self._prefix}{kind}:{digest(name)}"
