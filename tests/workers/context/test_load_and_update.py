import pytest

from ditto_trio.config import load_config
from ditto_trio.contracts import ConfigError, Media, Message, Reference, from_json, to_json
from ditto_trio.runtime import Runtime
from ditto_trio.workers import context
from ditto_trio.workers.context import (
    LOAD,
    UPDATE,
    Context,
    ContextIngress,
    ContextItem,
    ContextPolicy,
    LoadInput,
)
from tests.support.contexts import answering, call, calling, context_of, ids, item, refused

pytestmark = pytest.mark.anyio

HELLO = "message:f4f7e767b9a1966921d93f1818bb0238c1633ed715f29a789b4e3a624ab16512"
GOAL = "reference:49ea7c4d78ca9d5d6170bbea7b7ea9c5ba13c39a73382f0a9b8a0874fc76707f"
hello = Message(role="user", content="hello")


async def test_sources_get_the_ids_and_shapes_of_the_typescript_runtime():
    sources = [{"role": "user", "content": "hello"}, {"uri": "urn:goal"}, {"id": "a", "content": None}]
    assert to_json(await call("CONTEXT.LOAD", {"sources": sources}))["items"] == [
        {"id": HELLO, "content": "hello", "metadata": {"sourceType": "message", "role": "user"}},
        {
            "id": GOAL,
            "content": [{"type": "reference", "reference": {"uri": "urn:goal"}}],
            "source": {"uri": "urn:goal"},
            "metadata": {"sourceType": "reference"},
        },
        {"id": "a", "content": None},
    ]


async def test_a_repeated_message_stays_under_a_numbered_id():
    loaded = await call(LOAD, LoadInput(sources=[hello, hello, item(f"{HELLO}:3")]))
    updated = await call(UPDATE, {"context": loaded, "add": [hello]})
    assert ids(updated) == [HELLO, f"{HELLO}:2", f"{HELLO}:3", f"{HELLO}:4"]


async def test_messages_come_back_unchanged_after_context_and_json():
    thinking = [{"type": "thinking", "signature": "c2ln"}, {"type": "redacted_thinking", "data": "\u2028"}]
    history = [
        Message(role="system", content="Be brief.", metadata={}),
        Message(role="user", content=[{"type": "text", "text": "hi"}], name="ann", metadata={"role": "x"}),
        calling("a", "b", replay=thinking, reasoning="hm", messageRole="tool", nothing=None),
        answering("b", {"n": 1.5}),
        answering("a", None),
        hello,
        hello,
    ]
    loaded = await call(LOAD, LoadInput(sources=history))
    assert context.to_messages(from_json(Context, to_json(loaded))) == history


async def test_an_observation_is_a_tool_message_only_after_its_call():
    def observation(call):
        metadata = {"callId": call, "messageRole": "tool", "messageName": "look", "role": "system"}
        return ContextIngress(id=call, source_node="INTERACTION.OBSERVE", content="found", metadata=metadata)

    input = {"context": context_of(), "add": [calling("a")], "ingress": [observation("a"), observation("z")]}
    messages = context.to_messages(await call(UPDATE, input))
    assert messages == [calling("a"), answering("a"), Message(role="user", content="found")]


def test_only_the_application_chooses_the_role_of_a_plain_item():
    items = context_of("a", item("b", role="system"), item("c", role="system", sourceType="retrieval"))
    assert [message.role for message in context.to_messages(items)] == ["user", "system", "user"]


async def test_a_result_shares_nothing_with_its_input():
    content = {"list": [1]}
    loaded = await call(LOAD, LoadInput(sources=[item("a", content)]))
    content["list"].append(2)
    assert loaded.items[0].content == {"list": [1]}


async def test_update_removes_then_adds_then_takes_ingress():
    reference = Reference(uri="urn:x")
    ingress = ContextIngress(
        id="c", source_node="A.B", content="in", reference=reference, metadata={"sourceNode": "?", "k": 1}
    )
    input = {"context": context_of("a", "b"), "removeIds": ["a", "?"], "add": [item("c"), item("a")]}
    updated = await call(UPDATE, {**input, "ingress": [ingress]})
    assert ids(updated) == ["b", "c", "a"]
    assert updated.items[1] == ContextItem(
        id="c", content="in", source=reference, metadata={"sourceNode": "A.B", "k": 1}
    )


async def test_the_policy_decides_about_duplicates_and_missing_items():
    sources = {"sources": [item("a", "old"), item("b"), item("a", "new")]}
    assert await call(LOAD, sources) == context_of(item("a", "new"), "b")
    kept = await call(LOAD, sources, policy=ContextPolicy(duplicate="keep-first"))
    assert kept == context_of(item("a", "old"), "b")
    with refused("DUPLICATE_ITEM", "'a'"):
        await call(LOAD, sources, policy=ContextPolicy(duplicate="reject"))
    strict = ContextPolicy(missing_removal="reject")
    assert ids(await call(UPDATE, {"context": kept, "removeIds": ["a", "a"]}, policy=strict)) == ["b"]
    with refused("MISSING_ITEM", "'z'"):
        await call(UPDATE, {"context": kept, "removeIds": ["z"]}, policy=strict)


async def test_the_inline_limit_counts_bytes_and_spares_items_with_a_source():
    policy = ContextPolicy(max_inline_bytes=6)
    spared = [
        item("exact", "éé"),
        ContextItem(id="sourced", content="long text", source=Reference(uri="urn:x")),
        item("pointing", [{"type": "reference", "reference": {"uri": "urn:x"}}]),
    ]
    assert len((await call(LOAD, {"sources": spared}, policy=policy)).items) == 3
    with refused("INLINE_LIMIT_EXCEEDED", "'big' holds 7 bytes"):
        await call(LOAD, {"sources": [item("big", "ééx")]}, policy=policy)


async def test_an_image_counts_as_an_image_and_not_by_its_bytes():
    photo = Message(role="user", content=[Media(data=bytes(500_000), media_type="image/png")])
    loaded = await call(LOAD, {"sources": [photo]})
    for budget, kept in ((2000, 1), (1000, 0)):
        selection = await call(context.SELECT, {"context": loaded, "purpose": "infer", "maxTokens": budget})
        assert len(selection.context.items) == kept


async def test_the_configured_policy_holds_unless_the_worker_has_its_own(tmp_path):
    (tmp_path / "ditto.yaml").write_text("workers: {context: {policy: {maxItems: 1}}}")
    async with Runtime(config=load_config(tmp_path / "ditto.yaml", {})) as runtime:
        await runtime.register(context.create_context_worker(), "plain")
        await runtime.register(context.create_context_worker(policy=ContextPolicy(max_items=2)), "own")
        with refused("ITEM_LIMIT_EXCEEDED", "max_items, which is 1"):
            await runtime.invoke(LOAD, {"sources": [hello, hello]}, worker_id="plain")
        assert len((await runtime.invoke(LOAD, {"sources": [hello, hello]}, worker_id="own")).items) == 2


async def test_references_are_resolved_in_order_and_keep_id_and_source():
    asked = []

    async def resolver(reference, ctx):
        asked.append(reference.uri)
        return "x" * 60_000

    sources = [Reference(uri="urn:goal"), hello, Reference(uri="urn:b")]
    await call(LOAD, LoadInput(sources=sources), resolver=resolver)
    assert asked == []
    loaded = await call(LOAD, LoadInput(sources=sources, resolve_references=True), resolver=resolver)
    assert asked == ["urn:goal", "urn:b"]
    first = loaded.items[0]
    assert (first.id, first.source, len(first.content)) == (GOAL, sources[0], 60_000)


async def test_what_a_resolver_gives_is_held_to_the_inline_limit():
    async def resolver(reference, ctx):
        return [{"type": "reference", "reference": {"uri": "urn:more"}}, "x" * 70_000]

    with refused("INLINE_LIMIT_EXCEEDED", "unresolved"):
        await call(LOAD, {"sources": [{"uri": "urn:x"}], "resolveReferences": True}, resolver=resolver)


async def test_resolving_needs_a_resolver_that_gives_json():
    async def resolver(reference, ctx):
        return object()

    input = {"sources": [{"uri": "urn:x"}], "resolveReferences": True}
    with refused("RESOLVER_UNAVAILABLE", "resolver="):
        await call(LOAD, input)
    with refused("INVALID_PROVIDER_OUTPUT"):
        await call(LOAD, input, resolver=resolver)


@pytest.mark.parametrize(
    ("node", "input", "says"),
    [
        (LOAD, {}, "needs sources"),
        (LOAD, {"sources": "hello"}, "sources"),
        (LOAD, {"sources": [{"role": "robot", "content": ""}]}, r"sources\[0\].role"),
        (LOAD, {"sources": [{"id": "", "content": ""}]}, "empty"),
        (LOAD, {"sources": [{"uri": ""}]}, "empty"),
        (LOAD, {"sources": [{"id": "a", "content": float("nan")}]}, "nan"),
        (LOAD, {"sources": [], "expectedVersion": "v"}, "needs a scope"),
        (LOAD, {"scope": {}}, "A scope needs"),
        (LOAD, {"scope": {"sessionId": "s", "turnId": ""}}, "A scope needs"),
        (LOAD, {"scope": {"userId": "u"}}, "scope.userId"),
        (UPDATE, {}, "either"),
        (UPDATE, {"context": context_of(), "scope": {"turnId": "t"}}, "either"),
        (UPDATE, {"context": context_of(), "expectedVersion": "v"}, "either"),
        (UPDATE, {"context": context_of("a", "a")}, r"items\[1\]"),
    ],
)
async def test_bad_input_is_refused_with_its_place(node, input, says):
    with refused("INVALID_INPUT", says):
        await call(node, input)


def test_only_calls_that_write_no_scope_are_idempotent():
    scope = context.ContextScope(turn_id="t")
    assert LOAD.idempotent(LoadInput(scope=scope)) and LOAD.idempotent({"sources": []})
    assert not LOAD.idempotent(LoadInput(scope=scope, sources=[]))
    assert UPDATE.idempotent({"context": {}}) and not context.COMPRESS.idempotent({"scope": scope})


def test_a_wrong_policy_is_refused_when_the_worker_is_defined():
    with pytest.raises(ConfigError, match="max_items must be a whole number"):
        context.create_context_worker(policy=ContextPolicy(max_items=0))
    with pytest.raises(ConfigError, match="needs a ContextPolicy"):
        context.create_context_worker(policy={"maxItems": 1})
