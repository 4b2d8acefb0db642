"""The cost of a step at ten times the size, of building a graph, and of importing the package."""

import json
import os
import subprocess
import sys
import time
from statistics import median

from ditto_trio import Graph

from .adapters import Ditto, in_fresh_process, print_table
from .crowds import CROWDS, cost_in_crowd
from .steps import cost_per_step

ROUNDS = 3
# The shape, the smaller size, and whether it is the number of replicas that grows.
CASES = {
    "chain of 10,000 and 100,000": ("chain", 10_000, False),
    "fan-out of 10,000 and 100,000": ("fan", 10_000, False),
    "1,000 and 10,000 concurrent runs": ("concurrent", 1000, False),
    "100 and 1,000 replicas": ("chain", 100, True),
}


def one(backend, case, factor):
    if case in CROWDS:
        return cost_in_crowd(backend, case, int(factor))
    shape, size, of_replicas = CASES[case]
    adapter = Ditto(backend)
    if of_replicas:
        adapter.replicas = size * int(factor)
    return cost_per_step(adapter, shape, 1000 if of_replicas else size * int(factor))


def seconds_to_build(steps):
    start, graph = time.perf_counter(), Graph().node("0", "BENCH.RUN", [], print)
    for index in range(1, steps):
        graph = graph.node(str(index), "BENCH.RUN", [str(index - 1)], print)
    return time.perf_counter() - start


def seconds_to_import(module):
    code = f"import time; start = time.perf_counter(); import {module}; print(time.perf_counter() - start)"
    # With bytecode on disk, as after `pip install`. The median leaves out the run that writes it.
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}
    return float(subprocess.check_output([sys.executable, "-c", code], env=environment))


def main():
    rows = []
    for case in [*CASES, *CROWDS]:
        rows.append([case])
        for backend in ("trio", "asyncio"):
            small, large = (
                median(in_fresh_process(__spec__.name, backend, case, factor) for _ in range(ROUNDS))
                for factor in ("1", "10")
            )
            rows[-1].append(f"{small:.1f} → {large:.1f} ({large / small:.1f}x)")
    print_table(["µs of CPU per step", "trio", "asyncio"], rows)
    print(
        f"Building a chain of 10,000 steps: {median(seconds_to_build(10_000) for _ in range(5)) * 1e3:.0f} ms"
    )
    for module in ("ditto_trio", "asyncio", "trio"):
        print(f"import {module}: {median(seconds_to_import(module) for _ in range(21)) * 1e3:.0f} ms")


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(one(*sys.argv[1:])))
    else:
        main()
