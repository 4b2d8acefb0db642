from dataclasses import replace

import anyio
import pytest

from ditto_trio.config import load_config
from ditto_trio.contracts import ConfigError, PermissionDeniedError
from ditto_trio.runtime import Runtime
from ditto_trio.workers import retrieval
from ditto_trio.workers.retrieval import SEARCH, Candidate, RetrievalError, SearchOutput, TargetProviders

pytestmark = pytest.mark.anyio

ASK = {"query": {"content": "cats"}, "target": {"name": "docs"}}


def finding(names, seen=None):
    async def search(text, input):
        if seen is not None:
            seen.append((input.strategy, input.limit, input.filter))
        return [Candidate(id=name, content=name) for name in names[: input.limit]]

    return retrieval.create_keyword_provider(search)


def raising(error):
    async def provide(input, ctx):
        raise error

    return provide


def worker(provider, **options):
    docs = TargetProviders(default_strategy="main", providers={"main": provider, "other": finding("z")})
    return retrieval.create_retrieval_worker(targets={"docs": docs}, **options)


async def search(provider, config=None, **input):
    async with Runtime(config=config, workers=[worker(provider)]) as runtime:
        return await runtime.invoke(SEARCH, {**ASK, **input})


def found(result):
    return "".join(candidate.content for candidate in result.unwrap().candidates)


async def test_the_registry_picks_the_provider_and_leaves_its_answer_alone():
    result = await search(finding("baa"), target={"name": "docs", "namespace": "n"})
    assert (found(result), result.output.strategy, result.output.target.namespace) == ("baa", "main", "n")
    assert found(await search(finding("a"), strategy="other")) == "z"


async def test_the_limit_is_the_requests_then_the_workers_then_the_configured_one(tmp_path):
    (tmp_path / "ditto.yaml").write_text("workers: {retrieval: {searchLimit: 3}}")
    config, provider = load_config(tmp_path / "ditto.yaml", {}), finding("a" * 20)
    assert len(found(await search(provider))) == 10
    assert len(found(await search(provider, config))) == 3
    async with Runtime(config=config, workers=[worker(provider, search_limit=2)]) as runtime:
        assert found(await runtime.invoke(SEARCH, ASK)) == "aa"
        assert found(await runtime.invoke(SEARCH, {**ASK, "limit": 1})) == "a"


@pytest.mark.parametrize(
    ("input", "code", "says"),
    [
        ({"target": {"name": "doc"}}, "TARGET_NOT_FOUND", "['docs']"),
        ({"strategy": "rag"}, "STRATEGY_UNSUPPORTED", "['main', 'other']"),
        ({"target": {"name": " "}}, "INVALID_INPUT", "blank"),
        ({"limit": 0}, "INVALID_INPUT", "1 to 10000"),
        ({"query": "cats"}, "INVALID_INPUT", "query"),
        ({"query": {"content": {}}}, "INVALID_INPUT", "text"),
    ],
)
async def test_a_bad_request_is_a_failed_result(input, code, says):
    result = await search(finding("a"), **input)
    assert (result.status, result.error.code) == ("failed", f"RETRIEVAL_{code}")
    assert says in result.error.message


@pytest.mark.parametrize(
    "change",
    [
        {"target": retrieval.RetrievalTarget(name="elsewhere")},
        {"strategy": "other"},
        {"candidates": [Candidate(content="a")] * 11},
        {"candidates": [Candidate(content="a", score=float("nan"))]},
        {"candidates": ["a"]},
    ],
)
async def test_a_provider_that_breaks_the_rules_is_reported(change):
    async def provide(input, ctx):
        return replace(SearchOutput(candidates=(), target=input.target, strategy=input.strategy), **change)

    assert (await search(provide)).error.code == "RETRIEVAL_INVALID_BACKEND_OUTPUT"


@pytest.mark.parametrize(
    ("error", "status", "code"),
    [
        (OSError("hunter2"), "failed", "RETRIEVAL_BACKEND_ERROR"),
        (TimeoutError("hunter2"), "timeout", "RETRIEVAL_TIMEOUT"),
        (PermissionDeniedError("no"), "failed", "RETRIEVAL_PERMISSION_DENIED"),
        (RetrievalError("still indexing", code="INDEXING"), "failed", "INDEXING"),
    ],
)
async def test_an_error_gets_a_code_and_foreign_text_stays_out(error, status, code):
    result = await search(raising(error))
    assert (result.status, result.error.code) == (status, code)
    assert "hunter2" not in repr(result)


def test_a_wrong_registry_is_refused_when_it_is_made():
    with pytest.raises(ConfigError, match="not among"):
        TargetProviders(default_strategy="x", providers={"y": finding("")})
    with pytest.raises(ConfigError, match="'rag' is a strategy of"):
        TargetProviders(default_strategy="rag", providers={"rag": finding("")})
    with pytest.raises(ConfigError, match="must be a TargetProviders"):
        retrieval.create_retrieval_worker(targets={"docs": finding("")})
    with pytest.raises(ConfigError, match="weights"):
        retrieval.create_hybrid_provider({"a": finding("")}, weights={"b": 1})


async def test_the_vector_provider_embeds_text_and_takes_a_ready_vector():
    async def embed(texts):
        return [(len(text), 0) for text in texts]

    async def nearest(vector, input):
        return [Candidate(content=str(vector))]

    provider = retrieval.create_vector_provider(nearest, embed=embed)
    assert found(await search(provider)) == "[4.0, 0.0]"
    assert found(await search(provider, query={"content": [1, 2]})) == "[1.0, 2.0]"
    assert (await search(provider, query={"content": ["x"]})).error.code == "RETRIEVAL_INVALID_EMBEDDING"
    assert "embed=" in (await search(retrieval.create_vector_provider(nearest))).error.message


async def test_hybrid_search_fuses_ranks_and_passes_the_filter_to_every_branch():
    seen = []
    branches = {"words": finding("abc", seen), "meaning": finding("dc", seen)}
    result = await search(retrieval.create_hybrid_provider(branches), limit=3, filter={"user": "ann"})
    assert found(result) == "cad"
    assert result.output.candidates[0].score == pytest.approx(1 / 63 + 1 / 62)
    assert sorted(seen) == [("meaning", 100, {"user": "ann"}), ("words", 100, {"user": "ann"})]
    weighted = retrieval.create_hybrid_provider(branches, weights={"meaning": 9}, rrf_k=1, candidate_limit=1)
    assert found(await search(weighted, limit=3)) == "dca"


@pytest.mark.parametrize("ending", ["failure", "cancel"])
async def test_hybrid_branches_run_together_and_end_with_the_search(ending):
    started, ended = anyio.Event(), []

    async def slow(input, ctx):
        try:
            started.set()
            await anyio.sleep_forever()
        finally:
            ended.append(True)

    async def ender(input, ctx):
        await started.wait()
        if ending == "cancel":
            scope.cancel()
            await anyio.sleep_forever()
        raise RetrievalError("down", code="DOWN")

    result = None
    with anyio.CancelScope() as scope:
        result = await search(retrieval.create_hybrid_provider({"ender": ender, "slow": slow}))
    assert ended == [True]
    assert result is None if ending == "cancel" else result.error.code == "DOWN"


async def test_reranking_chooses_from_a_wider_pool():
    def scoring(scores):
        async def rerank(text, candidates):
            return scores

        return retrieval.create_rerank_provider(finding("abcd"), rerank=rerank, candidate_limit=3)

    result = await search(scoring([0, -1, 5]), limit=2)
    assert [(each.id, each.score) for each in result.unwrap().candidates] == [("c", 5), ("a", 0)]
    for scores in ([1, 2], [3, 2, float("nan")], None):
        assert (await search(scoring(scores), limit=1)).error.code == "RETRIEVAL_INVALID_BACKEND_OUTPUT"


async def test_a_provider_need_not_echo_the_strategy_and_its_metadata_survives_combining():
    async def quiet(input, ctx):
        return SearchOutput(candidates=(Candidate(content="a"),), target=input.target, metadata={"shard": 2})

    async def rerank(text, candidates):
        return [1]

    assert (await search(quiet, strategy="main")).unwrap().strategy == "main"
    reranked = await search(retrieval.create_rerank_provider(quiet, rerank=rerank))
    assert reranked.unwrap().metadata == {"shard": 2}
    fused = await search(retrieval.create_hybrid_provider({"quiet": quiet, "words": finding("b")}))
    assert fused.unwrap().metadata == {"quiet": {"shard": 2}}
