import anyio
import pytest

from ditto_trio.config import load_config
from ditto_trio.contracts import ConfigError, NodeType, from_json, to_json
from ditto_trio.runtime import Runtime, define_worker
from ditto_trio.workers import memory
from ditto_trio.workers.memory import MemoryItem, create_memory_worker

pytestmark = pytest.mark.anyio

A, B, C = (MemoryItem(id=name, key=f"key-{name}", content=name) for name in "abc")


class Store:
    """Gives `output` to every call, or raises it, and notes the inputs."""

    def __init__(self, output=()):
        self.output = output
        self.inputs = []

    async def get(self, input):
        self.inputs.append(input)
        if isinstance(self.output, Exception):
            raise self.output
        return self.output

    query = search = write = update = delete = get


async def call(store, node, input, config=None, **options):
    async with Runtime(workers=[create_memory_worker(store=store, **options)], config=config) as runtime:
        return await runtime.invoke(node, input)


async def test_six_nodes_work_on_sqlite_in_wire_shape_and_their_results_survive_json():
    async with (
        memory.SqliteMemoryStore(":memory:") as store,
        Runtime(workers=[create_memory_worker(store=store)]) as runtime,
    ):

        async def invoke(node, **input):
            result = await runtime.invoke(node.name, input)
            assert from_json(node.output, to_json(result)) == result
            assert result.node == node.name
            return result.unwrap()

        a, b = await invoke(memory.WRITE, memories=[{"content": "tea", "key": "k"}, {"content": None}])
        assert await invoke(memory.GET, keys=["k"], ids=[b.id]) == (b, a)
        page = await invoke(memory.QUERY, limit=1, orderBy=[{"field": "created", "direction": "desc"}])
        assert page.items == (b,)
        assert [result.memory for result in await invoke(memory.SEARCH, query="Tea?")] == [a]
        (relabelled,) = await invoke(memory.UPDATE, memories=[{"id": a.id, "metadata": {"snake_case": 1}}])
        assert (relabelled.content, relabelled.metadata) == ("tea", {"snake_case": 1})
        (emptied,) = await invoke(memory.UPDATE, memories=[{"id": a.id, "content": None}])
        assert (emptied.content, emptied.metadata) == (None, {"snake_case": 1})
        assert (await invoke(memory.DELETE, ids=[a.id, a.id, "x"])).deleted == (a.id,)


async def test_get_orders_by_ids_then_keys_and_gives_each_memory_once():
    store = Store([A, B, C, A])
    result = await call(
        store, memory.GET, {"ids": ["c", "missing", "c"], "keys": ["key-b", "key-c", "key-a"]}
    )
    assert result.unwrap() == (C, B, A)
    assert store.inputs[0].ids == ("c", "missing")


@pytest.mark.parametrize(
    ("node", "input", "output"),
    [
        (memory.GET, {"ids": []}, ()),
        (memory.WRITE, {"memories": []}, ()),
        (memory.UPDATE, {"memories": []}, ()),
        (memory.DELETE, {"ids": []}, memory.DeleteOutput(deleted=())),
    ],
)
async def test_empty_batch_never_reaches_the_store(node, input, output):
    assert (await call(Store(RuntimeError()), node, input)).unwrap() == output


@pytest.mark.parametrize(
    ("node", "input", "problem"),
    [
        (memory.GET, {}, "needs ids or keys"),
        (memory.GET, {"ids": "abc"}, "ids"),
        (memory.GET, {"keys": ["a", " "]}, "keys[1] is blank"),
        (memory.QUERY, {"limit": 0}, "from 1 to 10000"),
        (memory.QUERY, {"limit": True}, "limit"),
        (memory.QUERY, {"cursor": ""}, "cursor is empty"),
        (memory.QUERY, {"orderBy": [{"field": "key", "direction": "up"}]}, "orderBy[0].direction"),
        (memory.SEARCH, {}, "query"),
        (memory.SEARCH, {"query": "x", "limit": 10_001}, "from 1 to 10000"),
        (memory.WRITE, {"memories": [{"key": "k"}]}, "memories[0].content"),
        (memory.WRITE, {"memories": [{"content": 1, "key": ""}]}, "memories[0].key is blank"),
        (memory.WRITE, {"memories": [{"content": float("nan")}]}, "not a JSON number"),
        (memory.UPDATE, {"memories": [{"id": "a"}]}, "changes nothing"),
        (memory.UPDATE, {"memories": [{"id": "a", "content": 1}] * 2}, "repeated"),
        (memory.UPDATE, {"memories": [{"id": "a", "content": 1, "key": "k"}]}, "key: unknown field"),
        (memory.DELETE, {"ids": [""]}, "ids[0] is blank"),
    ],
)
async def test_bad_input_is_a_failed_result_that_says_where(node, input, problem):
    result = await call(Store(RuntimeError()), node, input)
    assert (result.status, result.error.code) == ("failed", "INVALID_INPUT")
    assert problem in result.error.message


@pytest.mark.parametrize(
    ("node", "input", "output"),
    [
        (memory.GET, {"ids": ["a"]}, None),
        (memory.GET, {"ids": ["a"]}, [B]),
        (memory.QUERY, {"limit": 1}, {"items": [A, B]}),
        (memory.QUERY, {}, {"items": [], "nextCursor": ""}),
        (memory.SEARCH, {"query": ""}, [{"memory": A, "score": float("inf")}]),
        (memory.SEARCH, {"query": "", "limit": 1}, [{"memory": A}, {"memory": B}]),
        (memory.WRITE, {"memories": [{"content": 1}]}, []),
        (memory.WRITE, {"memories": [{"content": 1}]}, [{"id": "", "content": 1}]),
        (memory.UPDATE, {"memories": [{"id": "a", "content": 1}]}, [B]),
        (memory.DELETE, {"ids": ["a"]}, {"deleted": ["a", "a"]}),
    ],
)
async def test_bad_output_is_blamed_on_the_backend(node, input, output):
    assert (await call(Store(output), node, input)).error.code == "INVALID_BACKEND_OUTPUT"


async def test_stores_own_error_keeps_its_code_and_any_other_goes_only_to_the_log(caplog):
    result = await call(Store(memory.MemoryStoreError("Taken.", code="CONFLICT")), memory.GET, {"ids": ["a"]})
    assert (result.error.code, result.error.message) == ("CONFLICT", "Taken.")
    result = await call(Store(OSError("private detail")), memory.GET, {"ids": ["a"]})
    assert result.error.code == "MEMORY_BACKEND_ERROR"
    assert "private detail" not in repr(result)
    assert "private detail" in caplog.text


@pytest.mark.parametrize(
    ("node", "input", "output", "option", "default"),
    [(memory.QUERY, {}, {"items": []}, "query", 100), (memory.SEARCH, {"query": "x"}, [], "search", 10)],
)
async def test_request_beats_option_beats_config_beats_default(
    tmp_path, node, input, output, option, default
):
    (tmp_path / "ditto.yaml").write_text(f"workers: {{memory: {{{option}Limit: 3}}}}")
    config, store, options = (
        load_config(tmp_path / "ditto.yaml", env={}),
        Store(output),
        {f"{option}_limit": 2},
    )
    await call(store, node, input | {"limit": 1}, config, **options)
    await call(store, node, input, config, **options)
    await call(store, node, input, config)
    await call(store, node, input)
    assert [input.limit for input in store.inputs] == [1, 2, 3, default]


async def test_search_function_beats_the_store_may_call_other_nodes_and_keeps_its_order():
    rank = NodeType("OTHER.RANK")

    async def ranked(query, ctx):
        return [{"memory": B, "score": 0.1}, {"memory": A, "score": 0.9}]

    worker = create_memory_worker(
        store=Store(RuntimeError()), search=lambda input, ctx: ctx.invoke(rank, input)
    )
    async with Runtime(workers=[worker, define_worker("OTHER", nodes={rank: ranked})]) as runtime:
        results = (await runtime.invoke(memory.SEARCH, memory.SearchInput(query="x"))).unwrap()
    assert [result.memory for result in results] == [B, A]


async def test_store_without_search_says_so():
    store = Store()
    store.search = None
    assert (await call(store, memory.SEARCH, {"query": "x"})).error.code == "SEARCH_UNAVAILABLE"


async def test_cancel_reaches_the_store_and_is_not_turned_into_a_result():
    class Hanging(Store):
        async def get(self, input):
            scope.cancel()
            await anyio.sleep_forever()

    async with Runtime(workers=[create_memory_worker(store=Hanging())]) as runtime:
        with anyio.CancelScope() as scope:
            await runtime.invoke(memory.GET, {"ids": ["a"]})
    assert scope.cancelled_caught


@pytest.mark.parametrize("options", [{"store": "memories.db"}, {"search": 1}, {"query_limit": 0}])
def test_wrong_option_is_refused_at_once(options):
    with pytest.raises(ConfigError, match=f"{next(iter(options))}="):
        create_memory_worker(**{"store": Store()} | options)
