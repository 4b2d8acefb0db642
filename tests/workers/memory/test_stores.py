"""What the SQLite and the PostgreSQL store both do."""

import sys
from contextlib import AsyncExitStack

import anyio
import pytest
from anyio.streams.text import TextReceiveStream

from ditto_trio.contracts import ConfigError
from ditto_trio.testing import check_memory_store
from ditto_trio.workers import memory
from tests.support.docs import ROOT
from tests.support.memories import (
    EMBEDDING,
    contents,
    delete,
    embed,
    failing_with,
    search,
    store_at,
    update,
    write,
)
from tests.support.postgres import postgres_server, require_pgvector

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["sqlite", "postgres"])
def place(request, tmp_path):
    return str(tmp_path / "memories.db") if request.param == "sqlite" else postgres_server().new_dsn()


@pytest.fixture
def vector_place(place):
    if place.startswith("postgresql:"):
        require_pgvector()
    return place


async def test_store_conforms(place):
    await check_memory_store(lambda: store_at(place))


async def test_store_with_an_embedder_conforms(vector_place):
    await check_memory_store(lambda: store_at(vector_place, **EMBEDDING))


@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_processes_on_both_backends_that_race_from_an_empty_database_lose_no_update(place):
    async with AsyncExitStack() as stack:
        writers = []
        for name, backend in {"a": "trio", "b": "asyncio", "c": "asyncio"}.items():
            command = [sys.executable, "-m", "tests.support.memories", place, name, "15", backend]
            writers.append(
                await stack.enter_async_context(await anyio.open_process(command, cwd=ROOT, stderr=None))
            )
        for writer in writers:
            await writer.stdout.receive()
        for writer in writers:
            await writer.stdin.send(b"go\n")
        claims = ["".join([text async for text in TextReceiveStream(writer.stdout)]) for writer in writers]
        assert [await writer.wait() for writer in writers] == [0, 0, 0]

    assert sorted(map(int, " ".join(claims).split())) == list(range(15))
    async with store_at(place) as store:
        assert await contents(store, filter={"metadata.changed": True}) == ["changed"] * 15
        for name in "abc":
            assert await contents(store, filter={"metadata.writer": name}) == [
                f"{name} {n}" for n in range(15)
            ]


async def test_keyword_search_folds_case_accents_and_word_forms_and_finds_unspaced_scripts(place):
    found_by = {
        "Crème Brûlée": ["creme", "BRULEE", "cre\u0300me"],
        "Straße in Łódź": ["STRASSE", "lodz"],
        "The steps were failing": ["Why does a step fail?"],
        "北京的天气很好": ["天气", "北京天气怎么样", "好"],
        "東京タワーへ行く": ["タワー", "ﾀﾜｰ"],
        "用Python写代码": ["python", "代码"],
        "서울에서 만나요": ["서울"],
        "Привет, мир": ["ПРИВЕТ"],
        "हिन्दी भाषा": ["भाषा"],
        "set error_grace=5": ["error_grace", "grace"],
        "to be": ["To be?"],
    }
    async with store_at(place) as store:
        await write(store, *found_by, {"title": "Invoice", "lines": [{"total": 4711}]})
        for text, queries in found_by.items():
            for query in queries:
                assert await search(store, query) == [text], query
        assert len(await search(store, "4711")) == len(await search(store, {"text": "invoice"})) == 1
        assert await search(store, "title") == []


async def test_any_text_is_a_query(place):
    async with store_at(place) as store:
        await write(store, "otters float")
        for query in ["", " ", '"', "*", "\0", "\ud800", "-", "()", "🙂", "AND", "NOT", "x" * 100_000, None]:
            assert await search(store, query) == []
        for query in ['"otters', "NOT otters", "words:otters", "otters' & !", "otters " * 50_000]:
            assert await search(store, query) == ["otters float"]
        assert await search(store, " ".join(["otters", *map(str, range(20_000))])) == ["otters float"]


async def test_more_matching_words_rank_higher(place):
    async with store_at(place) as store:
        await write(
            store, "a step runs", "when one step fails, running steps finish", "what happens", "b", "c", "d"
        )
        found = await store.search(memory.SearchInput(query="What happens to running steps when one fails?"))
    assert [result.memory.content[:6] for result in found] == ["when o", "a step"]
    assert found[0].score > found[1].score


async def test_taken_key_is_a_conflict_that_writes_nothing(place):
    async with store_at(place) as store:
        with failing_with("CONFLICT", "'twice'"):
            await write(store, "one", "two", key="twice")
        assert await contents(store) == await search(store, "one") == []


async def test_batches_and_values_beyond_the_databases_own_limits_work(place):
    long = "".join(map(str, range(3000)))
    async with store_at(place) as store:
        items = await write(store, *range(1100))
        assert await store.get(memory.GetInput(ids=[item.id for item in items] + ["x"] * 40_000)) == items
        await write(store, "a", metadata={long: long + "a"}, key="🙂" * 512)
        await write(store, "b", metadata={long: long + "b"})
        assert await contents(store, filter={f"metadata.{long}": long + "b"}) == ["b"]
        assert await store.get(memory.GetInput(keys=["\0", "\ud800"])) == ()


async def test_bad_requests_say_what_to_do(place):
    async with store_at(place) as store:
        await write(store, 1, 2)
        cursor = (await store.query(memory.QueryInput(limit=1))).next_cursor
        for fields, advice in [
            ({"order_by": [memory.OrderBy(field="topic")]}, "Use 'metadata.topic'"),
            ({"filter": {"key": {"like": "x"}}}, "'like' is not an operator"),
            ({"filter": {"key": ["x"]}}, "use {'in'"),
            ({"filter": {"key": {}}}, "needs a string"),
            ({"filter": {"key": {"in": "x"}}}, "takes a list"),
            ({"filter": {"key": {"in": list(range(20_000))}}}, "10000 values"),
            ({"order_by": [memory.OrderBy(field="seq; DROP")]}, "is not a field"),
            ({"order_by": [memory.OrderBy(field="key")] * 9}, "up to 8"),
            ({"cursor": cursor, "filter": {"key": None}}, "same filter"),
            ({"cursor": "é"}, "not from this query"),
        ]:
            with failing_with("INVALID_INPUT", advice):
                await contents(store, **fields)
        for key in ("\0", "k" * 513):
            with failing_with("INVALID_INPUT", "512 characters"):
                await write(store, 3, key=key)
        with failing_with("STRATEGY_UNSUPPORTED", "embed="):
            await search(store, "x", strategy="vector")
        with failing_with("INVALID_INPUT", "no options"):
            await search(store, "x", options={"k": 1})


async def test_store_works_only_inside_its_block_and_opens_again(place):
    store = store_at(place)
    with failing_with("STORE_CLOSED", "async with"):
        await contents(store)
    async with store:
        with failing_with("STORE_IN_USE"):
            await store.__aenter__()
        await write(store, "kept")
    with failing_with("STORE_CLOSED"):
        await write(store, "late")
    async with store:
        assert await contents(store) == ["kept"]


async def test_vectors_find_what_keywords_miss_and_hybrid_finds_both(vector_place):
    async with store_at(vector_place, **EMBEDDING) as store:
        assert await search(store, "car") == []
        await write(store, "automobile", "ask the doctor", "error E42.")
        assert await search(store, "car", strategy="keyword") == []
        (best,) = await store.search(memory.SearchInput(query="car", strategy="vector", limit=1))
        assert (best.memory.content, best.score) == ("automobile", pytest.approx(1))
        assert set(await search(store, "physician E42", limit=2)) == {"ask the doctor", "error E42."}


async def test_vectors_follow_another_stores_writes_updates_and_deletes(vector_place):
    async with store_at(vector_place, **EMBEDDING) as reader, store_at(vector_place, **EMBEDDING) as writer:

        async def nearest(query, **fields):
            return await search(reader, query, strategy="vector", **fields)

        first, *rest = await write(writer, "automobile", *(f"automobile {n}" for n in range(20)))
        assert await nearest("car", limit=1) == ["automobile"]
        await update(writer, first, content="doctor")
        assert await nearest("physician", limit=1) == ["doctor"]
        await delete(writer, *rest[:7], *rest[8:])
        assert await nearest("car") == ["automobile 7", "doctor"]
        await update(writer, first, metadata={"kept": True})
        assert await nearest("car", filter={"metadata.kept": True}) == ["doctor"]
        assert await nearest("car", filter={"metadata.kept": False}) == []
        await delete(writer, first, rest[7])
        assert await nearest("car") == []


async def test_vector_search_reaches_past_many_nearer_memories_that_are_filtered_out_or_gone(vector_place):
    async with store_at(vector_place, **EMBEDDING) as store:
        nearer = await write(store, *["automobile"] * 50)
        await write(store, "doctor", "an automobile", metadata={"far": True})
        vector = {"strategy": "vector", "limit": 1}
        assert await search(store, "car", filter={"metadata.far": True}, **vector) == ["an automobile"]
        await delete(store, *nearer)
        assert await search(store, "car", **vector) == ["an automobile"]


async def test_memories_written_without_an_embedder_are_embedded_by_the_next_search(vector_place):
    async with store_at(vector_place) as plain, store_at(vector_place, **EMBEDDING) as semantic:
        *_, item = await write(plain, *["filler"] * 150, "", "automobile")
        assert await search(semantic, "car", strategy="vector", limit=1) == ["automobile"]
        await update(plain, item, content="doctor")
        assert await search(semantic, "physician", strategy="vector", limit=1) == ["doctor"]


async def test_memory_that_changes_while_it_is_embedded_does_not_get_the_old_vector(vector_place):
    async def embed_slowly(texts):
        if texts == ["automobile"]:
            await update(plain, item, content="doctor")
        return await embed(texts)

    semantic = store_at(vector_place, embed=embed_slowly, embedding_model="bag")
    async with store_at(vector_place) as plain, semantic:
        (item,) = await write(plain, "automobile")
        await search(semantic, "car")
        (best,) = await semantic.search(memory.SearchInput(query="physician", strategy="vector"))
        assert best.score == pytest.approx(1)


async def test_another_embedding_model_is_refused(vector_place):
    async def shorter(texts):
        return [[1.0, 2.0] for _ in texts]

    async with (
        store_at(vector_place, **EMBEDDING) as store,
        store_at(vector_place, embed=embed, embedding_model="other") as opened_early,
        store_at(vector_place, embed=shorter, embedding_model="bag") as resized,
    ):
        await write(store, "automobile")
        for wrong in (opened_early, resized):
            with failing_with("EMBEDDING_MODEL_MISMATCH", "'bag' with 256"):
                await search(wrong, "car")
            with failing_with("EMBEDDING_MODEL_MISMATCH"):
                await write(wrong, "lost")
        assert await contents(store) == ["automobile"]
    with failing_with("EMBEDDING_MODEL_MISMATCH", "'other'"):
        await opened_early.__aenter__()


@pytest.mark.parametrize("output", [[[1.0]], [[1.0], [1.0, 2.0]], [[], []], [[float("nan")]] * 2, None, "ab"])
async def test_bad_embedding_writes_nothing(output):
    async def broken(texts):
        return output

    async with store_at(":memory:", embed=broken, embedding_model="broken") as store:
        with failing_with("INVALID_EMBEDDING"):
            await write(store, "a", "b")
        assert await contents(store) == []


@pytest.mark.parametrize("options", [{"embed": embed}, {"embedding_model": "bag"}])
def test_embedder_and_its_name_come_together(options):
    with pytest.raises(ConfigError, match="together"):
        store_at(":memory:", **options)


async def test_a_bare_name_in_a_filter_is_a_name_in_the_metadata(place):
    async with store_at(place) as store:
        await write(store, "red book", key="a", metadata={"kind": "returned", "key": "b", "due": 3})
        await write(store, "blue book", key="b", metadata={"kind": "shelved"})
        assert await contents(store, filter={"kind": "returned", "due": {"lt": 5}}) == ["red book"]
        assert await contents(store, filter={"key": "b"}) == ["blue book"]
        assert await search(store, "book", filter={"kind": "shelved"}) == ["blue book"]


async def test_the_two_databases_stem_some_words_differently(place):
    async with store_at(place) as store:
        await write(store, "running", "dying", "generous", "news")
        found = [await search(store, word) for word in ("runs", "die", "general", "new")]
    in_sqlite, in_postgres = [["running"], [], ["generous"], ["news"]], [["running"], ["dying"], [], []]
    assert found == (in_postgres if place.startswith("postgresql:") else in_sqlite)
