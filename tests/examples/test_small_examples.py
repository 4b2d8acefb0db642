import runpy

import pytest

from tests.support.docs import ROOT, run_example

PORTABLE = {
    "sequence_and_batch": ["{'tidy': 'hello world', 'count': 2}", "[1, 2, 3]"],
    "branching": ["We have paid 20.", "We have sent 900 to review."],
    "partial_failure": ["One quote is missing: south is down", "{'north': 12, 'east': 9}"],
    "race": ["the page from near", "['cancelled', 'cancelled', 'succeeded']"],
    "barge_in": [
        "I am booking...",
        "{'book': ('succeeded', 'booked table 4'), 'speak': ('cancelled', None)}",
    ],
    "compensation": [
        "charged order 17, 1 charge on the books",
        "refunded order 17",
        "not placed: out of stock",
    ],
    "custom_worker": [
        "Hello Ada, visit 1 at a",
        "Hello Ada, visit 1 at b",
        "Hello Ada, visit 2 at a",
        "closed after 1 visits",
        "closed after 2 visits",
    ],
    "fan_out": [
        "{'frame': 45, 'wheel': 45, 'bell': 36}",
        "[('cancelled', 3), ('failed', 3), ('succeeded', 9)]",
    ],
    "clarification": ["For how many people?", "A table for four, then."],
    "model_made_plan": [
        "sent back a plan of 2 tasks",
        "By time: the train takes 3 h, and the bus takes 5 h.",
    ],
    "edited_continuation": ["draft: It is late. Too bad.", "sent: It is late, and we are sorry."],
    "human_handoff": [
        "agent: We open at nine.",
        "handed over: {'summary': 'Says that order 7 caught fire.'}",
        "staff: Unplug it. We will collect it today.",
    ],
    "web_search": [
        "sent back for citing https://moon.example/made-up",
        "The Moon. https://sea.example/tides",
    ],
}
EMBEDDED = {
    "embed_asyncio": ["timeout: cancelled", "cancel: cancelled"],
    "embed_trio": ["timeout: cancelled", "100 calls side by side"],
}


@pytest.mark.anyio
@pytest.mark.parametrize("name", PORTABLE)
async def test_example_prints_what_it_should(name, capsys):
    await runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["main"]()
    assert capsys.readouterr().out.splitlines() == PORTABLE[name]


@pytest.mark.parametrize("name", EMBEDDED)
def test_embedding_example_runs_as_a_program(name):
    assert run_example(name) == EMBEDDED[name]
