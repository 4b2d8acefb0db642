"""Which items stay or go together, and which must stay."""

from collections import Counter
from collections.abc import Mapping, Sequence

from ditto_trio.contracts import JsonObject, JsonValue

from ._contracts import ContextItem

PROTECTING_HINTS = ("protected", "safety", "currentGoal", "pending")
"""The metadata keys that, when true, keep an item in every selection and compression."""


def hint(item: ContextItem, key: str) -> JsonValue:
    return item.metadata.get(key) if item.metadata else None


def weight(item: ContextItem) -> float:
    """Give the part of an item's score that its `priority` and `relevance` make."""
    return _number(hint(item, "priority")) * 100 + _number(hint(item, "relevance")) * 10


def _number(value: JsonValue) -> float:
    # JSON integers have no bound, and floats do.
    return min(max(value, -1e300), 1e300) if type(value) in (int, float) else 0


def is_protected(item: ContextItem) -> bool:
    return hint(item, "role") == "system" or any(hint(item, key) is True for key in PROTECTING_HINTS)


def message_metadata(item: ContextItem) -> JsonObject:
    """Give the metadata of the message that an item was made from."""
    metadata = hint(item, "messageMetadata")
    return metadata if isinstance(metadata, Mapping) else {}


def requested_calls(item: ContextItem) -> list[str]:
    """Give the ids of the tool calls that an assistant turn makes."""
    requests = message_metadata(item).get("actionRequests")
    if not isinstance(requests, list | tuple):
        return []
    return _ids([request.get("id") for request in requests if isinstance(request, Mapping)])


def _ids(values: list[JsonValue]) -> list[str]:
    return [value for value in values if value and isinstance(value, str)]


def find_groups(items: Sequence[ContextItem]) -> list[list[int]]:
    """Split the items' places into indivisible groups, in order of first appearance.

    Items that name the same call are one group, so a turn that makes several calls joins all their results.
    Some vendors number calls from zero in every turn: a result belongs to the latest turn that used its id.
    """
    leader = list(range(len(items)))

    def find(place: int) -> int:
        while leader[place] != place:
            leader[place] = leader[leader[place]]
            place = leader[place]
        return place

    uses: Counter[str] = Counter()
    first: dict[tuple[str, int], int] = {}
    for place, item in enumerate(items):
        calls = requested_calls(item)
        for call in calls:
            uses[call] += 1
        for call in calls + _ids([hint(item, "callId"), message_metadata(item).get("actionRequestId")]):
            leader[find(place)] = find(first.setdefault((call, uses[call] or 1), place))

    groups: dict[int, list[int]] = {}
    for place in range(len(items)):
        groups.setdefault(find(place), []).append(place)
    return list(groups.values())
