"""Counting tokens. What is not known stays unknown: it is never counted as zero."""

from collections.abc import Sequence

from ditto_trio._support.usage import total_tokens
from ditto_trio.contracts import DittoError, Usage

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
    """Add up calls. Input, output and total are known only if they are for every call."""
    known = [usage for usage in usages if usage is not None]
    if not known or len(known) < len(usages):
        return None

    def of_all(counts: list[int | None]) -> int | None:
        return None if None in counts else of_some(counts)

    # Vendors leave the two details out when they are zero.
    def of_some(counts: list[int | None]) -> int | None:
        reported = [count for count in counts if count is not None]
        return sum(reported) if reported else None

    return Usage(
        input_tokens=of_all([usage.input_tokens for usage in known]),
        output_tokens=of_all([usage.output_tokens for usage in known]),
        total_tokens=of_all([total_tokens(usage) for usage in known]),
        reasoning_tokens=of_some([usage.reasoning_tokens for usage in known]),
        cached_input_tokens=of_some([usage.cached_input_tokens for usage in known]),
    )
