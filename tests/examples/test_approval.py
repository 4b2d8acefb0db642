import pytest

from ditto_trio.cli import main
from tests.support.docs import run_example


@pytest.mark.parametrize(("answer", "ending"), [("true", ["paid 120", "refunded"]), ("false", ["refused"])])
def test_it_pauses_exits_and_finishes_in_a_second_process(answer, ending, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    looked_up, question = run_example("approval")
    assert (looked_up, question[:11]) == ("looked up order 17", "Refund 120?")
    assert main([*question.partition("ditto-trio ")[2].split()[:-1], answer]) == 0
    assert run_example("approval") == ending
