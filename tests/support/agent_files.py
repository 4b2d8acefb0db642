"""Short ways to write and run agent files."""

import json

import pytest

from ditto_trio import create_context_worker, define_worker
from ditto_trio.agentfiles import AgentFile, AgentFileError, open_agent_file


def ref(path, *default):
    return {"$ref": path, "default": default[0]} if default else {"$ref": path}


def op(name, *args):
    return {"$op": name, "args": list(args)}


def each(items, value):
    return {"$map": {"items": items, "value": value}}


def leaf(id, *after, input=None, type="TEST.ECHO", **more):
    return {"id": id, "type": type, "dependsOn": list(after), "input": input, **more}


def count(id, *after, **more):
    """A leaf that gives 1, 2, 3 and so on, each time that it runs."""
    return leaf(id, *after, input=id, type="TEST.COUNT", **more)


def call(id, graph, *after, input=None):
    return {"id": id, "kind": "subgraph", "graph": graph, "dependsOn": list(after), "input": input}


def when(source, target, test):
    return {"from": source, "to": target, "when": test}


def repeat(entry, end, rounds, **until):
    return {"entry": entry, "end": end, "maxIterations": rounds, **until}


def graph(*nodes, **more):
    return {"nodes": list(nodes), **more}


def agent(main, *, graphs=None, **more):
    return {"version": 1, "id": "test", "graphs": {"main": main, **(graphs or {})}, **more}


def load(definition):
    return AgentFile(definition if isinstance(definition, bytes) else json.dumps(definition).encode())


def diagnostics(definition):
    with pytest.raises(AgentFileError) as caught:
        load(definition)
    return caught.value.diagnostics


def faults(definition):
    return [(fault.code, fault.path) for fault in diagnostics(definition)]


def worker(log=None):
    """Give a worker that notes the id of each step that it runs."""
    log, counts = [] if log is None else log, {}

    async def echo(input, ctx):
        log.append(ctx.execution.node_id)
        return input

    async def counter(name, ctx):
        counts[name] = counts.get(name, 0) + 1
        return await echo(counts[name], ctx)

    return define_worker("TEST", nodes={"TEST.ECHO": echo, "TEST.COUNT": counter})


async def run(definition, input=None, log=None, **options):
    async with open_agent_file(load(definition), workers={"test": worker(log)}) as opened:
        return await opened.run(input, **options)


served = {"far": create_context_worker()}
