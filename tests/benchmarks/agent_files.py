"""The cost of compiling an agent file at ten times the size, and of refusing one that is past a limit."""

import json
import resource
import sys
import time

from ditto_trio.agentfiles import AgentFile, AgentFileError
from tests.support.agent_files import agent, call, graph, leaf, ref, repeat

from .adapters import in_fresh_process, print_table

SMALL = 900  # ten times this is as much as the limit on JSON values allows


def chain(size):
    return [leaf("n0"), *(leaf(f"n{n}", f"n{n - 1}", input=ref(f"nodes.n{n - 1}")) for n in range(1, size))]


def flat(size):
    return [leaf(f"n{n}") for n in range(size)]


def doubling(levels):
    graphs = {f"g{n}": graph(call("a", f"g{n + 1}"), call("b", f"g{n + 1}")) for n in range(levels)}
    return agent(graph(call("a", "g0")), graphs=graphs | {f"g{levels}": graph(leaf("a"))})


SHAPES = {
    "chain": lambda size: agent(graph(*chain(size))),
    "fan-in": lambda size: agent(graph(*flat(size), leaf("all", *(f"n{n}" for n in range(size))))),
    "one wide subgraph after another": lambda size: agent(
        graph(call("a", "g"), call("b", "g", "a")), graphs={"g": graph(*flat(size // 2))}
    ),
    "one loop of many rounds": lambda size: agent(graph(*chain(3), loops=[repeat("n0", "n2", size // 3)])),
    "many small loops": lambda size: agent(
        graph(*chain(size), loops=[repeat(f"n{n}", f"n{n + 2}", 2) for n in range(0, size, 3)])
    ),
}
TOO_LARGE = {
    "16 MB of values": lambda: b"[" + b"[]," * 5_000_000 + b"0]",
    "100,000 levels": lambda: b"[" * 100_000,
    "subgraphs that double 30 times": lambda: doubling(30),
    "a loop of a billion rounds": lambda: agent(graph(leaf("a"), loops=[repeat("a", "a", 10**9)])),
    "20,001 leaves, written out": lambda: agent(
        graph(*({"id": f"n{n}", "type": "A.B", "input": 0} for n in range(20_001)))
    ),
    "9,000 nodes, three times": lambda: agent(graph(*chain(9000), loops=[repeat("n0", "n8999", 3)])),
    "3,000 loops inside each other": lambda: agent(
        graph(*chain(3000), loops=[repeat("n0", f"n{n}", 2) for n in range(3000)])
    ),
}


def microseconds_per_node(shape, size):
    source, times = json.dumps(SHAPES[shape](size)).encode(), []
    for _ in range(3):
        start = time.process_time()
        AgentFile(source).graph()
        times.append(time.process_time() - start)
    return min(times) / size * 1e6


def refusal(case):
    made = TOO_LARGE[case]()
    source, start = made if isinstance(made, bytes) else json.dumps(made).encode(), time.process_time()
    try:
        AgentFile(source)
    except AgentFileError as error:
        megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
        return [error.code, f"{(time.process_time() - start) * 1e3:.0f}", megabytes]
    sys.exit(f"{case} was accepted.")


def main():
    # First, because a child's peak memory starts at its parent's.
    refusals = [[case, *in_fresh_process(__spec__.name, case)] for case in TOO_LARGE]
    rows = []
    for shape in SHAPES:
        small, large = (microseconds_per_node(shape, size) for size in (SMALL, 10 * SMALL))
        rows.append([shape, f"{small:.0f} → {large:.0f} ({large / small:.1f}x)"])
    print_table([f"{SMALL} and {10 * SMALL:,} nodes", "µs of CPU per node"], rows)
    print_table(["Refusing", "code", "ms of CPU", "MB of the whole process"], refusals)


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(refusal(sys.argv[1])))
    else:
        main()
