"""Calling an embedder, and keeping the vectors of one store to one model."""

import math
from array import array
from collections.abc import Sequence
from typing import TypeAlias

from ditto_trio._support.embedding import embed_in_batches
from ditto_trio.contracts import Embedder

from ._contracts import MemoryStoreError

Vector: TypeAlias = "array[float]"

BATCH_SIZE = 64


async def embed_all(embed: Embedder, texts: Sequence[str]) -> list[Vector]:
    """Give a vector of length 1 for each text, so that a dot product is the cosine similarity."""
    # Embedding services refuse empty text.
    texts = [text if text.strip() else "(empty)" for text in texts]
    return await embed_in_batches(embed, texts, BATCH_SIZE, _unit)


def require_same_model(stored: tuple[str, int], model: str, dimensions: int | None) -> None:
    """Refuse to compare or mix the vectors of two models."""
    if stored[0] != model or dimensions not in (None, stored[1]):
        given = repr(model) + (f" with {dimensions} dimensions" if dimensions else "")
        raise MemoryStoreError(
            f"This store's vectors are from {stored[0]!r} with {stored[1]} dimensions, not from {given}. "
            "Use that model, or copy the memories into a new store.",
            code="EMBEDDING_MODEL_MISMATCH",
        )


def _unit(vector: list[float]) -> Vector:
    length = math.hypot(*vector) or 1.0
    return array("f", [number / length for number in vector])
