import shutil
import subprocess
import sys

import pytest

from ditto_trio.cli import main
from ditto_trio.report import dump_record, render_timeline
from tests.support.records import TRIP, trip


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(TRIP, "run.json")
    return tmp_path


def test_page_is_written_beside_the_record_without_its_payloads(folder):
    command = [sys.executable, "-m", "ditto_trio.cli", "report", "run.json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "Wrote run.html\n", "")
    page = (folder / "run.html").read_text(encoding="utf-8")
    assert page == render_timeline(trip(), title="run")
    assert "No room is left." not in page


def test_output_and_payloads_can_be_asked_for(folder):
    assert main(["report", "run.json", "--payloads", "-o", "full.html"]) == 0
    assert "No room is left." in (folder / "full.html").read_text(encoding="utf-8")


def test_asking_for_payloads_that_were_not_saved_says_how_to_save_them(folder, capsys):
    assert main(["report", "run.json", "--payloads"]) == 0
    assert capsys.readouterr().err == ""
    (folder / "run.json").write_text(dump_record(trip()), encoding="utf-8")
    assert main(["report", "run.json", "--payloads"]) == 0
    assert "dump_record(record, payloads=True)" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["gone.json"], "Cannot read gone.json: No such file"),
        (["."], "Cannot read .: Is a directory"),
        (["notes.txt"], "notes.txt: This is not a saved record"),
        (["run.json", "-o", "gone/run.html"], "Cannot write gone/run.html"),
        (["run.json", "-o", "./run.json"], "The page would overwrite the record"),
    ],
)
def test_mistake_gives_one_line_and_changes_no_file(arguments, complaint, folder, capsys):
    (folder / "notes.txt").write_text("Buy tea")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert main(["report", *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"ditto-trio: {complaint}")
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
