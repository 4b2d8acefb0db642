import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.programs import require_program

PROGRAM = Path(__file__).with_name("deps_typing.py")


@pytest.mark.parametrize("checker", ["mypy", "pyright"])
def test_a_type_checker_catches_a_tool_with_the_wrong_deps(checker, pytestconfig):
    if checker == "mypy":
        command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "--config-file="]
    else:
        command = [require_program("pyright"), "--pythonpath", sys.executable]
    report = subprocess.run(
        [*command, PROGRAM], cwd=pytestconfig.rootpath, capture_output=True, text=True
    ).stdout
    flagged = {int(line) for line in re.findall(r"deps_typing\.py:(\d+):[\d -]+error", report)}
    lines = enumerate(PROGRAM.read_text().splitlines(), 1)
    assert flagged == {number for number, line in lines if line.endswith("# wrong")}, report
