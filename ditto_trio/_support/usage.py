"""Counting tokens. What is not known stays unknown: it is never counted as zero."""

from collections.abc import Sequence
from typing import TypeVar

from ditto_trio.contracts import DittoError, Usage

N = TypeVar("N", int, float)

# For a call that names no limit. Asking for all of a large budget would be refused by the vendor.
DEFAULT_MAX_TOKENS = 4096

# Failures that come before a model has read anything.
_FREE_FAILURES = frozenset(
    {
        "BUDGET_EXHAUSTED",
        "ENDPOINT_MISMATCH",
        "INVALID_INPUT",
        "PERMISSION_DENIED",
        "PROVIDER_HTTP_ERROR",
        "PROVIDER_UNREACHABLE",
    }
)


def cost_nothing(error: BaseException) -> bool:
    """Say whether a call that ended with this error is known to have used no tokens."""
    return isinstance(error, DittoError) and error.code in _FREE_FAILURES


def sum_usage(usages: Sequence[Usage | None]) -> Usage | None:
    """Add up calls. Input, output, total and cost are known only if they are for every call."""
    known = [usage for usage in usages if usage is not None]
    if not known or len(known) < len(usages):
        return None

    def of_all(counts: list[N | None]) -> N | None:
        return None if None in counts else of_some(counts)

    # Vendors leave the details out when they are zero.
    def of_some(counts: list[N | None]) -> N | None:
        reported = [count for count in counts if count is not None]
        return sum(reported) if reported else None

    return Usage(
        input_tokens=of_all([usage.input_tokens for usage in known]),
        output_tokens=of_all([usage.output_tokens for usage in known]),
        total_tokens=of_all([total_tokens(usage) for usage in known]),
        reasoning_tokens=of_some([usage.reasoning_tokens for usage in known]),
        cached_input_tokens=of_some([usage.cached_input_tokens for usage in known]),
        cache_write_tokens=of_some([usage.cache_write_tokens for usage in known]),
        cost=of_all([usage.cost for usage in known]),
        estimated=any(usage.estimated for usage in known) or None,
    )


def total_tokens(usage: Usage | None) -> int | None:
    """Give what a call used in all, if that is known."""
    if usage is None:
        return None
    if usage.total_tokens is not None:
        return usage.total_tokens
    if usage.input_tokens is None or usage.output_tokens is None:
        return None
    return usage.input_tokens + usage.output_tokens
