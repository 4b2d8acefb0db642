"""Random programs, as JSON, so that a part of one can travel to a remote worker.

A plan is `[method, ...]`, with graphs at its leaves. A graph is a list of jobs, each of which says where it
runs, with what options, and what its handler does. A job may hold a plan of its own.
"""

import math
from dataclasses import dataclass

# Where each place's handlers can call. "HASTY" is remote, and its caller does not wait for a stop's word.
REMOTE = ("IPC", "HTTP", "NATS", "HASTY")
REACH = {"NEAR": ("NEAR", "NEAR", *REMOTE), **{place: (place, "DEEP") for place in REMOTE}, "DEEP": ("DEEP",)}

ENDINGS = ["return"] * 20 + ["raise", "fail once", "fail once", "failed result", "doubt"]
ON_CANCEL = ["unwind"] * 4 + ["clean up", "clean up", "raise", "finish"]
TROUBLES = ["cancel", "cancel", "stop", "stop soon", "stop now", "close", "close now"]
ENOUGH = 1000  # seconds; JSON has no infinity


@dataclass
class Scenario:
    plan: list
    options: dict
    troubles: list  # of (how many things handlers have done by then, what happens)
    buffer: int | None  # of the stream that watches it, if one does
    native: bool  # whether a cancel is asyncio's own


def draw_scenario(rng):
    return Scenario(
        plan=draw_plan(rng, "NEAR", depth=2) if rng.random() < 0.6 else draw_graph(rng, "NEAR", depth=2),
        options={
            "cancel_grace": rng.choice([0, 0, 0.002, math.inf]),
            "error_grace": rng.choice([0, 0.002, math.inf, math.inf]),
            "concurrency": rng.choice([None, None, 1, 2]),
            "wait_for_worker": rng.choice([0, ENOUGH, ENOUGH]),
        },
        troubles=sorted(
            (rng.randint(0, rng.choice([6, 24])), rng.choice(TROUBLES))
            for _ in range(rng.choice([0, 1, 1, 2]))
        ),
        buffer=rng.choice([None, None, 1, 64]),
        native=rng.random() < 0.5,
    )


def draw_plan(rng, home, depth):
    method = rng.choice(["graph", "graph", "in turn", "gather", "race", "timeout", "catch", "plan"])
    if method == "graph" or depth <= 0:
        return draw_graph(rng, home, depth)
    count = 2 if method in ("in turn", "gather", "race") else 1
    return [method, *(draw_plan(rng, home, depth - 1) for _ in range(count))]


def draw_graph(rng, home, depth, places=None):
    size = rng.randint(1 + depth, 3 + 2 * depth)
    return [
        "graph",
        *(draw_job(rng, rng.choice(places or REACH[home]), index, depth) for index in range(size)),
    ]


def draw_job(rng, place, index, depth):
    job = {
        "place": place,
        "node": f"{place}.DO",
        "needs": rng.sample(range(index), rng.randint(0, min(index, 2))),
        "skip": rng.random() < 0.04,
        "attempts": rng.choice([1, 1, 2, 3]),
        "idempotent": rng.random() < 0.5,
        "timeout": rng.choice([None] * 8 + [0.002, 0.01]),
        "grace": rng.choice([None] * 4 + [0, 0.002, ENOUGH]),
        "reports": rng.choice([0, 0, 1, 3]),
        "sleep": rng.choice([0, 0, 0.001, 0.004]),
        "ending": rng.choice(ENDINGS),
        "on_cancel": rng.choice(ON_CANCEL),
    }
    kind = rng.random()
    if depth > 0 and kind < 0.25:
        how = rng.choice(["run", "invoke", "plan"])
        inner = {
            "run": lambda: draw_graph(rng, place, depth - 1, places=[place]),
            "invoke": lambda: draw_job(rng, rng.choice(REACH[place]), 0, depth - 1),
            "plan": lambda: draw_plan(rng, place, depth - 1),
        }[how]()
        job["inner"] = [how, inner]
    elif kind > 0.9:  # a worker with one slot. Such a job calls nothing, or it could wait for itself.
        job["node"] = f"{place}.NARROW"
    return job


def parts_of(value):
    """Give every list and dict in a plan or a job."""
    if isinstance(value, list | dict):
        yield value
        for each in value.values() if isinstance(value, dict) else value:
            yield from parts_of(each)


def jobs_in(value):
    return [part for part in parts_of(value) if isinstance(part, dict)]
