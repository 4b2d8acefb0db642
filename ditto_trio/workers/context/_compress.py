"""COMPRESS: dropping groups until a context fits, and holding a custom compressor to the same rules."""

from collections.abc import Awaitable, Callable
from typing import TypeAlias

from ditto_trio._support.settings import Policy
from ditto_trio.runtime import WorkerContext

from ._contracts import CompressInput, Context, ContextError, ContextItem, check_ids, decode
from ._groups import find_groups, hint, is_protected, weight
from ._policy import Budget, check_size

Compressor: TypeAlias = Callable[[CompressInput, WorkerContext], Awaitable[Context]]
"""An async function that shrinks a context. Its input has the `context` and the budgets that hold."""


def protected_items(context: Context) -> list[ContextItem]:
    """Give every member of every protected group."""
    groups = ([context.items[place] for place in group] for group in find_groups(context.items))
    return [item for members in groups if any(map(is_protected, members)) for item in members]


def compress(context: Context, budget: Budget) -> Context:
    """Drop unprotected groups, least valuable first, until both budgets hold."""
    items = context.items

    def keep_score(group: list[int]) -> float:
        return max(
            weight(items[place]) - 10 * (hint(items[place], "retrievable") is True) + age / len(items)
            for age, place in enumerate(group, start=group[0])
        )

    protected: list[ContextItem] = []
    optional = []
    for group in find_groups(items):
        if any(is_protected(items[place]) for place in group):
            protected += (items[place] for place in group)
        else:
            optional.append(group)

    # Keeping the best until one does not fit is the same, and never counts the tokens of the rest.
    kept, tokens = {item.id for item in protected}, budget.reserve(protected)
    for group in reversed(sorted(optional, key=keep_score)):  # noqa: C413 (of two equals, the later stays)
        tokens += budget.cost(items[place] for place in group)
        if not budget.holds(len(kept) + len(group), tokens):
            break
        kept.update(items[place].id for place in group)
    return Context(items=tuple(item for item in items if item.id in kept))


def check_compressed(output: object, before: Context, budget: Budget, policy: Policy) -> Context:
    """Give a copy of what a compressor returned, if it kept the rules."""
    blame = "The compressor must give a Context. "
    after = decode(Context, output, code="INVALID_PROVIDER_OUTPUT", blame=blame)
    check_ids(after, code="INVALID_PROVIDER_OUTPUT", blame=blame)
    old, new = ({item.id: item for item in context.items} for context in (before, after))
    for item in after.items:
        if item.id not in old:
            raise _misbehaved(f"added the item {item.id!r}. It may only drop items or rewrite their content")
        if item != old[item.id]:
            check_size(item, policy)
    for item in protected_items(before):
        if new.get(item.id) != item:
            raise _misbehaved(f"changed or dropped the protected item {item.id!r}")
    for group in find_groups(before.items):
        if len({before.items[place].id in new for place in group}) > 1:
            raise _misbehaved(f"split the call group of {before.items[group[0]].id!r}")
    if not budget.holds(len(after.items), budget.cost(after.items)):
        raise _misbehaved(f"gave more than the budget of {budget.items} items and {budget.tokens} tokens")
    return after


def _misbehaved(how: str) -> ContextError:
    return ContextError(f"The compressor {how}.", code="INVALID_PROVIDER_OUTPUT")
