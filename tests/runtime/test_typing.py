"""mypy accepts a right graph, and rejects each wrong line, and only those."""

from tests.support.type_checks import assert_only_wrong_lines_are_flagged

PROGRAM = """
from typing import assert_type
from ditto_trio import START, Graph, NodeType, Plan, Runtime, Step, WorkerContext, optional
from ditto_trio import define_node, define_worker, extend_worker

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

async def digits(number: int, ctx: WorkerContext) -> str:
    return str(number)

async def shout(text: str, ctx: WorkerContext) -> str:
    return text.upper()

def plain(text: str, ctx: WorkerContext) -> int:
    return len(text)

worker = define_worker("T", nodes=[define_node("T", COUNT, length), define_node("T", SPELL, digits)])
define_worker("T", nodes={COUNT: length, SPELL: digits, "TEXT.SHOUT": shout})
define_worker("T", nodes=[define_node("T", SPELL, shout)])  # wrong: the handler takes a str
define_worker("T", nodes=[define_node("T", COUNT, shout)])  # wrong: the handler gives a str
extend_worker(worker, nodes=[define_node("T", SPELL, length)])  # wrong: the handler is for another node
define_worker("T", nodes=[length])  # wrong: no node is named
define_worker("T", nodes={COUNT: plain})  # wrong: it is not async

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


def test_mypy_rejects_a_wrong_bind_a_wrong_run_input_and_a_wrong_use_of_a_result(tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    assert_only_wrong_lines_are_flagged("mypy", program)
