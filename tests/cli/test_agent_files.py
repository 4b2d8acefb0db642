import io
import json
import shutil
import sys
from pathlib import Path

import pytest

from ditto_trio.cli import main
from tests.support.agent_files import agent, call, graph, leaf, ref, repeat, when

WORKERS = """
import os, signal
from contextlib import asynccontextmanager
from ditto_trio import SandboxPolicy, create_interaction_worker, create_runtime_services, define_worker
from ditto_trio.workers.interaction import tool

@tool
async def shout(text: str) -> str:
    '''Shout.'''
    return text.upper()

async def terminate(input, ctx):
    os.kill(os.getpid(), signal.SIGTERM)
    return "finished"

@asynccontextmanager
async def tools():
    yield {"mine": create_interaction_worker(tools=[shout])}

profiles = {"loud": create_runtime_services(sandbox=SandboxPolicy(tools=["shout"]))}
stopping = {"own": define_worker("OWN", nodes={"OWN.TERMINATE": terminate})}
"""


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("agent_file_workers.py").write_text(WORKERS)
    shutil.copy(Path(__file__).parents[1] / "agentfiles/inbox-v1.json", "agent.json")

    def command(name, *arguments, definition=None):
        if definition:
            Path("agent.json").write_text(json.dumps(definition))
        return main([name, "agent.json", *arguments]), *capsys.readouterr()

    return command


def test_run_prints_the_output_and_memory_outlives_the_command(command, monkeypatch):
    status, out, err = command(
        "run", "--input", json.dumps({"letters": list("abcde")}), "--timeline", "t.html"
    )
    assert (status, json.loads(out), err) == (0, {"note": "Zoë's letters", "unread": ["e"]}, "")
    assert "read/take#0.0.0" in Path("t.html").read_text("utf-8")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b'{"letters": ["f", "g", "h", "i"]}')))
    assert json.loads(command("run", "--input", "-", "--backend", "asyncio")[1])["unread"] == ["i"]


def test_run_reads_ditto_yaml_and_writes_the_timeline_of_a_failure(command):
    Path("ditto.yaml").write_text("workers: {context: {policy: {maxItems: 1}}}")
    status, out, err = command(
        "run", "--input", json.dumps({"letters": list("abcdef")}), "--timeline", "t.html"
    )
    assert (status, out) == (1, "") and "max_items, which is 1" in err and Path("t.html").exists()


def test_run_takes_your_workers_and_profiles_and_delivers_output_beside_its_own(command, monkeypatch):
    request = {"call": {"id": "1", "name": "shout", "arguments": {"text": "hi"}}}
    shouts = [leaf(id, type="INTERACTION.ACT.TOOL", input=request) for id in "ab"]
    both = graph(*shouts, output=[ref("nodes.a.content"), ref("nodes.b.content")])
    deployment = {"workers": [{"id": "w", "use": "mine", "services": "loud"}]}
    given = "--workers", "agent_file_workers:tools", "--services", "agent_file_workers:profiles"
    assert json.loads(command("run", *given, definition=agent(both, deployment=deployment))[1]) == [
        "HI",
        "HI",
    ]
    monkeypatch.setenv("DITTO_SHARED_SANDBOX_ALLOW_TOOLS", "shout")
    assert json.loads(command("run", *given, definition=agent(both))[1]) == ["HI", "HI"]

    message = {"deliveryId": "1", "message": {"role": "assistant", "content": "Done\x1b[2J"}}
    saying = graph(leaf("say", type="INTERACTION.OUTPUT", input=message), output=ref("nodes.say.status"))
    assert command("run", definition=agent(saying)) == (0, '"accepted"\n', "Done\\x1b[2J\n")
    assert not Path("ditto-memory.db").exists()


def test_sigterm_stops_a_run_and_the_same_command_resumes_it(command):
    steps = graph(leaf("a", type="OWN.TERMINATE"), leaf("b", "a", type="CONTEXT.LOAD", input={"sources": []}))
    arguments = "--workers", "agent_file_workers:stopping", "--checkpoint", "runs.db"
    status, out, err = command("run", *arguments, definition=agent(steps))
    assert (status, out) == (1, "") and "stopped" in err
    assert json.loads(command("run", *arguments)[1]) == {"a": "finished", "b": {"items": []}}


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["--input", "Hello"], "needs quotes"),
        (["--input", "NaN"], "not JSON"),
        (["--run-id", "r"], "goes with --checkpoint"),
        (["--timeline", "agent.json"], "would overwrite"),
        (["--timeline", "no/such.html"], "folder that exists"),
        (["--workers", "agent_file_workers:shout"], "must be a mapping"),
        (
            [],
            '/nodes/0/input/memories/$map/items: There is no value at "input.letters"',
        ),
    ],
)
def test_run_names_what_is_wrong(command, arguments, says):
    status, out, err = command("run", *arguments)
    assert (status, out) == (1, "") and says in err


def test_check_lists_every_fault_on_a_line_of_its_own(command):
    assert command("check") == (0, "agent.json is valid.\n", "")
    status, out, err = command("check", definition=agent(graph(leaf("load", "lode"), **{"x\ny": 1})))
    assert (status, err) == (1, "ditto-trio: agent.json: 2 faults.\n")
    assert out.splitlines() == [
        'UNKNOWN_FIELD at /graphs/main/x\\ny: There is no field "x\\ny". '
        "The fields here are nodes, output, conditions, loops.",
        'UNKNOWN_NODE at /graphs/main/nodes/0/dependsOn/0: There is no node "lode". Did you mean "load"?',
    ]


def test_check_draws_the_file_as_it_is_written(command):
    first = graph(
        leaf("end"), call("c", "g", "end"), conditions=[when("end", "c", True)], loops=[repeat("end", "c", 9)]
    )
    step = {"graph": "main", "input": 1, "transitions": [{"when": True, "next": "go"}, {"end": "done"}]}
    loop = {"entry": "go", "maxIterations": 2, "state": {}, "steps": {"go": step}}
    _, out, _ = command(
        "check", "--mermaid", definition=agent(first, graphs={"g": graph(leaf("x"))}, loop=loop)
    )
    lines = [line.strip() for line in out.splitlines()]
    assert lines[:4] == [
        "flowchart LR",
        'subgraph g0["main"]',
        'g0n0["end<br>TEST.ECHO"]',
        'g0n1[["c<br>g"]]',
    ]
    edges = {
        'g0n0 -->|"if"| g0n1',
        'g0n1 ==>|"9 rounds"| g0n0',
        "g0n1 -.- g1",
        's0 --> e0(["done"])',
        "s0 -.- g0",
    }
    assert edges <= set(lines)
