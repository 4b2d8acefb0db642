"""Calling an embedder, and keeping the vectors of one store to one model."""

import math
from array import array
from collections.abc import Sequence
from typing import TypeAlias

import anyio

from ditto_trio.contracts import Embedder

from ._contracts import MemoryStoreError

Vector: TypeAlias = "array[float]"

BATCH_SIZE = 64


async def embed_all(embed: Embedder, texts: Sequence[str]) -> list[Vector]:
    """Give a vector of length 1 for each text, so that a dot product is the cosine similarity."""
    vectors: list[Vector] = []
    for start in range(0, len(texts), BATCH_SIZE):
        # Embedding services refuse empty text.
        batch = [text if text.strip() else "(empty)" for text in texts[start : start + BATCH_SIZE]]
        await anyio.lowlevel.checkpoint()
        vectors += _normalise(await embed(batch), len(batch))
    if len({len(vector) for vector in vectors}) > 1:
        raise _invalid("vectors of different sizes")
    return vectors


def require_same_model(stored: tuple[str, int], model: str, dimensions: int | None) -> None:
    """Refuse to compare or mix the vectors of two models."""
    if stored[0] != model or dimensions not in (None, stored[1]):
        given = repr(model) + (f" with {dimensions} dimensions" if dimensions else "")
        raise MemoryStoreError(
            f"This store's vectors are from {stored[0]!r} with {stored[1]} dimensions, not from {given}. "
            "Use that model, or copy the memories into a new store.",
            code="EMBEDDING_MODEL_MISMATCH",
        )


def _normalise(output: Sequence[Sequence[float]], count: int) -> list[Vector]:
    try:
        vectors = [array("d", numbers) for numbers in output]
    except (TypeError, ValueError, OverflowError):
        raise _invalid("something other than lists of numbers") from None
    if len(vectors) != count:
        raise _invalid(f"{len(vectors)} vectors for {count} texts")
    units = []
    for vector in vectors:
        length = math.hypot(*vector) or 1.0
        if not vector or not math.isfinite(length):
            raise _invalid("a vector that is empty or not finite")
        units.append(array("f", [number / length for number in vector]))
    return units


def _invalid(what: str) -> MemoryStoreError:
    message = f"embed= gave {what}. It must give one vector for each text, all of one size."
    return MemoryStoreError(message, code="INVALID_EMBEDDING")
