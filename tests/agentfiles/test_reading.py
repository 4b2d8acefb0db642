import copy
import json
import tracemalloc
from pathlib import Path

import anyio
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ditto_trio import LoopLimitError
from ditto_trio.agentfiles import AgentFileError, load_agent_file
from tests.support.agent_files import (
    agent,
    call,
    diagnostics,
    each,
    faults,
    graph,
    leaf,
    load,
    op,
    ref,
    repeat,
    run,
    when,
)

TEXT = Path(__file__).with_name("inbox-v1.json").read_text("utf-8")
ONE = graph(leaf("a"))
CHAIN = leaf("a"), leaf("b", "a"), leaf("c", "b")
MAIN = "/graphs/main"


def looping(*transitions, **more):
    step = {"graph": "main", "input": ref("state"), "assign": {"n": 1}, "transitions": list(transitions)}
    return {"entry": "s", "maxIterations": 3, "state": {}, "steps": {"s": step}} | more


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_and_crlf_change_nothing(encoding):
    saved = load(("\n" + TEXT).replace("\n", "\r\n").encode(encoding))
    assert saved.render_mermaid() == load(TEXT.encode()).render_mermaid()


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("old", "new", "says"),
    [
        ('"inbox",', '"inbox", // mine', "comment on line 3"),
        ('"config"', '/* "a", [ */ "config"', "comment on line 4"),
        ('"atOnce": 2', '"atOnce": 2,\n\n', "trailing comma on line 4"),
        ('["file"]', '["file", ]', "trailing comma on line 21"),
        (
            '"atOnce": 2',
            '"atOnce": 2,\n"at\\u004fnce": 3',
            'at /config/atOnce: The key "atOnce" on line 5 is repeated',
        ),
        ('"id": "read"', '"id": "x", "id": "read"', "at /graphs/main/nodes/1/id: .* line 21"),
        ('"version"', "```", "code fence on line 2"),
        ('"inbox"', "'inbox'", "not JSON.* line 3, column 9"),
        ('"atOnce": 2', '"atOnce": NaN', "/config/atOnce: .*not finite"),
        ('"atOnce": 2', '"atOnce": ' + "9" * 5000, "not finite"),
        ('"atOnce": 2', '"__proto__": 2', "/config/__proto__: .*reserved"),
    ],
    ids=lambda value: value[:20],
)
def test_what_json_does_not_allow_is_refused_with_its_line(old, new, says, newline):
    with pytest.raises(AgentFileError, match=says):
        load(TEXT.replace(old, new).replace("\n", newline).encode())


def test_a_file_that_cannot_be_read_as_text_says_why(tmp_path):
    assert "line 35 is not UTF-8" in diagnostics(TEXT.encode("cp1252"))[0].message
    assert diagnostics(b" \n")[0].message == "The file is empty."
    with pytest.raises(AgentFileError, match="No such file"):
        load_agent_file(tmp_path / "agent.json")


def test_every_fault_is_reported_at_once_and_only_once():
    main = graph(
        leaf("a", dependson=[]),
        leaf("a", type="ECHO"),
        leaf("b", "ghost", input=[ref("nodes.ghost"), ref("nodes.a")]),
        call("c", "mian"),
        leaf("d", "d"),
        {"id": "1st", "type": "A.B"},
    )
    found = diagnostics(agent(main, version=2, deployment={"bindings": {"main": {"c/x~": "w"}}}))
    assert [(fault.code, fault.path.removeprefix(f"{MAIN}/nodes"), fault.node_id) for fault in found] == [
        ("INVALID_VALUE", "/version", None),
        ("UNKNOWN_FIELD", "/0/dependson", "a"),
        ("INVALID_VALUE", "/1/type", "a"),
        ("DUPLICATE_NODE", "/1/id", "a"),
        ("UNKNOWN_NODE", "/2/dependsOn/0", "b"),
        ("INVALID_REFERENCE", "/2/input/1/$ref", "b"),
        ("UNKNOWN_GRAPH", "/3/graph", "c"),
        ("INVALID_VALUE", "/5/input", "1st"),
        ("INVALID_VALUE", "/5/id", "1st"),
        ("UNKNOWN_NODE", "/deployment/bindings/main/c~1x~0", None),
        ("CYCLIC_GRAPH", "/4/dependsOn", "d"),
    ]
    assert 'Did you mean "dependsOn"?' in found[1].message and 'Did you mean "main"?' in found[6].message


CROSSED = leaf("a"), leaf("b", "a", "x"), leaf("x"), leaf("y", "x", "a")
END = {"end": "done"}


@pytest.mark.parametrize(
    ("definition", "code", "path"),
    [
        ([], "INVALID_VALUE", ""),
        (agent(ONE, version=True), "INVALID_VALUE", "/version"),
        (agent(ONE) | {"graphs": {}}, "UNKNOWN_GRAPH", MAIN),
        (agent(graph()), "INVALID_VALUE", f"{MAIN}/nodes"),
        (agent(graph(leaf("a"), leaf("b", "a", "a"))), "INVALID_VALUE", f"{MAIN}/nodes/1/dependsOn/1"),
        (
            agent(graph(call("a", "g") | {"require": {}}), graphs={"g": ONE}),
            "UNKNOWN_FIELD",
            f"{MAIN}/nodes/0/require",
        ),
        (
            agent(graph(call("a", "g")), graphs={"g": graph(call("b", "main"))}),
            "CYCLIC_GRAPH",
            "/graphs/g/nodes/0/graph",
        ),
        (
            agent(graph(*CHAIN, conditions=[when("a", "c", True)])),
            "INVALID_REFERENCE",
            f"{MAIN}/conditions/0",
        ),
        (
            agent(graph(*CHAIN, conditions=[when("@input", "a", True)])),
            "INVALID_REFERENCE",
            f"{MAIN}/conditions/0",
        ),
        (
            agent(graph(*CHAIN, conditions=[when("a", "@output", True)], output=1)),
            "INVALID_REFERENCE",
            f"{MAIN}/conditions/0",
        ),
        (
            agent(graph(*CHAIN, conditions=[when("a", "b", True)] * 2)),
            "INVALID_VALUE",
            f"{MAIN}/conditions/1",
        ),
        (agent(graph(*CHAIN, loops=[repeat("c", "a", 2)])), "INVALID_VALUE", f"{MAIN}/loops/0"),
        (agent(graph(*CHAIN, loops=[repeat("a", "b", 0)])), "INVALID_VALUE", f"{MAIN}/loops/0/maxIterations"),
        (
            agent(graph(*CHAIN, loops=[repeat("a", "b", 2, until=ref("input"))])),
            "INVALID_REFERENCE",
            f"{MAIN}/loops/0/until/$ref",
        ),
        (
            agent(graph(*CHAIN, loops=[repeat("a", "b", 2), repeat("b", "c", 2)])),
            "INVALID_VALUE",
            f"{MAIN}/loops/1",
        ),
        (agent(graph(*CHAIN, loops=[repeat("a", "b", 2)] * 2)), "INVALID_VALUE", f"{MAIN}/loops/1"),
        (
            agent(graph(*CROSSED, loops=[repeat("a", "b", 2), repeat("x", "y", 2)])),
            "CYCLIC_GRAPH",
            f"{MAIN}/loops/0",
        ),
        (agent(ONE, entry="main", loop=looping(END)), "INVALID_VALUE", "/entry"),
        (agent(ONE, loop=looping(END, END)), "INVALID_VALUE", "/loop/steps/s/transitions/0/when"),
        (agent(ONE, loop=looping(END | {"when": True})), "INVALID_VALUE", "/loop/steps/s/transitions/0/when"),
        (agent(ONE, loop=looping(END | {"next": "s"})), "INVALID_VALUE", "/loop/steps/s/transitions/0"),
        (agent(ONE, loop=looping({"next": "t"})), "INVALID_REFERENCE", "/loop/steps/s/transitions/0/next"),
        (agent(ONE, loop=looping(END, state=ref("state"))), "INVALID_REFERENCE", "/loop/state/$ref"),
        (
            agent(ONE, deployment={"workers": [{"id": "w", "use": "u"}] * 2}),
            "INVALID_VALUE",
            "/deployment/workers/1/id",
        ),
        (
            agent(ONE, deployment={"workers": [], "bindings": {"main": {"a": "w"}}}),
            "WORKER_BINDING",
            "/deployment/bindings/main/a",
        ),
        (
            agent(ONE, deployment={"bindings": {"main": {"a#0.0.0": "w"}}}),
            "UNKNOWN_NODE",
            "/deployment/bindings/main/a#0.0.0",
        ),
    ],
)
def test_a_file_that_breaks_a_rule_is_refused_at_that_place(definition, code, path):
    assert faults(definition) == [(code, path)]


def tower(levels, width, bottom=ONE):
    """Each graph calls the next one `width` times."""
    names = ["main", *(f"g{level}" for level in range(levels))]
    graphs = {
        name: graph(*(call(f"c{n}", names[level + 1]) for n in range(width)))
        for level, name in enumerate(names[:-1])
    }
    return agent(None, graphs=graphs | {names[-1]: bottom})


def dense(size):
    return [leaf(f"n{n}", *(f"n{earlier}" for earlier in range(n))) for n in range(size)]


def with_config(text):
    return json.dumps(agent(graph(leaf("a")), config="CONFIG")).replace('"CONFIG"', text).encode()


@pytest.mark.parametrize(
    ("make", "says"),
    [
        (lambda: b" " * 2**24 + b"{}", "16 MiB"),
        (lambda: with_config("[" + "[]," * 2_000_000 + "0]"), "100,000 JSON values"),
        (lambda: with_config("[" * 100_000), "more than 64 deep"),
        (lambda: tower(30, 2), "20,000 leaves"),
        (lambda: tower(33, 1), "more than 32 deep"),
        (lambda: tower(1100, 1), "more than 32 deep"),
        (lambda: agent(graph(leaf("a"), loops=[repeat("a", "a", 10**300)])), "20,000 leaves"),
        (lambda: agent(graph(*CHAIN, loops=[repeat("a", end, 30) for end in "abc"])), "20,000 leaves"),
        (lambda: tower(1, 1, graph(leaf("a"), loops=[repeat("a", "a", 10_001)])), "20,000 leaves"),
        (lambda: agent(graph(*dense(100), loops=[repeat("n0", "n99", 150)])), "500,000 edges"),
        (
            lambda: agent(graph(leaf("a" * 100_000), loops=[repeat("a" * 100_000, "a" * 100_000, 9)])),
            "1,024 characters",
        ),
        (lambda: agent(graph(*[0] * 5000)), "stopped after 1000 faults"),
    ],
)
def test_a_file_past_a_limit_is_refused_without_being_built(make, says):
    definition = make()
    tracemalloc.start()
    try:
        assert says in diagnostics(definition)[-1].message
        assert tracemalloc.get_traced_memory()[1] < 50 * 2**20
    finally:
        tracemalloc.stop()


def test_a_file_at_the_limits_is_accepted():
    assert "c0/" * 32 + "a" in [step.id for step in load(tower(32, 1)).graph().steps]
    assert load(agent(graph(leaf("a"), loops=[repeat("a", "a", 20_000)]))).id == "test"
    assert load(with_config("[" * 63 + "0" + "]" * 63)).id == "test"


RICH = agent(
    graph(
        leaf(
            "a",
            input=each([1, 2], op("add", ref("item"), ref("config.n", 0))),
            require={"path": "0", "equals": 1},
        ),
        call("b", "g", "a", input=ref("nodes.a")),
        leaf("c", "b", input=ref("input")),
        conditions=[when("a", "b", op("not", op("isEmpty", ref("result")))), when("c", "@output", True)],
        loops=[repeat("a", "c", 2), repeat("b", "b", 2, until=False)],
        output={"c": ref("nodes.c"), "d": {"$literal": []}},
    ),
    graphs={"g": ONE},
    loop=looping({"when": False, "next": "s"}, END, output=ref("result")),
    deployment={"workers": [{"id": "w", "use": "test"}], "bindings": {"main": {"b/a": "w", "a#0.0.0": "w"}}},
)


def slots(value):
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from slots(value[key])


PARTS = [holder[key] for holder, key in slots(RICH)]
KEYS = sorted({key for _, key in slots(RICH) if isinstance(key, str)})
ODD = [None, True, -1, 0, 1.5, -0.0, 1e308, "", "\ud800", "@input", "main", "a/b", "#", [], {}, [[]], [{}]]


@settings(max_examples=300)
@given(st.randoms(use_true_random=True))
def test_whatever_is_done_to_a_file_only_our_own_errors_come_out(random):
    definition = copy.deepcopy(RICH)
    for _ in range(random.randint(1, 3)):
        holder, key = random.choice(list(slots(definition)))
        alike = [part for part in PARTS if type(part) is type(holder[key])]
        part = copy.deepcopy(random.choice(random.choice([PARTS, ODD, alike or ODD, alike or ODD])))
        action = random.random()
        if action < 0.15:
            del holder[key]
        else:
            holder[random.choice(KEYS) if action < 0.3 and isinstance(holder, dict) else key] = part
    try:
        padding = " " * random.choice([0, 60_000])  # a large file is measured before it is checked
        load((json.dumps(definition) + padding).encode()).render_mermaid()
        anyio.run(run, definition)
    except AgentFileError as error:
        assert error.diagnostics and str(error).encode()
    except LoopLimitError:
        pass


@settings(max_examples=200)
@given(
    st.integers(0, len(TEXT)),
    st.integers(0, 5),
    st.binary(max_size=3) | st.text('"\\[]{},:/-0e', max_size=4).map(str.encode),
)
def test_whatever_is_done_to_the_bytes_only_our_own_error_comes_out(start, length, patch):
    source = TEXT.encode()
    try:
        load(source[:start] + patch + source[start + length :]).graph()
    except AgentFileError as error:
        assert error.diagnostics and str(error).encode()
