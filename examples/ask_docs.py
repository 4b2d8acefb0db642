"""Answer a question from the Markdown, reStructuredText and text files in a folder.

    python examples/ask_docs.py docs "What happens to running steps when one fails?"

Workers do the steps, graphs say which step needs which, and a plan says which graph runs next.
"""

import argparse
import dataclasses
import math
import re
import signal
import sys
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path

import anyio

import ditto_trio as ditto
from ditto_trio import START, Graph, Message, NodeType, Plan, Step
from ditto_trio.workers import context, infer, memory

SUFFIXES = (".md", ".markdown", ".rst", ".txt")
FILES_AT_ONCE = 100
TOKEN_BUDGET = 800
INSTRUCTIONS = "Answer the question from the numbered passages alone, and cite those that you use, like [1]."

# Up to three headings in a row, Markdown's or underlined. Fenced code is matched only to pass over it.
HEADINGS = re.compile(r"^```(?s:.*?)^```|((?:^(?:#+ .{1,200}|.{1,200}\n[-=~^*]{3,})\n+){1,3})", re.M)
# Up to 1,000 characters, ending with the section, or else with a paragraph, a line or a word.
PASSAGE = re.compile(r"\S(?:.{0,999}\Z|.{200,999}(?=\n\n)|.{200,999}(?=\n)|.{200,999}(?= )|.{999})", re.S)

note = partial(print, file=sys.stderr)
skip = partial(note, "Skipped:")


def as_text(name: str) -> str:
    """File names and arguments may hold bytes that the locale could not decode, and JSON cannot."""
    return name.encode(errors="surrogateescape").decode(errors="replace")


# Two nodes of our own, beside the built-in ones. A handler is an ordinary async function.

LIST = NodeType("DOCS.LIST", str, list[str])
READ = NodeType("DOCS.READ", list[str], list[memory.MemoryDraft])


async def list_documents(folder: str, ctx: ditto.WorkerContext) -> list[str]:
    files = await ctx.services.sandbox.list_files(folder, exclude=[".*", "node_modules"], on_error=skip)
    return [path for path in files if path.lower().endswith(SUFFIXES)]


async def read(paths: list[str], ctx: ditto.WorkerContext) -> list[memory.MemoryDraft]:
    drafts = []
    for path in paths:
        try:
            text = await ctx.services.sandbox.read_text(path)
        except ditto.DittoError as error:
            skip(error)
            continue
        if "\0" in text:
            skip(f"{path!r} is not text.")
        else:
            drafts += [memory.MemoryDraft(content=f"{as_text(path)}\n{passage}") for passage in split(text)]
    return drafts


def split(text: str) -> Iterator[str]:
    """Cut a text into passages, each under the heading of its section."""
    text = re.sub(r"\n{3,}", "\n\n", "".join(f"{line.rstrip()}\n" for line in text.splitlines()))
    marks = [(0, 0), *(match.span() for match in HEADINGS.finditer(text) if match[1]), (len(text), 0)]
    for (start, body), (end, _) in pairwise(marks):
        passages = PASSAGE.findall(text[body:end].strip()) or [""]
        yield from filter(None, ((text[start:body] + passage).strip() for passage in passages))


# Two graphs. A step's function makes its input from the run's input and the outputs of the steps it needs.

drafts, written = Step("read", READ), Step("write", memory.WRITE)
INDEX = (
    Graph[list[str]]("index")
    .step(drafts, START, lambda paths: paths)
    .step(written, drafts, lambda _, drafts: memory.WriteInput(memories=drafts))
)


def within_budget(results: tuple[memory.MemorySearchResult, ...]) -> context.SelectInput:
    items = tuple(
        context.ContextItem(id=result.memory.id, content=result.memory.content, metadata={"priority": -rank})
        for rank, result in enumerate(results)
    )
    return context.SelectInput(context=context.Context(items=items), purpose="infer", max_tokens=TOKEN_BUDGET)


found, selected = Step("search", memory.SEARCH), Step("select", context.SELECT)
FIND = (
    Graph[str]("find")
    .step(found, START, lambda question: memory.SearchInput(query=question, limit=5))
    .step(selected, found, lambda _, found: within_budget(found.unwrap()))
)


# The plan. Stop it anywhere, as Ctrl-C does, and it returns once every step that it started has ended.


async def ask(plan: Plan, question: str, has_model: bool) -> None:
    paths = await plan.invoke(LIST, ".")
    if not paths:
        raise ditto.DittoError(f"The folder has no file that ends in {', '.join(SUFFIXES)}.")

    for start in range(0, len(paths), FILES_AT_ONCE):
        (await plan.run(INDEX, paths[start : start + FILES_AT_ONCE]))[written].unwrap()
        if len(paths) > FILES_AT_ONCE:
            note(f"Read {min(start + FILES_AT_ONCE, len(paths))} of {len(paths)} files.")

    items = (await plan.run(FIND, question))[selected].context.items
    passages = "".join(f"[{number}] {item.content}\n\n" for number, item in enumerate(items, start=1))
    print(passages or "No passage matches the question. Try other words.\n", end="", flush=True)

    if passages and has_model:
        prompt = Message(role="user", content=f"{passages}Question: {question}")
        request = infer.SampleInput(messages=[Message(role="system", content=INSTRUCTIONS), prompt])
        (await plan.invoke(infer.SAMPLE, request)).unwrap()
    elif passages:
        note("For a written answer, name a provider in DITTO_SHARED_PROVIDERS: see docs/models.md.")


async def main(folder: Path, question: str) -> None:
    config = ditto.load_config()  # from the environment: the model, if there is one
    may_read = dataclasses.replace(config.sandbox, read=True)
    config = dataclasses.replace(config, workspace=folder, sandbox=may_read)

    stop = ditto.StopSignal()
    signal.signal(signal.SIGINT, lambda *_: stop.stop(grace=0))

    async with memory.SqliteMemoryStore(":memory:") as store:
        workers = [
            ditto.define_worker("DOCS", nodes={LIST: list_documents, READ: read}),
            ditto.create_memory_worker(store=store),
            ditto.create_context_worker(),
            ditto.create_infer_worker(timeout=300),  # a model on a CPU needs more than the default
        ]
        async with ditto.Runtime(config=config, workers=workers) as runtime:
            has_model = bool(config.providers)
            work = partial(runtime.plan, ask, question, has_model, signal=stop, max_graphs=math.inf)
            async with runtime.stream(work) as events:
                async for event in events:
                    if event.kind == "report" and event.payload["type"] == "text_delta":
                        print(event.payload["delta"], end="", flush=True)
                    elif event.kind == "ended" and event.node == infer.SAMPLE:
                        print()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("question", type=as_text)
    parser.add_argument("--backend", choices=["trio", "asyncio"], default="trio")
    arguments = parser.parse_args()
    if not arguments.folder.is_dir():
        parser.error(f"{arguments.folder} is not a folder")
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    try:
        anyio.run(main, arguments.folder, arguments.question, backend=arguments.backend)
    except ditto.RunStoppedError:
        note("Stopped.")
        sys.exit(130)
    except ditto.DittoError as error:
        sys.exit(f"Error: {error}")
