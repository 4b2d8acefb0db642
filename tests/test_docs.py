"""The manual's code runs, and its lists are complete. A block that needs a server runs in that one's test."""

import ast
import os
import re
import shlex
import subprocess
import sys
import tomllib

import anyio
import pytest

from ditto_trio import ToolCall
from ditto_trio.testing import ScriptedProvider
from ditto_trio.workers.retrieval._worker import _SHARED_CODES
from tests.support.docs import BLOCK, ROOT, run_page

PAGES = sorted(str(page.relative_to(ROOT)) for page in (ROOT / "docs").glob("*.md"))
# Written like error codes, but they are variables, placeholders in --help, and the events of AG-UI.
NOT_CODES = re.compile(
    r"(DITTO(?!_ERROR)|NODE_CHANNEL|SSL_CERT|SQLITE|CLOCK|REASONING|SUBAGENT|TOOL_CALL)_\w+"
    r"|\w*(API_KEY|API_VERSION|_URL|OPENAI_ENDPOINT)|OLLAMA_HOST|NO_COLOR|TEXT_MESSAGE|RUN_STARTED|RUN_ERROR"
)


def read(page):
    return (ROOT / page).read_text("utf-8")


def prose(page):
    return re.sub(r"^```.*?^```", "", read(page), flags=re.M | re.S)


@pytest.mark.anyio
@pytest.mark.parametrize("page", [page for page in PAGES if "```python" in read(page)])
async def test_python_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with anyio.fail_after(100):
        await run_page(page)


@pytest.mark.parametrize("page", ["README.md", *PAGES])
def test_links_lead_to_files_and_headings_of_the_project(page):
    text = re.sub(r"`[^`\n]*`", "", prose(page))
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = (ROOT / page).parent / name if name else ROOT / page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def test_the_tutorials_script_runs_by_itself():
    script = BLOCK.search(read("docs/tutorial.md"))["code"]
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "Order 7 has shipped.\n"


def test_the_readmes_programs_do_what_it_says(tmp_path, monkeypatch, capsys):
    def reply(request):
        last = request.messages[-1]
        if last.role == "tool":
            return last.content
        if "7 and 8" in last.content:
            return ["Let me see", 60]
        return ToolCall(id=str(len(request.messages)), name="look_up", arguments={"order": 7})

    monkeypatch.chdir(tmp_path)
    script, *rest = (block["code"] for block in BLOCK.finditer(read("README.md")))
    names = {"model": ScriptedProvider(reply, repeat=True)}
    exec(script.replace('"openai:MODEL"', "model"), names)
    assert capsys.readouterr().out == "Order 7 has shipped.\n"

    anyio.run(lambda: eval(compile("\n".join(rest), "README", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names))
    assert names["history"].messages[1].metadata["interrupted"]
    assert names["history"].messages[-1].content == names["result"].output == "Order 7 has shipped."
    table = capsys.readouterr().out
    assert re.search(r"quick .* succeeded.*slow .* cancelled.*last .* not.started", table, re.S)


def test_the_readmes_question_is_answered_from_the_page_on_stopping():
    command = re.search(r"python (examples/ask_docs.py .*)", read("README.md"))[1]
    env = {name: value for name, value in os.environ.items() if not name.startswith("DITTO_")}
    answer = subprocess.check_output([sys.executable, *shlex.split(command)], cwd=ROOT, env=env, text=True)
    assert "stopping.md" in answer.splitlines()[0]


def test_every_page_and_example_is_listed():
    readme, examples = read("README.md"), read("docs/examples.md")
    assert [page for page in PAGES if f"({page})" not in readme] == []
    assert [file.name for file in (ROOT / "examples").glob("*.py") if f"`{file.stem}`" not in examples] == []


def test_every_public_module_is_in_the_reference_and_every_extra_on_the_first_page():
    paths = [file.relative_to(ROOT).with_suffix("") for file in (ROOT / "ditto_trio").rglob("*.py")]
    modules = {".".join(path.parts).removesuffix(".__init__") for path in paths}
    public = {name for name in modules if "._" not in name}
    listed = set(re.findall(r"^## `(.*)`", read("docs/api.md"), re.M))
    # The top level has all the names of config. The others hold only subpackages, or the command line.
    assert public - listed == {f"ditto_trio.{name}" for name in ("config", "adapters", "workers", "cli")}

    extras = tomllib.loads(read("pyproject.toml"))["project"]["optional-dependencies"]
    assert [extra for extra in extras if f"`{extra}`" not in read("docs/index.md")] == []


def codes_in(source):
    """Give the strings that are passed as `code=`, and any other that is written LIKE_THIS."""
    tree = ast.parse(re.sub(r"^__all__ = \[.*?\]", "", source, flags=re.M | re.S))
    for node in ast.walk(tree):
        match node:
            case ast.keyword(arg="code", value=ast.Constant(str(code))):
                yield code
            case ast.Constant(str(code)) if re.fullmatch(r"[A-Z]+(_[A-Z0-9]+)+", code):
                yield code


def test_the_index_of_error_codes_has_exactly_the_codes_of_the_source():
    found = {code for file in (ROOT / "ditto_trio").rglob("*.py") for code in codes_in(read(file))}
    codes = {code for code in found if not NOT_CODES.fullmatch(code)}
    # The search cannot see one word in a table, or a code that is put together.
    codes |= {"UNAUTHORIZED", *(f"RETRIEVAL_{code}" for code in _SHARED_CODES)}
    listed = set(re.findall(r"`([A-Z0-9_]+)`", read("docs/errors.md")))
    assert (codes - listed, listed - codes) == (set(), set())
