import pytest

from ditto_trio._support.fusion import reciprocal_rank_fusion


def test_entry_in_both_rankings_beats_either_first_place():
    fused = reciprocal_rank_fusion([["a", "b"], ["c", "b"]])
    assert fused == [("b", pytest.approx(2 / 62)), ("a", 1 / 61), ("c", 1 / 61)]


def test_weights_scale_a_ranking_and_a_repeat_scores_once_but_takes_up_its_rank():
    fused = reciprocal_rank_fusion([["a", "a", "b"], ["c"]], k=1, weights=[1, 4])
    assert fused == [("c", 2), ("a", 1 / 2), ("b", 1 / 4)]
