"""Holding a type checker's complaints against the lines of a program that are marked "# wrong"."""

import re
import subprocess
import sys

from tests.support.docs import ROOT
from tests.support.programs import require_program


def assert_only_wrong_lines_are_flagged(checker, program):
    if checker == "mypy":
        command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "--config-file="]
        command.append(f"--cache-dir=.mypy_cache/{program.stem}")  # two runs at once must not share one
    else:
        command = [require_program("pyright"), "--pythonpath", sys.executable]
    report = subprocess.run([*command, program], cwd=ROOT, capture_output=True, text=True).stdout
    flagged = {int(line) for line in re.findall(rf"{program.name}:(\d+):[\d -]+error", report)}
    lines = enumerate(program.read_text().splitlines(), 1)
    assert flagged == {number for number, line in lines if "# wrong" in line}, report
