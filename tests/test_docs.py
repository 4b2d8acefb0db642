"""The manual's code runs. Blocks that need a server are run by that server's tests."""

import re

import anyio
import pytest

from tests.support.docs import ROOT, run_page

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
