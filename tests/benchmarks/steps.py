"""CPU per step, beside other graph runtimes. Also draws build/performance.png.

Each measurement has a process of its own, and rounds are interleaved, so that a noisy minute hits everyone
alike. Graphs are built before the timing. Each timed run is checked to have run every body.
"""

import gc
import json
import sys
import time
from functools import partial
from importlib.metadata import version
from pathlib import Path
from statistics import median

from .adapters import BareTasks, Ditto, in_fresh_process, print_table
from .peers import PEERS

ROUNDS = 5
OURS = {f"ditto_trio on {backend}": partial(Ditto, backend) for backend in ("trio", "asyncio")}
FLOORS = {f"bare tasks on {backend}": partial(BareTasks, backend) for backend in ("trio", "asyncio")}
RUNTIMES = {**OURS, **PEERS, **FLOORS}
PACKAGES = "anyio trio langgraph pydantic-graph haystack-ai burr llama-index-workflows"

WORKLOADS = {
    "chain of 100": ("chain", 100),
    "loop of 1,000": ("loop", 1000),
    "fan-out of 100": ("fan", 100),
    "fan-out of 1,000": ("fan", 1000),
    "1,000 concurrent runs": ("concurrent", 1000),
    "fan-out of 1,000 that wait": ("waiting fan", 1000),
}


def cost_per_step(adapter, shape, size):
    """Give the median microseconds of CPU, or None if the runtime cannot make the shape."""
    calls = 0

    async def body():
        nonlocal calls
        calls += 1
        if shape in ("concurrent", "waiting fan", "waiting map"):
            await adapter.sleep(0.010)

    async def measure():
        try:
            if shape == "loop":
                run = adapter.loop(size, body).run
            elif shape.endswith("fan"):
                run = adapter.branches([[body]] * size).run
            elif shape.endswith("map"):
                run = adapter.map(size, body).run
            else:
                run = adapter.chain([body] * (size if shape == "chain" else 5)).run
        except NotImplementedError:
            return None
        await run()  # to warm up
        if shape == "concurrent":
            run = partial(adapter.many, size, run)
        bodies = size * 5 if shape == "concurrent" else size
        steps = bodies + 2 * shape.endswith(("fan", "map"))  # the source and the join

        gc.collect()  # the collector stays on while timing
        samples, deadline = [], time.perf_counter() + 0.5
        while not samples or time.perf_counter() < deadline:
            calls_before, start = calls, time.process_time()
            await run()
            samples.append(time.process_time() - start)
            assert calls - calls_before == bodies
        return median(samples) * 1e6 / steps

    return adapter.main(measure)


def best_cost(name, shape, size):
    # A runtime that can fan out in two ways is given the cheaper one.
    has_map = hasattr(PEERS.get(name), "map")
    shapes = [shape, shape.replace("fan", "map")] if shape.endswith("fan") and has_map else [shape]
    costs = [in_fresh_process(__spec__.name, "--one", name, each, str(size)) for each in shapes]
    return min(cost for cost in costs if cost is not None)


def draw(costs):
    from matplotlib.figure import Figure

    names = [*OURS, *PEERS]
    figure = Figure(figsize=(11, 5.5), layout="constrained")
    for axes, workload in zip(figure.subplots(2, 3, sharey=True).flat, WORKLOADS, strict=True):
        values = [costs[name, workload] for name in reversed(names)]
        bars = axes.barh(names[::-1], values, color=["#9aa5b1"] * len(PEERS) + ["#1f6feb"] * len(OURS))
        axes.bar_label(bars, [f"{value:,.0f}" for value in values], padding=3, fontsize=9)
        axes.set(title=workload, xticks=[], xlim=(0, max(values) * 1.3))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel("Microseconds of CPU per step. Each panel has its own scale.", size=10)
    Path("build").mkdir(exist_ok=True)
    figure.savefig("build/performance.png", dpi=90)


def main():
    samples = {(name, workload): [] for workload in WORKLOADS for name in RUNTIMES}
    for _ in range(ROUNDS):
        for (name, workload), values in samples.items():
            values.append(best_cost(name, *WORKLOADS[workload]))
    costs = {key: median(values) for key, values in samples.items()}

    def lead(name, rivals):
        return [f"{min(costs[rival, w] for rival in rivals) / costs[name, w]:.1f}x" for w in WORKLOADS]

    print(f"Python {sys.version.split()[0]},", ", ".join(f"{p} {version(p)}" for p in PACKAGES.split()), "\n")
    rows = [[name, *(f"{costs[name, workload]:,.1f}" for workload in WORKLOADS)] for name in RUNTIMES]
    rows += [[f"{name} against the fastest peer", *lead(name, PEERS)] for name in OURS]
    rows += [[f"{name} against LangGraph", *lead(name, ["LangGraph"])] for name in OURS]
    print_table(["µs of CPU per step", *WORKLOADS], rows)
    draw(costs)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        name, shape, size = sys.argv[2:]
        print(json.dumps(cost_per_step(RUNTIMES[name](), shape, int(size))))
    else:
        main()
