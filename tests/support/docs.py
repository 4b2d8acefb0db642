"""Running the Python blocks of a Markdown page, and the examples."""

import ast
import inspect
import re
import subprocess
import sys
import types
from pathlib import Path

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"(?:<!-- needs: (?P<needs>[\w-]+) -->\n)?^```python\n(?P<code>.*?)^```", re.M | re.S)


def run_example(name, *arguments):
    """Run an example as a program, which must succeed quietly, and give the lines that it printed."""
    command = [sys.executable, ROOT / "examples" / f"{name}.py", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout.splitlines()


async def run_page(path, *, needs=(), replace=None):
    """Run a page's blocks in order, in one namespace, and give that namespace.

    A block under `<!-- needs: NAME -->` runs only if NAME is in `needs`; otherwise it is only compiled.
    `replace` maps text in the blocks, such as a server's address, to what the test has.
    """
    text = (ROOT / path).read_text(encoding="utf-8")
    # A real module, because dataclasses and pydantic look a class's module up by name.
    page = sys.modules["page"] = types.ModuleType("page")
    for block in BLOCK.finditer(text):
        source = "\n" * text.count("\n", 0, block.start("code")) + block["code"]
        for old, new in (replace or {}).items():
            source = source.replace(old, new)
        code = compile(source, str(ROOT / path), "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        if block["needs"] is None or block["needs"] in needs:
            result = eval(code, vars(page))
            if inspect.iscoroutine(result):
                await result
    return vars(page)
