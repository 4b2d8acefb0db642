import pytest

from tests.support.random_plans import check_program


@pytest.mark.parametrize("seed", range(15))
def test_a_crash_at_any_write_repeats_no_effect_and_changes_no_finished_result(seed):
    assert check_program(seed) > 1
