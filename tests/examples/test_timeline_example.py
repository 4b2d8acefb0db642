import subprocess
import sys

from ditto_trio.report import load_record, render_timeline
from tests.support.docs import ROOT


def test_example_prints_its_run_and_writes_the_record_and_the_page(tmp_path):
    command = [sys.executable, ROOT / "examples/timeline.py", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    record = load_record((tmp_path / "trip.json").read_bytes())
    assert (done.stdout.startswith(str(record)), done.stderr) == (True, "")
    assert [record.steps[id].status for id in ("reserve hotel", "compare tours", "confirm")] == [
        "failed",
        "cancelled",
        "not_started",
    ]
    assert (tmp_path / "trip.html").read_text(encoding="utf-8") == render_timeline(
        record, title="Plan a trip"
    )
    assert "No room is left." in (tmp_path / "trip-full.html").read_text(encoding="utf-8")
