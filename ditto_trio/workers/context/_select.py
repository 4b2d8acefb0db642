"""SELECT: a strategy ranks, and the same rules then turn any ranking into a selection."""

from collections.abc import Awaitable, Callable, Sequence
from typing import TypeAlias

from ditto_trio._support.settings import Policy
from ditto_trio.runtime import WorkerContext

from ._contracts import Context, ContextError, ContextItem, SelectInput, decode
from ._groups import find_groups, hint, is_protected, weight
from ._policy import Budget, check_size
from ._terms import terms_of

Selector: TypeAlias = Callable[[SelectInput, WorkerContext], Awaitable[Sequence[ContextItem]]]
"""An async function that gives the items worth selecting, best first. Its input always has a `context`."""

_MEMORY_BONUS = {"memoryCandidate": 500, "reusable": 100, "stable": 50}


def rank(items: Sequence[ContextItem], input: SelectInput) -> list[ContextItem]:
    """Give the items best first, by their hints, the query and their age."""
    wanted = set() if input.query is None else terms_of(input.query, is_query=True)

    def score(place: int) -> float:
        item = items[place]
        total = weight(item)
        if input.purpose == "memory":
            total += sum(bonus for key, bonus in _MEMORY_BONUS.items() if hint(item, key) is True)
        if wanted:
            total += len(wanted & terms_of(item.content)) / len(wanted) * 1000
        return total + place / len(items)

    return [items[place] for place in sorted(range(len(items)), key=score, reverse=True)]


def check_ranking(ranking: object, given: Sequence[ContextItem], policy: Policy) -> list[ContextItem]:
    """Give a copy of what a selector returned, with the first item of each id."""
    blame = "The selector must give a list of context items. "
    first: dict[str, ContextItem] = {}
    for item in decode(Context, {"items": ranking}, code="INVALID_PROVIDER_OUTPUT", blame=blame).items:
        first.setdefault(item.id, item)
    if "" in first:
        raise _misbehaved("gave an item with an empty id")
    known = {item.id: item for item in given}
    for item in first.values():
        if item != known.get(item.id):
            check_size(item, policy)
    return list(first.values())


def choose(
    given: Sequence[ContextItem], ranking: list[ContextItem], input: SelectInput, budget: Budget
) -> list[ContextItem]:
    """Fill the budget with whole groups: the protected ones, then the best that still fit."""
    places = {item.id: place for place, item in enumerate(given)}
    pool = [*given, *(item for item in ranking if item.id not in places)]
    ranks = {item.id: position for position, item in enumerate(ranking)}

    chosen: list[ContextItem] = []
    optional: list[tuple[int, list[ContextItem]]] = []
    for group in find_groups(pool):
        members = [pool[place] for place in group]
        ranked = [ranking[ranks[item.id]] for item in members if item.id in ranks]
        if input.purpose == "memory" and any(map(_is_private, members + ranked)):
            continue
        # Only the caller can protect an item. What a strategy brings in is optional whatever it claims.
        if input.purpose == "infer" and any(
            place < len(given) and is_protected(pool[place]) for place in group
        ):
            if ranked != [item for item in members if item.id in ranks]:
                raise _misbehaved(f"changed the protected group of {members[0].id!r}")
            chosen += members
        elif len(ranked) == len(members):
            optional.append((min(ranks[item.id] for item in ranked), ranked))
        elif ranked:
            raise _misbehaved(f"gave only part of the call group of {members[0].id!r}")

    tokens = budget.reserve(chosen)
    for _, members in sorted(optional, key=lambda entry: entry[0]):
        if len(chosen) + len(members) <= budget.items:
            cost = budget.cost(members)
            if tokens + cost <= budget.tokens:
                chosen += members
                tokens += cost
    if input.strategy is None or input.strategy.kind == "default":
        chosen.sort(key=lambda item: places.get(item.id, len(given)))
    return chosen


def _is_private(item: ContextItem) -> bool:
    return hint(item, "private") is True or hint(item, "memoryEligible") is False


def _misbehaved(how: str) -> ContextError:
    return ContextError(f"The selector {how}.", code="INVALID_PROVIDER_OUTPUT")
