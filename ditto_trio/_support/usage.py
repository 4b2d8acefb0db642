"""Counting tokens."""

from ditto_trio.contracts import Usage


def total_tokens(usage: Usage | None) -> int | None:
    """Give what a call used in all, if that is known."""
    if usage is None:
        return None
    if usage.total_tokens is not None:
        return usage.total_tokens
    if usage.input_tokens is None or usage.output_tokens is None:
        return None
    return usage.input_tokens + usage.output_tokens
