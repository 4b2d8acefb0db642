"""Calling an embedder in batches, and checking what it gives."""

import math
from array import array
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import anyio.lowlevel

from ditto_trio.contracts import DittoError, Embedder

T = TypeVar("T")


async def embed_in_batches(
    embed: Embedder, texts: Sequence[str], batch_size: int, convert: Callable[[list[float]], T]
) -> list[T]:
    """Give a checked vector for each text. Each batch is converted at once, so no one step takes long."""
    vectors: list[T] = []
    dimensions = None
    for start in range(0, len(texts), batch_size):
        await anyio.lowlevel.checkpoint()
        batch = list(texts[start : start + batch_size])
        checked = check_vectors(await embed(batch), len(batch), dimensions)
        dimensions = len(checked[0])
        vectors += map(convert, checked)
    return vectors


def check_vectors(output: Any, count: int, dimensions: int | None = None) -> list[list[float]]:
    """Give `count` vectors of one size as lists of finite floats. Arrays are welcome."""
    try:
        vectors = [array("d", list(numbers)).tolist() for numbers in output]
    except (TypeError, OverflowError):
        raise invalid_embedding("something other than lists of numbers") from None
    if len(vectors) != count:
        raise invalid_embedding(f"{len(vectors)} vectors for {count} texts")
    if not all(vector and math.isfinite(math.hypot(*vector)) for vector in vectors):
        raise invalid_embedding("a vector that is empty or not finite")
    if any(len(vector) != (dimensions or len(vectors[0])) for vector in vectors):
        raise invalid_embedding("vectors of different sizes")
    return vectors


def invalid_embedding(what: str) -> DittoError:
    """Give the error for an embedder that gave `what`."""
    message = f"Expected one vector for each text, all of one size, and got {what}."
    return DittoError(message, code="INVALID_EMBEDDING")
