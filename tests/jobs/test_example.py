import shlex

from ditto_trio.cli import main
from tests.support.docs import run_example


def test_the_refund_waits_for_its_approval_between_two_processes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    looked_up, question = run_example("jobs")
    assert looked_up == "looked up order 17"
    assert main(shlex.split(question.partition("ditto-trio")[2])) == 0
    assert run_example("jobs") == ["paid 120", "refunded"]
