import subprocess
import sys

from ditto_trio.cli import main
from tests.support.docs import ROOT

EXAMPLE = ROOT / "examples" / "support_agent.py"


def run_example(ticket):
    done = subprocess.run([sys.executable, EXAMPLE, ticket], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()


def test_it_refunds_after_approval_and_remembers_that(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (question,) = run_example("one")
    assert "'amount': 40" in question
    assert main(question.partition("ditto-trio ")[2].split()) == 0
    assert run_example("one") == ["paid 40", "Order 7 was lost in the post. It cost 40. Refunded 40."]
    assert run_example("two") == ["That order has been refunded already."]
