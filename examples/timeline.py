"""See a run: a trip is planned, one branch fails, and the others drain.

    python examples/timeline.py [FOLDER]

Prints the record, and writes it to FOLDER as trip.json and as two pages. The model is scripted.
"""

import sys
from contextlib import suppress
from pathlib import Path

import anyio

from ditto_trio import Graph, Message, Retry, RunRecord, Runtime, Usage, create_infer_worker, define_worker
from ditto_trio.report import dump_record, render_timeline
from ditto_trio.testing import ScriptedProvider
from ditto_trio.workers import infer


class SoldOut(Exception):
    pass


async def search(seconds, ctx):
    await anyio.sleep(seconds)


async def forecast(_, ctx):
    await anyio.sleep(0.06)
    if ctx.resources:
        raise ctx.resources.pop()


async def reserve(what, ctx):
    await anyio.sleep({"flight": 0.42, "hotel": 0.17}[what])
    if what == "hotel":
        raise SoldOut("No room is left.")


def ask(question):
    return lambda city, _: infer.SampleInput(messages=[Message(role="user", content=f"{question} {city}.")])


research = (
    Graph("research")
    .node("read request", infer.SAMPLE, [], ask("Find the dates of my trip to"))
    .node("weather", "TRAVEL.FORECAST", ["read request"], lambda *_: None, retry=Retry(attempts=3))
    .node(
        "visa rules", "TRAVEL.SEARCH", ["read request"], lambda *_: 0.1, when=lambda city, _: city != "Oslo"
    )
)
book = (
    Graph("book")
    .node("find flights", "TRAVEL.SEARCH", [], lambda *_: 0.12)
    .node("reserve flight", "TRAVEL.RESERVE", ["find flights"], lambda *_: "flight")
    .node("find hotels", "TRAVEL.SEARCH", [], lambda *_: 0.16)
    .node("reserve hotel", "TRAVEL.RESERVE", ["find hotels"], lambda *_: "hotel")
    .node("write guide", infer.SAMPLE, [], ask("Write a guide to"))
    .node("compare tours", "TRAVEL.SEARCH", [], lambda *_: 30)
    .node("confirm", infer.SAMPLE, ["reserve flight", "reserve hotel"], ask("Confirm my trip to"))
)


async def plan_trip(plan, city):
    await plan.run(research, city)
    return await plan.run(book, city, error_grace=0.4)


async def main():
    model = ScriptedProvider(
        [0.11, "3 to 7 May.", Usage(input_tokens=184, output_tokens=28)],
        [0.45, "Start at the opera house.", Usage(input_tokens=402, output_tokens=871)],
    )
    travel = define_worker(
        "TRAVEL",
        nodes={"TRAVEL.SEARCH": search, "TRAVEL.FORECAST": forecast, "TRAVEL.RESERVE": reserve},
        resources=lambda: [ConnectionError("The weather service is busy.")],
    )
    record = RunRecord()
    workers = {"travel": travel, "model": create_infer_worker()}
    async with Runtime(workers=workers, providers={"scripted": model}) as runtime:
        with suppress(SoldOut):
            await runtime.plan(plan_trip, "Oslo", record=record)
    print(record)
    return record


if __name__ == "__main__":
    record = anyio.run(main, backend="trio")
    folder = Path(sys.argv[1] if sys.argv[1:] else ".")
    (folder / "trip.json").write_text(dump_record(record, payloads=True), encoding="utf-8")
    # Inputs, outputs and error messages may hold secrets, so only payloads=True puts them in a page.
    for name, payloads in [("trip-full.html", True), ("trip.html", False)]:
        page = render_timeline(record, title="Plan a trip", payloads=payloads)
        (folder / name).write_text(page, encoding="utf-8")
    print(f"Open {folder / 'trip-full.html'} in a browser. trip.html leaves out the payloads, for sharing.")
