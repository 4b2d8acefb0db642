import os
import re
import signal
import sys
from types import SimpleNamespace

import anyio
import pytest

from tests.support.docs import ROOT
from tests.support.model_server import API_KEY, HANG, json_reply, openai_reply, serve

pytestmark = pytest.mark.anyio
one_backend = pytest.mark.parametrize("anyio_backend", ["trio"])

QUESTION = "What happens to running steps when one fails?"
GUIDE = """\
# Guide

What this is, and what happens to it when you install it.

## Failure

If a step fails, the steps that are running finish.

No other step starts.

## Café

Crème brûlée is served at noon.
"""
ANSWER = """\
[1] guide.md
## Failure

If a step fails, the steps that are running finish.

No other step starts.

"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "guide.md").write_text(GUIDE, encoding="utf-8")
    return tmp_path


@pytest.fixture
def ask(anyio_backend):
    """Run the example. Once its output holds `when`, call `then` with the process."""

    async def ask(folder, question=QUESTION, *, env=None, when=None, then=None):
        command = [sys.executable, "examples/ask_docs.py", folder, question, "--backend", anyio_backend]
        env = {name: value for name, value in os.environ.items() if "DITTO" not in name} | (env or {})
        output = {"out": b"", "err": b""}

        async def collect(name, stream):
            nonlocal when
            async for data in stream:
                output[name] += data
                if when and when in output[name]:
                    when = None
                    then(process)

        process = await anyio.open_process(command, cwd=ROOT, env=env | {"PYTHONWARNINGS": "error"})
        async with process, anyio.create_task_group() as group:
            group.start_soon(collect, "out", process.stdout)
            group.start_soon(collect, "err", process.stderr)
        assert b"Traceback" not in output["err"], output["err"].decode()
        return SimpleNamespace(code=process.returncode, **{k: v.decode() for k, v in output.items()})

    return ask


def interrupt(process):
    process.send_signal(signal.SIGINT)


async def test_best_passage_comes_first_and_files_that_cannot_be_read_are_named(
    ask, folder, tmp_path_factory
):
    (folder / "deep").mkdir()
    (folder / "deep" / "other.rst").write_text("A step is a node.")
    (folder / os.fsdecode(b"odd-\xff.txt")).write_text("Another step.")
    private = tmp_path_factory.mktemp("elsewhere") / "private.md"
    for unread in (folder / "code.py", folder / ".hidden.md", private):
        unread.write_text(QUESTION)
    (folder / "outside.md").symlink_to(private)
    (folder / "dangling.md").symlink_to("nothing")
    (folder / "latin.txt").write_bytes("café".encode("latin-1"))
    (folder / "binary.txt").write_bytes(b"\0\1step")
    os.mkfifo(folder / "pipe.md")
    (folder / "empty.md").touch()

    result = await ask(folder)

    assert (result.code, result.out.startswith(ANSWER), QUESTION in result.out) == (0, True, False)
    assert "] deep/other.rst\nA step is a node." in result.out
    *skipped, advice = result.err.splitlines()
    named = [line.split("'")[1] for line in skipped]
    assert named == ["binary.txt", "dangling.md", "latin.txt", "outside.md", "pipe.md"]
    assert "DITTO_SHARED_PROVIDERS" in advice


@one_backend
async def test_file_from_windows_and_one_long_line_give_clean_passages_within_the_budget(ask, tmp_path):
    (tmp_path / "GUIDE.MD").write_text(GUIDE, encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "long.txt").write_text("x" * 100_000 + " otters float" * 10_000 + " otters juggle")
    result = await ask(tmp_path, "guide creme juggling otters")
    assert (
        "] GUIDE.MD\n# Guide\n\nWhat this is, and what happens to it when you install it.\n\n" in result.out
    )
    assert "] GUIDE.MD\n## Café\n\nCrème brûlée is served at noon.\n\n" in result.out
    assert "otters float otters juggle\n\n" in result.out
    assert len(result.out) < 4 * 800 + 100


@one_backend
async def test_sections_start_at_headings_of_either_kind_and_not_at_comments_in_code(ask, tmp_path):
    code = "## Setup\n\n```sh\n# fetch the otters\nmake\n```"
    (tmp_path / "a.md").write_text(f"# Title\n\n{code}\n\n## Other\n\nHerons.\n")
    (tmp_path / "b.rst").write_text("Birds\n=====\n\nHerons.\n\nRivers\n------\n\nOtters float.\n")
    (tmp_path / "c.txt").write_text("# otters\n# are\n# only\n# here\n")
    (tmp_path / "otters.txt").write_text("Found by name.")
    passages = re.split(r"\[\d\] ", (await ask(tmp_path, "otters")).out)[1:]
    assert sorted(map(str.strip, passages)) == [
        f"a.md\n# Title\n\n{code}",
        "b.rst\nRivers\n------\n\nOtters float.",
        "c.txt\n# otters\n# are\n# only",
        "otters.txt\nFound by name.",
    ]


@one_backend
async def test_two_thousand_files_show_progress(ask, folder):
    for number in range(1999):
        (folder / f"note-{number}.txt").write_text(f"Note {number} is about herons.\n\n" * 5)
    result = await ask(folder)
    assert (result.code, result.out.startswith(ANSWER)) == (0, True)
    assert "Read 100 of 2000 files.\n" in result.err
    assert "Read 2000 of 2000 files.\n" in result.err


async def test_ctrl_c_stops_the_reading(ask, tmp_path):
    (tmp_path / "note.txt").write_text("Herons wade.\n\n" * 200)
    for number in range(5000):
        os.link(tmp_path / "note.txt", tmp_path / f"{number}.txt")
    result = await ask(tmp_path, when=b"Read 100 of", then=interrupt)
    assert (result.code, result.out, result.err.splitlines()[-1]) == (130, "", "Stopped.")
    assert "Read 5001" not in result.err


@one_backend
async def test_empty_or_missing_folder_is_an_error(ask, tmp_path):
    empty, missing = await ask(tmp_path), await ask(tmp_path / "missing")
    assert (empty.code, missing.code) == (1, 2)
    assert "has no file that ends in .md" in empty.err
    assert "missing is not a folder" in missing.err


@one_backend
async def test_no_match_says_so_and_asks_no_model(ask, folder):
    async with serve(openai_reply("Made up.")) as server:
        result = await ask(folder, 'zebra* "(', env=server.env())
    assert (result.code, server.requests) == (0, [])
    assert result.out == "No passage matches the question. Try other words.\n"


async def test_models_answer_is_streamed_after_the_passages_that_it_cites(ask, folder):
    first_words_seen = anyio.Event()
    async with serve(openai_reply("They go on", first_words_seen, " to the end [1].")) as server:
        result = await ask(
            folder, env=server.env(), when=b"They go on", then=lambda _: first_words_seen.set()
        )
    assert (result.code, result.err) == (0, "")
    assert result.out.startswith(ANSWER)
    assert result.out.endswith("\n\nThey go on to the end [1].\n")
    prompt = server.requests[0].json["messages"][-1]["content"]
    assert prompt.startswith(ANSWER)
    assert prompt.endswith(QUESTION)


@one_backend
async def test_only_provider_is_used_without_being_named_the_default(ask, folder):
    async with serve(openai_reply("They finish [1].")) as server:
        env = {name: value for name, value in server.env().items() if "INFER_MODEL" not in name}
        result = await ask(folder, env=env | {"DITTO_SHARED_PROVIDER_FAKE_MODEL": "small"})
    assert result.out.endswith("\n\nThey finish [1].\n")
    assert server.requests[0].json["model"] == "small"


async def test_ctrl_c_stops_the_model_mid_answer(ask, folder):
    async with serve(openai_reply("They go on", HANG)) as server:
        result = await ask(folder, env=server.env(), when=b"They go on", then=interrupt)
    assert (result.code, result.err.strip()) == (130, "Stopped.")


@one_backend
async def test_models_refusal_is_one_line_after_the_passages(ask, folder):
    async with serve(json_reply({"error": {"message": "Wrong key."}}, status=401)) as server:
        result = await ask(folder, env=server.env())
    assert (result.code, result.out.startswith(ANSWER)) == (1, True)
    assert "401" in result.err
    assert API_KEY not in result.err
