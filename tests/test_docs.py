"""The manual's code runs. Blocks that need a server are run by that server's tests."""

import os
import re
import shlex
import subprocess
import sys

import anyio
import pytest

from tests.support.docs import BLOCK, ROOT, run_page

PAGES = sorted(str(page.relative_to(ROOT)) for page in (ROOT / "docs").glob("*.md"))


@pytest.mark.anyio
@pytest.mark.parametrize("page", [page for page in PAGES if "```python" in (ROOT / page).read_text("utf-8")])
async def test_python_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with anyio.fail_after(100):
        await run_page(page)


@pytest.mark.parametrize("page", ["README.md", *PAGES])
def test_links_lead_to_files_of_the_project(page):
    text = re.sub(r"^```.*?^```|`[^`\n]*`", "", (ROOT / page).read_text("utf-8"), flags=re.M | re.S)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", text)
    assert [target for target in targets if not (ROOT / page).parent.joinpath(target).exists()] == []


def test_the_readmes_first_program_prints_what_it_says_and_its_agent_is_the_tested_example():
    first, agent = (block["code"] for block in BLOCK.finditer((ROOT / "README.md").read_text("utf-8")))
    table = subprocess.check_output([sys.executable, "-c", first], text=True)
    assert re.search(r"quick .* succeeded.*slow .* cancelled.*last .* not.started", table, re.S)
    assert (ROOT / "examples/agent.py").read_text("utf-8").endswith(agent)


def test_the_readmes_question_is_answered_from_the_page_on_stopping():
    command = re.search(r"python (examples/ask_docs.py .*)", (ROOT / "README.md").read_text("utf-8"))[1]
    env = {name: value for name, value in os.environ.items() if not name.startswith("DITTO_")}
    answer = subprocess.check_output([sys.executable, *shlex.split(command)], cwd=ROOT, env=env, text=True)
    assert "stopping.md" in answer.splitlines()[0]


def test_every_page_and_example_is_listed():
    readme, examples = ((ROOT / page).read_text("utf-8") for page in ("README.md", "docs/examples.md"))
    assert [page for page in PAGES if f"({page})" not in readme] == ["docs/index.md"]
    assert [file.name for file in (ROOT / "examples").glob("*.py") if f"`{file.stem}`" not in examples] == []
