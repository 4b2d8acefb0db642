"""mypy accepts a right graph, and rejects each wrong line, and only those."""

import re
import subprocess
import sys

PROGRAM = """
from typing import assert_type
from ditto_trio import START, Graph, NodeType, Plan, Runtime, Step, WorkerContext, define_node, optional

COUNT = NodeType("TEXT.COUNT", str, int)
SPELL = NodeType("NUMBER.SPELL", int, str)
count, spell, again = Step("count", COUNT), Step("spell", SPELL), Step("again", COUNT)

base = Graph[str]("g").step(count, START, lambda text: text).step(spell, count, lambda _, n: n + 1)
good = base.step(again, count & spell, lambda text, n, word: text + word * n, when=lambda _, n, word: n > 0)
base.step(again, optional(spell), lambda _, word: word or "")

base.step(again, count, lambda _, n: n)  # wrong: the bind gives an int
base.step(again, count & spell, lambda _, n, word: n.upper())  # wrong: n is an int
base.step(again, count & spell, lambda _, n: "")  # wrong: one argument short
base.step(again, optional(spell), lambda _, word: word)  # wrong: it may be None
base.step(again, START, lambda text: text, timout=1)  # wrong: no such option
base.node("x", COUNT, [], lambda text, _: len(text))  # wrong: the bind gives an int

async def length(text: str, ctx: WorkerContext) -> int:
    return len(text)

define_node("TEXT", COUNT, length)
define_node("TEXT", SPELL, length)  # wrong: the handler is for another node

async def total(plan: Plan, text: str) -> int:
    return (await plan.run(good, text))[again]

async def main(runtime: Runtime) -> None:
    results = await runtime.run(good, "text")
    assert_type(results[count], int)
    assert_type(await runtime.invoke(SPELL, 1), str)
    assert_type(await runtime.plan(total, "text"), int)
    async with runtime.stream(total, None, "text"):  # wrong: None is no plan
        pass
    await runtime.run(good, 3)  # wrong: the graph takes a str
    results[count].upper()  # wrong: the result is an int
    await runtime.invoke(SPELL, "one")  # wrong: the node takes an int
    await runtime.plan(total, 3)  # wrong: the plan takes a str
"""


def test_mypy_rejects_a_wrong_bind_a_wrong_run_input_and_a_wrong_use_of_a_result(tmp_path, pytestconfig):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    report = subprocess.run(
        [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "--config-file=", program],
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
    ).stdout
    flagged = {int(line) for line in re.findall(r"program\.py:(\d+): error", report)}
    assert flagged == {number for number, line in enumerate(PROGRAM.splitlines(), 1) if "# wrong" in line}, (
        report
    )
