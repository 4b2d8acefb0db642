"""The MEMORY worker: it checks what goes into a store and what comes out, and reports failure as data."""

import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from ditto_trio._support.failures import Failures
from ditto_trio._support.rules import whole
from ditto_trio.contracts import (
    ABSENT,
    ConfigError,
    ContractError,
    ErrorInfo,
    NodeResult,
    NodeType,
    from_json,
)
from ditto_trio.runtime import WorkerContext, WorkerDefinition, define_worker

from ._contracts import (
    DELETE,
    GET,
    QUERY,
    SEARCH,
    UPDATE,
    WRITE,
    DeleteInput,
    DeleteOutput,
    GetInput,
    MemoryItem,
    MemorySearchProvider,
    MemorySearchResult,
    MemoryStore,
    MemoryStoreError,
    QueryInput,
    QueryOutput,
    SearchInput,
    UpdateInput,
    WriteInput,
)

InputT = TypeVar("InputT")
OutputT = TypeVar("OutputT")

_LIMIT = whole(1, 10_000)
_FAILURES = Failures(
    log=logging.getLogger("ditto_trio.memory"),
    unexpected=ErrorInfo(
        code=MemoryStoreError.code, message="The memory backend failed. The worker's log has the details."
    ),
)


def create_memory_worker(
    *,
    store: MemoryStore,
    search: MemorySearchProvider | None = None,
    query_limit: int | None = None,
    search_limit: int | None = None,
    concurrency: int | None = None,
) -> WorkerDefinition:
    """Define a worker with the six MEMORY nodes over `store`, which the caller opens and closes.

    `search` answers MEMORY.SEARCH in place of the store. The limits apply to requests that give none.
    """
    for method in ("get", "query", "write", "update", "delete"):
        if not callable(getattr(store, method, None)):
            raise ConfigError(
                f"store= needs a MemoryStore, such as SqliteMemoryStore(path), and this "
                f"{type(store).__name__} has no {method}() method."
            )
    if search is not None and not callable(search):
        raise ConfigError("search= needs an async function of (input, ctx).")
    for name, limit in (("query_limit", query_limit), ("search_limit", search_limit)):
        if limit is not None:
            _LIMIT.check(f"{name}=", limit)

    nodes = _Nodes(store, search, query_limit, search_limit)
    return define_worker(
        "MEMORY",
        nodes={
            GET: _handler(GET, nodes.get),
            QUERY: _handler(QUERY, nodes.query),
            SEARCH: _handler(SEARCH, nodes.search),
            WRITE: _handler(WRITE, nodes.write),
            UPDATE: _handler(UPDATE, nodes.update),
            DELETE: _handler(DELETE, nodes.delete),
        },
        concurrency=concurrency,
    )


def _handler(
    node: NodeType[InputT, NodeResult[OutputT]],
    operation: Callable[[InputT, WorkerContext], Awaitable[OutputT]],
) -> Callable[[object, WorkerContext], Awaitable[NodeResult[OutputT]]]:
    async def handle(input: object, ctx: WorkerContext) -> NodeResult[OutputT]:
        try:
            output = await operation(from_json(node.input, input), ctx)
        except Exception as error:
            return _FAILURES.result(node.name, error)
        return NodeResult(node=node.name, status="success", output=output)

    return handle


class _Nodes:
    def __init__(
        self,
        store: MemoryStore,
        search: MemorySearchProvider | None,
        query_limit: int | None,
        search_limit: int | None,
    ) -> None:
        self._store = store
        self._search = search
        self._query_limit = query_limit
        self._search_limit = search_limit

    async def get(self, input: GetInput, ctx: WorkerContext) -> tuple[MemoryItem, ...]:
        if input.ids is None and input.keys is None:
            raise ContractError("MEMORY.GET needs ids or keys. To list memories, use MEMORY.QUERY.")
        ids, keys = _distinct("ids", input.ids or ()), _distinct("keys", input.keys or ())
        if not ids and not keys:
            return ()
        found = _items(await self._store.get(GetInput(ids=ids or None, keys=keys or None)))
        wanted = [("id", id) for id in ids] + [("key", key) for key in keys]
        places: dict[tuple[str, str | None], int] = {name: place for place, name in enumerate(wanted)}

        def place(item: MemoryItem) -> int:
            return places.get(("id", item.id), places.get(("key", item.key), -1))

        _expect(all(place(item) >= 0 for item in found), "a memory that was not asked for")
        return tuple(sorted({item.id: item for item in found}.values(), key=place))

    async def query(self, input: QueryInput, ctx: WorkerContext) -> QueryOutput:
        limit = _limit(input.limit, self._query_limit or ctx.services.config.memory.query_limit)
        if input.cursor == "":
            raise ContractError("cursor is empty. Leave it out for the first page.")
        page = _decode(QueryOutput, await self._store.query(replace(input, limit=limit)))
        _expect(len(page.items) <= limit, f"more than the {limit} memories asked for")
        _expect(page.next_cursor != "", "an empty cursor")
        _expect_ids(page.items)
        return page

    async def search(self, input: SearchInput, ctx: WorkerContext) -> tuple[MemorySearchResult, ...]:
        limit = _limit(input.limit, self._search_limit or ctx.services.config.memory.search_limit)
        input = replace(input, limit=limit)
        if self._search is not None:
            found = await self._search(input, ctx)
        elif search := getattr(self._store, "search", None):
            found = await search(input)
        else:
            message = "This store cannot search. Give create_memory_worker a search= function."
            raise MemoryStoreError(message, code="SEARCH_UNAVAILABLE")
        results = _decode(tuple[MemorySearchResult, ...], found)
        _expect(len(results) <= limit, f"more than the {limit} results asked for")
        _expect_ids([result.memory for result in results])
        return results

    async def write(self, input: WriteInput, ctx: WorkerContext) -> tuple[MemoryItem, ...]:
        if not input.memories:
            return ()
        for index, draft in enumerate(input.memories):
            if draft.key is not None:
                _require_name(f"memories[{index}].key", draft.key)
        written = _items(await self._store.write(input))
        _expect(len(written) == len(input.memories), "something other than one memory for each draft")
        return written

    async def update(self, input: UpdateInput, ctx: WorkerContext) -> tuple[MemoryItem, ...]:
        if not input.memories:
            return ()
        mentions = Counter(entry.id for entry in input.memories)
        for index, entry in enumerate(input.memories):
            _require_name(f"memories[{index}].id", entry.id)
            if mentions[entry.id] > 1:
                raise ContractError(f"memories[{index}].id is repeated. Give one change for each memory.")
            if entry.content is ABSENT and entry.metadata is None:
                raise ContractError(f"memories[{index}] changes nothing. Give content, metadata or both.")
        updated = _items(await self._store.update(input))
        _expect(
            Counter(item.id for item in updated) == mentions, "other memories than those it was to change"
        )
        return updated

    async def delete(self, input: DeleteInput, ctx: WorkerContext) -> DeleteOutput:
        ids = _distinct("ids", input.ids)
        if not ids:
            return DeleteOutput(deleted=())
        output = _decode(DeleteOutput, await self._store.delete(DeleteInput(ids=ids)))
        _expect(Counter(output.deleted) <= Counter(ids), "an id that it was not to delete, or one twice")
        return output


def _limit(requested: int | None, default: int) -> int:
    if requested is not None and not _LIMIT.accepts(requested):
        raise ContractError(f"limit must be {_LIMIT.expects}, not {requested}.")
    return requested or default


def _require_name(where: str, name: str) -> None:
    if not name.strip():
        raise ContractError(f"{where} is blank. An id or a key needs at least one visible character.")


def _distinct(field: str, names: Sequence[str]) -> tuple[str, ...]:
    for index, name in enumerate(names):
        _require_name(f"{field}[{index}]", name)
    return tuple(dict.fromkeys(names))


def _decode(type: type[OutputT], output: object) -> OutputT:
    try:
        return from_json(type, output)
    except ContractError as error:
        raise _bad_output(f"an output of the wrong shape ({error})") from None


def _items(output: Any) -> tuple[MemoryItem, ...]:
    items = _decode(tuple[MemoryItem, ...], output)
    _expect_ids(items)
    return items


def _expect_ids(items: Sequence[MemoryItem]) -> None:
    _expect(all(item.id.strip() for item in items), "a memory with a blank id")


def _expect(condition: bool, otherwise: str) -> None:
    if not condition:
        raise _bad_output(otherwise)


def _bad_output(what: str) -> MemoryStoreError:
    return MemoryStoreError(f"The memory backend gave {what}.", code="INVALID_BACKEND_OUTPUT")
