import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from ditto_trio.checkpoints import SqliteCheckpointStore
from tests.flows.released_runs import Desk

DENIED = "failed: APPROVAL_DENIED: refund did not run: this call was not approved."
DUMP = (Path(__file__).parent / "fixtures/react-runs-v1.sql").read_text("utf-8")


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("run", "answer", "effects", "calls"),
    [
        ("Alice", "Paid Alice", ["Alice"], 1),
        ("Bob", DENIED, [], 1),
        ("Done", "Paid Done", [], 0),
        ("both", {"Alice": "Paid Alice", "Bob": DENIED}, ["Alice"], 2),
    ],
)
async def test_a_flow_that_the_first_release_stored_resumes_after_a_deploy(
    tmp_path, run, answer, effects, calls
):
    with closing(sqlite3.connect(tmp_path / "runs.db")) as database:
        database.executescript(DUMP)
    # Look-alike flows whose requests have changed are matched too, but only after a wait of seconds.
    desk = Desk("It is Monday." if run == "both" else "It is Tuesday.", approval=False)
    async with SqliteCheckpointStore(tmp_path / "runs.db") as store, desk.runtime:
        assert [await desk.go(store, run), await desk.go(store, run)] == [answer, answer]
    assert (desk.effects, len(desk.model.requests)) == (effects, calls)
