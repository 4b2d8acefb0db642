"""Random files give what a plain interpreter gives, which repeats loops where the compiler unrolls them."""

import random
from collections import Counter

import pytest

from ditto_trio import define_worker
from ditto_trio.agentfiles import AgentFileError, open_agent_file
from tests.support.agent_files import agent, call, graph, leaf, load, op, ref, repeat, when

pytestmark = pytest.mark.anyio

SKIPPED = "skipped"


def random_graph(rng, callees):
    nodes, conditions = [], []
    for number in range(rng.randint(1, 5)):
        id, after = f"n{number}", [node["id"] for node in nodes if rng.random() < 0.6]
        input = [ref(f"nodes.{each}") for each in after]
        is_call = callees and rng.random() < 0.3
        nodes.append(call(id, rng.choice(callees), *after) if is_call else leaf(id, *after, input=input))
        conditions += [when(each, id, op("ne", ref("result"), None)) for each in after if rng.random() < 0.3]
    ranges = [sorted(rng.choices([node["id"] for node in nodes], k=2)) for _ in range(rng.randint(0, 2))]
    until = [{}, {"until": op("eq", ref("result"), None)}]
    loops = [repeat(*ends, rng.randint(1, 3), **rng.choice(until)) for ends in ranges]
    output = {node["id"]: ref(f"nodes.{node['id']}", SKIPPED) for node in nodes}
    return graph(*nodes, conditions=conditions, loops=loops, output=output)


def answer(calls, path, input):
    calls[path] += 1
    return None if (calls[path] + int(path[-1])) % 3 == 0 else [calls[path], input]


def interpret(graphs, name, prefix, calls):
    this, values = graphs[name], {}
    nodes = {node["id"]: node for node in this["nodes"]}

    def upstream(id):
        return {id}.union(*map(upstream, nodes[id]["dependsOn"]))

    loops = [
        ({id for id in upstream(loop["end"]) if loop["entry"] in upstream(id)}, loop)
        for loop in this["loops"]
    ]

    def settle(id, loops):
        if id in values:
            return
        around = [each for each in loops if id in each[0]]
        members, loop = max(around, key=lambda each: len(each[0]), default=({id}, None))
        for each in {each for member in members for each in nodes[member]["dependsOn"]} - members:
            settle(each, loops)
        if loop is None:
            values[id] = value_of(nodes[id])
            return
        for _ in range(loop["maxIterations"]):
            for member in members:
                values.pop(member, None)
            for member in members:
                settle(member, [each for each in loops if each[0] < members])
            if "until" in loop and values[loop["end"]] is None:
                break

    def value_of(node):
        inputs = [values[each] for each in node["dependsOn"]]
        tested = [values[each["from"]] for each in this["conditions"] if each["to"] == node["id"]]
        if SKIPPED in inputs or None in tested:
            return SKIPPED
        if "graph" in node:
            return interpret(graphs, node["graph"], f"{prefix}{node['id']}/", calls)
        return answer(calls, prefix + node["id"], inputs)

    for id in nodes:
        settle(id, loops)
    return values


async def test_unrolling_changes_neither_the_output_nor_how_often_each_leaf_runs():
    async def handle(input, ctx):
        return answer(calls, ctx.execution.node_id.partition("#")[0], input)

    workers, compared = {"test": define_worker("TEST", nodes={"TEST.ECHO": handle})}, 0
    for seed in range(200):
        rng, calls, expected_calls = random.Random(seed), Counter(), Counter()
        graphs = {"low": random_graph(rng, []), "high": random_graph(rng, ["low"])}
        definition = agent(random_graph(rng, list(graphs)), graphs=graphs)
        try:
            file = load(definition)
        except AgentFileError as error:
            assert all("/loops/" in fault.path for fault in error.diagnostics), seed
            continue
        async with open_agent_file(file, workers=workers) as opened:
            assert await opened.run() == interpret(definition["graphs"], "main", "", expected_calls), seed
        assert calls == expected_calls, seed
        compared += 1
    assert compared > 50
