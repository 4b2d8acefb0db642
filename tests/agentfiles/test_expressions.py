import json

import pytest

from ditto_trio.agentfiles import AgentFileError, open_agent_file
from tests.support.agent_files import agent, each, faults, graph, leaf, load, op, ref, run, worker

pytestmark = pytest.mark.anyio

INPUT = {"list": [10, 20], "text": "abc", "nothing": None, "map": {"length": "own", "0": "zero"}}
MISSING = ref("input.missing")

VALUES = [
    (op("eq", {"a": [1], "b": 2}, {"b": 2.0, "a": [1]}), True),
    (op("eq", [True], [1]), False),
    (op("eq", 0, -0.0), False),
    (op("eq", [], {}), False),
    (op("eq", [1], [1, 2]), False),
    (op("ne", None, False), True),
    ([op(name, 1, 1) for name in ("lt", "lte", "gt", "gte")], [False, True, False, True]),
    ([op(name, 1, 1.5) for name in ("lt", "lte", "gt", "gte")], [True, True, False, False]),
    ([op("add", 0.5, 1.5), op("subtract", 1, 3), op("add", 2**53, 1)], [2, -2, 2**53]),
    ([op("and", False, MISSING), op("and", True, True), op("and", True, False)], [False, True, False]),
    ([op("or", True, MISSING), op("or", False, False), op("not", False)], [True, False, True]),
    ([op("length", "é😀"), op("length", [0]), op("isEmpty", []), op("isEmpty", [0])], [3, 1, True, False]),
    (
        [op("first", [1, 2]), op("dropFirst", [1, 2]), op("dropFirst", []), op("at", [1, 2], 1)],
        [1, [2], [], 2],
    ),
    ([op("append", [1], [2]), op("concat", [1], [2])], [[1, [2]], [1, 2]]),
    (op("merge", {"a": {"x": 1}, "b": 1}, {"a": {"y": 2}}), {"a": {"y": 2}, "b": 1}),
    ({"$literal": MISSING}, MISSING),
    ("__import__('os').getpid()", "__import__('os').getpid()"),
    (
        [ref("input.list.1"), ref("input.list.length"), ref("input.map.length"), ref("input.map.0")],
        [20, 2, "own", "zero"],
    ),
    (
        [ref(f"input.{path}", "none") for path in ("list.00", "list.2", "list.-1", "text.length", "text.0")],
        ["none"] * 5,
    ),
    ([ref("input.nothing", 1), ref("input.nothing.deeper", ref("config.n"))], [None, 7]),
    (
        each([[5, 6], [7]], [ref("index"), each(ref("item"), op("add", ref("item"), ref("index")))]),
        [[0, [5, 7]], [1, [7]]],
    ),
]

ERRORS = [
    (MISSING, 'no value at "input.missing"'),
    (op("add", True, 1), "must give a number, and gave a boolean"),
    (op("lt", "a", "b"), "must give a number, and gave a string"),
    (op("add", 1e308, 1e308), "too large"),
    (op("and", True, 1), "must give a boolean"),
    (op("not", None), "gave null"),
    (op("isEmpty", ""), "must give an array"),
    (op("length", {}), "a string or an array"),
    (op("first", []), "is empty"),
    (op("at", [1], -1), "from 0 to 0"),
    (op("at", [1, 2], 0.5), "whole number"),
    (op("merge", {}, []), "must give an object"),
    (each("abc", 1), "must give an array"),
]


def giving(expression):
    return agent(graph(leaf("a"), output=expression), config={"n": 7})


async def test_each_form_and_operator_gives_what_javascript_would():
    outputs = await run(giving([expression for expression, _ in VALUES]), INPUT)
    # As text, because in Python True is 1 and 2.0 is 2.
    assert list(map(json.dumps, outputs)) == [json.dumps(value) for _, value in VALUES]


async def test_nothing_is_coerced_and_an_error_names_its_place():
    for expression, says in ERRORS:
        with pytest.raises(AgentFileError, match=says) as caught:
            await run(giving({"x": expression}), INPUT)
        (fault,) = caught.value.diagnostics
        assert fault.code == "INVALID_VALUE" and fault.path.startswith("/graphs/main/output/x")


async def test_changing_an_output_changes_nothing_in_the_file():
    file = load(agent(graph(leaf("a"), output=[ref("config"), {"$literal": []}]), config=[]))
    async with open_agent_file(file, workers={"test": worker()}) as opened:
        for part in await opened.run():
            part.append(1)
        assert await opened.run() == [[], []]


@pytest.mark.parametrize("finish", [lambda value: value, lambda value: op("eq", value, value)])
async def test_an_expression_that_multiplies_is_cut_short(finish, monkeypatch):
    monkeypatch.setattr("ditto_trio.agentfiles._operators.MAX_EFFORT", 10_000)
    nested, shared = 0, [0]
    for _ in range(12):
        nested, shared = each(list(range(10)), nested), each(shared, [ref("item")] * 10)
    for expression in (nested, shared):
        with pytest.raises(AgentFileError, match="handles more than 10,000 values"):
            await run(giving(finish(expression)))


@pytest.mark.parametrize(
    ("expression", "code", "at"),
    [
        ({"$eval": "1"}, "INVALID_EXPRESSION", "/$eval"),
        (op("multiply", 1, 2), "INVALID_EXPRESSION", "/$op"),
        (op("not"), "INVALID_EXPRESSION", "/args"),
        ({"$op": "not"}, "INVALID_EXPRESSION", "/args"),
        ({"$ref": "input", "other": 1}, "UNKNOWN_FIELD", "/other"),
        ({"$map": {"items": []}}, "INVALID_VALUE", "/$map/value"),
        (each(ref("item"), 1), "INVALID_REFERENCE", "/$map/items/$ref"),
        *[
            (ref(path), "INVALID_REFERENCE", "/$ref")
            for path in ("state", "nodes", "nodes.b", "input..a", "input.a\n", "input.constructor", 1)
        ],
    ],
)
def test_a_wrong_expression_is_refused_before_any_run(expression, code, at):
    assert faults(giving(expression)) == [(code, f"/graphs/main/output{at}")]
