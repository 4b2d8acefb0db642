"""The limits of a worker, and the budget of one call."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from ditto_trio._support.canonical import dump_json
from ditto_trio._support.messages import MEDIA_TOKENS, without_media
from ditto_trio._support.rules import Rule, settings_of
from ditto_trio._support.settings import Policy
from ditto_trio.contracts import ConfigError

from ._contracts import ContextError, ContextItem
from ._groups import message_metadata

TokenEstimator: TypeAlias = Callable[[ContextItem], int]
"""A function that says how many tokens an item costs."""

_LARGEST_BUDGET = 1_000_000


@dataclass(frozen=True, slots=True, kw_only=True)
class ContextPolicy:
    """A worker's limits and rules. A field left as `None` comes from the configuration.

    - `max_items`: LOAD and UPDATE refuse to go past it, and SELECT and COMPRESS return no more.
    - `max_tokens`: a budget for SELECT and COMPRESS.
    - `max_inline_bytes`: the largest content of an item that has no `source` or reference part, or that a
      resolver gave. Images and documents do not count.
    - `duplicate`: for an id that exists, `"replace"` it in place, `"keep-first"` or `"reject"`.
    - `missing_removal`: for removing an id that does not exist, `"ignore"` or `"reject"`.
    """

    max_inline_bytes: int | None = None
    max_items: int | None = None
    max_tokens: float | None = None
    duplicate: Literal["replace", "keep-first", "reject"] | None = None
    missing_removal: Literal["ignore", "reject"] | None = None


def chosen_settings(policy: ContextPolicy | Policy) -> dict[str, Any]:
    """Give the fields that a policy sets, held to the same rules as the configuration file."""
    if not isinstance(policy, ContextPolicy | Policy):
        raise ConfigError(f"policy= needs a ContextPolicy, not a {type(policy).__name__}.")
    chosen = {}
    for name, setting in settings_of(Policy).items():
        if (value := getattr(policy, name)) is not None and isinstance(setting.rule, Rule):
            setting.rule.check(f"The policy's {name}", value)
            chosen[name] = setting.rule.convert(value)
    return chosen


def estimate_tokens(item: ContextItem) -> int:
    """Give a quarter of the bytes of an item's content and tool calls, as compact JSON, rounded up.

    An image or a document counts as a fixed number, because a model does not read its bytes as text.
    """
    calls = message_metadata(item).get("actionRequests")
    content, media = without_media(item.content)
    size = len(dump_json(content)) + (len(dump_json(calls)) if calls else 0)
    return math.ceil(size / 4) + media * MEDIA_TOKENS


def check_size(item: ContextItem, policy: Policy) -> None:
    """Refuse a large item that does not say where it came from."""
    parts = item.content if isinstance(item.content, list) else ()
    if item.source or any(isinstance(part, dict) and part.get("type") == "reference" for part in parts):
        return
    _refuse_large(item, policy, "Split it, give it a source, or raise the limit.")


def check_resolved_size(item: ContextItem, policy: Policy) -> None:
    """Refuse large content that a resolver gave. Its source does not excuse it, as it is now inline."""
    _refuse_large(item, policy, "Leave the reference unresolved, resolve it to less, or raise the limit.")


def _refuse_large(item: ContextItem, policy: Policy, advice: str) -> None:
    size = len(dump_json(without_media(item.content)[0]))
    if size > policy.max_inline_bytes:
        raise ContextError(
            f"Item {item.id!r} holds {size} bytes, and the policy's max_inline_bytes is "
            f"{policy.max_inline_bytes}. {advice}",
            code="INLINE_LIMIT_EXCEEDED",
        )


def smaller_limit(name: str, requested: int | None, allowed: float) -> float:
    """Give the limit that holds for a call: a request can tighten the policy, never loosen it."""
    if requested is not None and not 0 <= requested <= _LARGEST_BUDGET:
        raise ContextError(f"{name} must be from 0 to {_LARGEST_BUDGET}, not {requested}.")
    return allowed if requested is None else min(requested, allowed)


@dataclass(frozen=True, slots=True)
class Budget:
    """How many items and tokens a result may hold."""

    items: float
    tokens: float
    estimator: TokenEstimator

    def cost(self, items: Iterable[ContextItem]) -> int:
        """Count tokens, unless there is no limit on them: a real tokenizer is slow."""
        return 0 if self.tokens == math.inf else sum(map(self._estimate, items))

    def holds(self, items: int, tokens: int) -> bool:
        return items <= self.items and tokens <= self.tokens

    def reserve(self, protected: list[ContextItem]) -> int:
        """Give the cost of the items that must stay, or raise if they alone break the budget."""
        tokens = self.cost(protected)
        if self.holds(len(protected), tokens):
            return tokens
        needed, unit, limit = (
            (tokens, "tokens", self.tokens) if tokens > self.tokens else (len(protected), "items", self.items)
        )
        raise ContextError(
            f"What is protected, starting with {protected[0].id!r}, takes {needed} {unit}, and the budget is "
            f"{limit}. Raise the budget, in the request and the policy, or protect less.",
            code="BUDGET_UNSATISFIABLE",
        )

    def _estimate(self, item: ContextItem) -> int:
        tokens = self.estimator(item)
        if type(tokens) is not int or tokens < 0:
            raise ContextError(
                f"The token estimator must give an int of 0 or more, and did not for item {item.id!r}.",
                code="INVALID_PROVIDER_OUTPUT",
            )
        return tokens
