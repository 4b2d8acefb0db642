"""Reciprocal rank fusion: one ranking out of several whose scores cannot be compared."""

from collections.abc import Hashable, Sequence
from typing import TypeVar

K = TypeVar("K", bound=Hashable)


def reciprocal_rank_fusion(
    rankings: Sequence[Sequence[K]], *, k: float = 60, weights: Sequence[float] | None = None
) -> list[tuple[K, float]]:
    """Give each entry with the sum of `weight / (k + rank)` over the rankings, best first.

    Ranks start at 1. A repeat within one ranking scores nothing, but takes up its rank. Ties keep the order
    of first appearance.
    """
    scores: dict[K, float] = {}
    for ranking, weight in zip(rankings, weights or [1.0] * len(rankings), strict=True):
        ranks: dict[K, int] = {}
        for rank, entry in enumerate(ranking, start=1):
            ranks.setdefault(entry, rank)
        for entry, rank in ranks.items():
            scores[entry] = scores.get(entry, 0.0) + weight / (k + rank)
    return sorted(scores.items(), key=lambda scored: -scored[1])
