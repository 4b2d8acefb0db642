"""A model lays out the work as data. The program checks it, and runs it as a graph."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Literal

import anyio

from ditto_trio import Agent, Graph, GraphError, Runtime, WorkerContext, define_worker
from ditto_trio.testing import ScriptedProvider


@dataclass
class Task:
    id: str
    node: Literal["TRIP.SEARCH", "TRIP.COMPARE"]  # all that the model may choose from
    topic: str
    after: list[str]


@dataclass
class Outline:
    tasks: list[Task]


async def search(input: tuple[str, list[str]], ctx: WorkerContext) -> str:
    return {"train": "the train takes 3 h", "bus": "the bus takes 5 h"}[input[0]]


async def compare(input: tuple[str, list[str]], ctx: WorkerContext) -> str:
    topic, findings = input
    return f"By {topic}: {', and '.join(findings)}."


def bind(task: Task, _: None, earlier: Mapping[str, str]) -> tuple[str, list[str]]:
    return task.topic, [earlier[id] for id in task.after]


def graph_of(outline: Outline) -> Graph[None]:
    graph = Graph[None]("trip")
    for task in outline.tasks:
        graph = graph.node(task.id, task.node, task.after, partial(bind, task))
    return graph


def check(outline: Outline) -> None:
    """Send a plan that is too long, or is no graph, back to the model before any of it runs."""
    if not 1 <= len(outline.tasks) <= 5:
        raise ValueError("Use one to five tasks.")
    try:
        graph_of(outline)
    except GraphError as error:
        print(f"sent back a plan of {len(outline.tasks)} tasks")
        raise ValueError(str(error)) from error


train, bus = Task("train", "TRIP.SEARCH", "train", []), Task("bus", "TRIP.SEARCH", "bus", [])
verdict = Task("verdict", "TRIP.COMPARE", "time", ["train", "bus"])
# The script stands in for a model, which forgets a task at first.
script = ScriptedProvider(Outline([train, verdict]), Outline([train, bus, verdict]))
planner = Agent(script, instructions="Split the request into tasks.", output_type=Outline, check_output=check)


async def main() -> None:
    outline = (await planner.run("Is the train or the bus to Lyon quicker?")).output
    trip = define_worker("TRIP", nodes={"TRIP.SEARCH": search, "TRIP.COMPARE": compare})
    async with Runtime(workers=[trip]) as runtime:
        results = await runtime.run(graph_of(outline), None)  # the two searches run side by side
    print(results[outline.tasks[-1].id])


if __name__ == "__main__":
    anyio.run(main, backend="trio")
