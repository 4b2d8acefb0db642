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
