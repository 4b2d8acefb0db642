from pathlib import Path

import pytest

from tests.support.type_checks import assert_only_wrong_lines_are_flagged


@pytest.mark.parametrize("checker", ["mypy", "pyright"])
def test_a_type_checker_infers_the_output_and_catches_the_wrong_deps(checker):
    assert_only_wrong_lines_are_flagged(checker, Path(__file__).with_name("agent_typing.py"))
