from ditto_trio.cli import main
from tests.support.docs import run_example


def test_it_refunds_after_approval_and_remembers_that(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (question,) = run_example("support_agent", "one")
    assert "'amount': 40" in question
    assert main(question.partition("ditto-trio ")[2].split()) == 0
    assert run_example("support_agent", "one") == [
        "paid 40",
        "Order 7 was lost in the post. It cost 40. Refunded 40.",
    ]
    assert run_example("support_agent", "two") == ["That order has been refunded already."]
