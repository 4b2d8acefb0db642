"""A real process is killed with SIGKILL just before and just after each commit of a run."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.docs import ROOT

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and SIGKILL")

# The result, the effects, and the fewest writes: the claim, one for each step in a row, the end, the release.
EXPECTED = {
    "graph": (
        {"a": "A", "b": "AB", "c": "AC", "d": "ABD", "e": "ACABDE"},
        ["a", "Ab", "Ac", "ABd", "ACABDe"],
        7,
    ),
    "loop": ("XXXX", ["x", "Xx", "XXx", "XXXx"], 7),
    "plan": ("AXBX", ["a", "b", "Ax", "Bx", "AXBX"], 6),
    "react": ("A B C", ["a", "b", "c"], 8),
}


def check_every_crash(scenario, *arguments):
    command = [sys.executable, "-m", "tests.support.crashes", scenario, *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    trials, (result, effects, writes) = json.loads(done.stdout), EXPECTED[scenario]
    assert len(trials) > 2 * writes
    assert [(each["result"], each["effects"]) for each in trials] == [(result, sorted(effects))] * len(trials)
    assert {decision for each in trials for decision in each["decisions"]} == {"settle", "retry"}


# A run dies on the backend that is named here, and resumes on the other.
@pytest.mark.parametrize(("scenario", "backend"), [*zip(EXPECTED, ["asyncio", "trio"] * 2, strict=True)])
def test_every_effect_happens_once_wherever_the_process_dies(scenario, backend, tmp_path):
    check_every_crash(scenario, backend, tmp_path)


def test_the_same_holds_in_postgres(postgres_dsn, tmp_path):
    check_every_crash("graph", "trio", tmp_path, postgres_dsn)
