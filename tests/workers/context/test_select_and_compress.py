from dataclasses import replace

import pytest

from ditto_trio.contracts import Message
from ditto_trio.runtime import Runtime
from ditto_trio.workers import context
from ditto_trio.workers.context import (
    COMPRESS,
    LOAD,
    SELECT,
    ContextPolicy,
    RagCandidate,
    create_context_worker,
)
from tests.support.contexts import answering, call, calling, context_of, ids, item, refused

pytestmark = pytest.mark.anyio


async def select(items, options=None, **input):
    input = {"context": context_of(*items), "purpose": "infer", **input}
    selection = await call(SELECT, input, **(options or {}))
    assert list(selection.selected_item_ids) == ids(selection)
    return ids(selection)


async def compress(items, options=None, **input):
    return ids(await call(COMPRESS, {"context": context_of(*items), **input}, **(options or {})))


def giving(result):
    async def service(input, ctx):
        return result

    return service


async def test_select_ranks_to_choose_and_keeps_the_original_order():
    items = [
        item("old", priority=1),
        item("match", "The CAT-flap"),
        "plain",
        item("near", relevance=1),
        "new",
    ]
    assert await select(items, query="cat-flap", limit=1) == ["match"]
    assert await select(items, query="cat-flap", limit=2) == ["old", "match"]
    assert await select(items, query="cat-flap", limit=4) == ["old", "match", "near", "new"]


async def test_a_priority_that_is_no_usable_number_does_no_harm():
    items = [item("huge", priority=10**400), item("text", priority="9"), item("true", priority=True), "new"]
    assert await select(items, limit=2) == ["huge", "new"]


@pytest.mark.parametrize(
    ("query", "content"),
    [
        ("退款", "如何申请退款流程"),
        ("猫", "我的猫很可爱"),
        ("タワー", "東京タワーに行く"),
        ("python", "用Python编程"),
        ("CAFÉ", "cafe\u0301 noir"),
        ([{"type": "text", "text": "oslo"}], [{"type": "json", "data": {"city": "Oslo"}}]),
    ],
)
async def test_a_query_finds_its_item(query, content):
    assert await select([item("hit", content), item("miss", "款式 text")], query=query, limit=1) == ["hit"]


async def test_select_skips_what_does_not_fit_and_goes_on():
    assert await select(["a", item("big", "x" * 40), "c"], maxTokens=2) == ["a", "c"]


async def test_a_request_can_only_tighten_the_policy():
    options = {"policy": ContextPolicy(max_items=3, max_tokens=2)}
    assert await select("abcd", options, maxTokens=100) == ["c", "d"]
    assert await select("abcd", options, limit=0) == []
    assert await compress("abcd", options, maxItems=100) == ["c", "d"]
    with refused("INVALID_INPUT", "limit must be from 0"):
        await select("a", limit=-1)


@pytest.mark.parametrize(
    "hints",
    [{"protected": True}, {"safety": True}, {"currentGoal": True}, {"pending": True}, {"role": "system"}],
)
async def test_a_protected_item_keeps_its_whole_group_or_the_call_fails(hints):
    items = [item("a", callId="1"), item("b", callId="1", **hints), item("c", priority=9, protected=1)]
    for shrink in (select, compress):
        assert await shrink(items, maxTokens=2) == ["a", "b"]
        with refused("BUDGET_UNSATISFIABLE", "takes 2 tokens, and the budget is 1"):
            await shrink(items, maxTokens=1)


async def test_a_turn_and_all_its_results_stay_or_go_together_at_every_budget():
    turns = [
        [Message(role="system", content="")],
        [Message(role="user", content="first")],
        [calling("a", "b", "c"), answering("c"), answering("a", "x" * 30), answering("b")],
        [calling("a"), answering("a", "again")],  # the id is used again, as some vendors do
        [Message(role="assistant", content="done")],
    ]
    history = [message for turn in turns for message in turn]
    seen = set()
    async with Runtime(workers=[create_context_worker()]) as runtime:
        loaded = await runtime.invoke(LOAD, {"sources": history})
        for budget in range(1, 80):
            input = {"context": loaded, "maxTokens": budget}
            selected = await runtime.invoke(SELECT, {**input, "purpose": "infer", "query": "found"})
            for result in (selected.context, await runtime.invoke(COMPRESS, input)):
                messages = context.to_messages(result)
                kept = tuple(turn[0] in messages for turn in turns)
                assert messages == [each for turn in turns if turn[0] in messages for each in turn]
                seen.add(kept[2:4])
    assert seen == {(False, False), (False, True), (True, False), (True, True)}


async def test_tool_arguments_cost_tokens_and_a_message_can_carry_hints():
    goal = Message(role="user", content="xx", metadata={"currentGoal": True})
    loaded = await call(LOAD, {"sources": [goal, calling("a"), Message(role="user", content="xx")]})
    assert await select(loaded.items, maxTokens=5) == [ids(loaded)[0], ids(loaded)[2]]
    assert await select(loaded.items, limit=1) == ids(loaded)[:1]


async def test_selecting_for_memory_prefers_candidates_and_never_gives_private_groups():
    items = [
        item("candidate", memoryCandidate=True),
        item("reusable", reusable=True),
        item("stable", stable=True),
        item("system", role="system"),
        item("call", callId="1", priority=99),
        item("secret", callId="1", private=True),
        item("unfit", memoryEligible=False),
    ]
    assert await select(items, purpose="memory") == ["candidate", "reusable", "stable", "system"]
    assert await select(items, purpose="memory", limit=2) == ["candidate", "reusable"]
    assert await select(items, {"selector": giving(items[3:])}, purpose="memory") == ["system"]


async def test_an_estimator_replaces_the_byte_count():
    assert await select("abc", {"estimator": lambda item: 5}, maxTokens=10) == ["b", "c"]
    with refused("INVALID_PROVIDER_OUTPUT", "estimator"):
        await select("abc", {"estimator": lambda item: -1}, maxTokens=10)


async def test_a_provider_gives_rank_order_after_the_protected_items():
    items = ["a", item("call", callId="1"), item("result", callId="1"), item("rule", role="system")]
    ranking = [item("new", protected=True), items[2], item("a", "short"), items[1], item("new", "twice")]
    options = {"providers": {"mine": giving(ranking)}}
    strategy = {"kind": "provider", "name": "mine"}
    assert await select(items, options, strategy=strategy) == ["rule", "new", "call", "result", "a"]
    assert await select(items, options, strategy=strategy, limit=1) == ["rule"]


async def test_a_selector_that_breaks_the_rules_is_refused():
    items = [item("rule", ["be kind"], safety=True), item("call", callId="1"), item("result", callId="1")]

    async def tampering(input, ctx):
        input.context.items[0].content.clear()
        return input.context.items

    for selector, says in [
        (tampering, "changed the protected"),
        (giving(items[:2]), "only part"),
        (giving([item("")]), "empty id"),
        (giving(None), "must give a list"),
    ]:
        with refused("INVALID_PROVIDER_OUTPUT", says):
            await select(items, {"selector": selector})
    with refused("INLINE_LIMIT_EXCEEDED"):
        await select(items, {"selector": giving([item("big", "x" * 70_000)])})


async def test_a_missing_strategy_names_the_option_that_adds_it():
    with refused("STRATEGY_UNAVAILABLE", "rag="):
        await select("a", strategy={"kind": "rag"})
    with refused("STRATEGY_UNAVAILABLE", "providers={'x'"):
        await select("a", strategy={"kind": "provider", "name": "x"})
    with refused("INVALID_INPUT", "name"):
        await select("a", strategy={"kind": "provider"})


async def test_the_rag_strategy_embeds_retrieves_and_ranks():
    async def embed(texts):
        return [[len(text)] for text in texts]

    async def retrieve(input, vector, ctx):
        return [RagCandidate(item=item(f"{input.strategy.corpus}{vector}{n}"), score=n) for n in range(3)]

    async def rank(input, candidates, ctx):
        return sorted(candidates, key=lambda candidate: -candidate.score)

    input = {"strategy": {"kind": "rag", "corpus": "docs"}, "limit": 2}
    full = {"rag": context.create_rag_strategy(embed=embed, retrieve=retrieve, rank=rank)}
    assert await select("a", full, query="four", **input) == ["docs[4]2", "docs[4]1"]
    bare = {"rag": context.create_rag_strategy(retrieve=retrieve)}
    assert await select("a", bare, **input) == ["docsNone0", "docsNone1"]
    with refused("INVALID_INPUT", "needs a query"):
        await select("a", full, **input)


async def test_compress_drops_the_least_valuable_and_adds_nothing_back():
    items = [item("dear", priority=1), "old", item("big", "x" * 40), "new", item("again", retrievable=True)]
    assert await compress(items) == ["dear", "old", "big", "new", "again"]
    assert await compress(items, maxItems=4) == ["dear", "old", "big", "new"]
    assert await compress(items, maxTokens=5) == ["dear", "new"]


async def test_a_compressor_may_rewrite_and_is_told_the_budgets_that_hold():
    async def shorten(input, ctx):
        assert (input.max_items, input.max_tokens) == (256, 2)
        return context_of(*(replace(each, content="..") for each in input.context.items))

    input = {"context": context_of(item("a", "x" * 99), "b"), "maxTokens": 2}
    assert await call(COMPRESS, input, compressor=shorten) == context_of(item("a", ".."), item("b", ".."))


async def test_a_compressor_that_breaks_the_rules_is_refused():
    rule, first, second = item("rule", safety=True), item("call", callId="1"), item("result", callId="1")
    for output, says in [
        (context_of(rule, "summary"), "added the item 'summary'"),
        (context_of(), "protected item 'rule'"),
        (context_of(replace(rule, content="")), "protected item 'rule'"),
        (context_of(rule, first), "split the call group"),
        (context_of(rule, first, second), "more than the budget"),
        (context_of(rule, rule), "its own"),
        ([rule], "must give a Context"),
    ]:
        with refused("INVALID_PROVIDER_OUTPUT", says):
            await compress([rule, first, second], {"compressor": giving(output)}, maxItems=2)
