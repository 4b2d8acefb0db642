"""Steps in sequence, and the same graph once for each item of a batch."""

import anyio

from ditto_trio import START, Graph, Loop, NodeType, Runtime, Step, WorkerContext, define_worker

TIDY = NodeType("TEXT.TIDY", str, str)
COUNT = NodeType("TEXT.COUNT", str, int)


async def tidy_text(text: str, ctx: WorkerContext) -> str:
    return " ".join(text.split())


async def count_words(text: str, ctx: WorkerContext) -> int:
    return len(text.split(" "))


texts = define_worker("TEXT", nodes={TIDY: tidy_text, COUNT: count_words})

tidy, count = Step("tidy", TIDY), Step("count", COUNT)
measure = Graph[str]("measure").step(tidy, START, lambda text: text).step(count, tidy, lambda _, text: text)


async def main() -> None:
    batch = ["one", " two  words ", "and\tthree more"]
    each = Loop[list[int]](
        graph=measure,
        bind=lambda counts: batch[len(counts)],
        update=lambda counts, results: [*counts, results[count]],
        done=lambda counts, _: len(counts) == len(batch),
        max_iterations=len(batch),
    )
    async with Runtime(workers=[texts]) as runtime:
        print(dict(await runtime.run(measure, "  hello   world ")))
        print(await runtime.loop(each, []))


if __name__ == "__main__":
    anyio.run(main, backend="trio")
