"""LOAD and UPDATE: getting items into a context."""

from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import TypeAlias

from ditto_trio._support.canonical import digest
from ditto_trio._support.settings import Policy
from ditto_trio.contracts import JsonValue, Message, Reference, to_json
from ditto_trio.runtime import WorkerContext

from ._contracts import Context, ContextError, ContextIngress, ContextItem, ContextSource, UpdateInput, decode
from ._messages import message_item
from ._policy import check_resolved_size, check_size

ReferenceResolver: TypeAlias = Callable[[Reference, WorkerContext], Awaitable[JsonValue]]
"""An async function that fetches the content that a reference points to."""


def load(sources: Sequence[ContextSource], policy: Policy) -> Context:
    return _admit({}, _to_items(sources, ()), policy)


def update(context: Context, input: UpdateInput, policy: Policy) -> Context:
    items = {item.id: item for item in context.items}
    for id in dict.fromkeys(input.remove_ids or ()):
        if items.pop(id, None) is None and policy.missing_removal == "reject":
            raise ContextError(
                f"There is no item {id!r} to remove, and the policy's missing_removal is 'reject'.",
                code="MISSING_ITEM",
            )
    arrivals = chain(_to_items(input.add or (), items), map(_ingress_item, input.ingress or ()))
    return _admit(items, arrivals, policy)


async def resolve(
    context: Context, resolver: ReferenceResolver | None, policy: Policy, ctx: WorkerContext
) -> Context:
    """Fetch the content of every item that is only a reference, in order."""
    items = []
    for item in context.items:
        if item.source and item.content == _pointer(item.source):
            if resolver is None:
                raise ContextError(
                    "resolve_references needs a resolver. Pass create_context_worker(resolver=...).",
                    code="RESOLVER_UNAVAILABLE",
                )
            item = decode(
                ContextItem,
                replace(item, content=await resolver(item.source, ctx)),
                code="INVALID_PROVIDER_OUTPUT",
                blame=f"The resolver gave unusable content for item {item.id!r}. ",
            )
            check_resolved_size(item, policy)
        items.append(item)
    return Context(items=tuple(items))


def _admit(items: dict[str, ContextItem], arrivals: Iterable[ContextItem], policy: Policy) -> Context:
    for item in arrivals:
        if not item.id:
            raise ContextError("An item's id must not be empty.")
        check_size(item, policy)
        if item.id not in items or policy.duplicate == "replace":
            items[item.id] = item
        elif policy.duplicate == "reject":
            raise ContextError(
                f"There already is an item {item.id!r}, and the policy's duplicate is 'reject'.",
                code="DUPLICATE_ITEM",
            )
        if len(items) > policy.max_items:
            break
    if len(items) > policy.max_items:
        raise ContextError(
            f"The context would hold more than the policy's max_items, which is {policy.max_items}. "
            "Compress it first, or raise the limit.",
            code="ITEM_LIMIT_EXCEEDED",
        )
    return Context(items=tuple(items.values()))


def _to_items(sources: Sequence[ContextSource], present: Iterable[str]) -> Iterator[ContextItem]:
    taken = {*present, *(source.id for source in sources if isinstance(source, ContextItem))}
    repeats: Counter[str] = Counter()
    for source in sources:
        if isinstance(source, Message):
            # A user who says "yes" twice has said two things.
            item = message_item(source)
            id = item.id
            while id in taken:
                repeats[item.id] += 1
                id = f"{item.id}:{repeats[item.id] + 1}"
            taken.add(id)
            yield item if id == item.id else replace(item, id=id)
        elif isinstance(source, Reference):
            yield _reference_item(source)
        else:
            yield source


def _reference_item(reference: Reference) -> ContextItem:
    if not reference.uri:
        raise ContextError("A reference's uri must not be empty.")
    return ContextItem(
        id=f"reference:{digest(reference)}",
        content=_pointer(reference),
        source=reference,
        metadata={"sourceType": "reference"},
    )


def _pointer(reference: Reference) -> JsonValue:
    return [{"type": "reference", "reference": to_json(reference)}]


def _ingress_item(ingress: ContextIngress) -> ContextItem:
    metadata = {**(ingress.metadata or {}), "sourceNode": ingress.source_node}
    return ContextItem(id=ingress.id, content=ingress.content, source=ingress.reference, metadata=metadata)
