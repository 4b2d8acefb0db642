from pathlib import Path

import pytest

from tests.support.type_checks import assert_only_wrong_lines_are_flagged


@pytest.mark.parametrize("checker", ["mypy", "pyright"])
def test_a_type_checker_catches_a_tool_with_the_wrong_deps(checker):
    assert_only_wrong_lines_are_flagged(checker, Path(__file__).with_name("deps_typing.py"))
