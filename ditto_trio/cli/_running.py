"""One run of an agent file from the command line, with the built-in workers that it needs."""

import argparse
import inspect
import json
import signal
import sys
from collections.abc import Mapping
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

import anyio

from ditto_trio._support.canonical import digest, dump_json
from ditto_trio._support.kept import kept
from ditto_trio._support.terminal import printable
from ditto_trio.agentfiles import AgentFile, load_agent_file, open_agent_file
from ditto_trio.checkpoints import Checkpoint, RunPausedError, UnknownOutcomeError
from ditto_trio.config import load_config
from ditto_trio.contracts import ConfigError, ContractError, DittoError, JsonValue, to_json
from ditto_trio.report import render_timeline
from ditto_trio.runtime import RunRecord, StopSignal, WorkerContext, WorkerDefinition
from ditto_trio.workers import context, infer, interaction, memory, retrieval

from ._runs import store_at
from ._target import find

_BUILT_IN = ("context", "infer", "interaction", "memory", "retrieval")


def run_file(arguments: argparse.Namespace) -> None:
    if arguments.run_id is not None and arguments.checkpoint is None:
        raise ConfigError("--run-id goes with --checkpoint.")
    if (page := arguments.timeline) and (not page.parent.is_dir() or page.is_dir()):
        raise ConfigError(f"--timeline needs the name of a file in a folder that exists, not {page}.")
    file, input = load_agent_file(arguments.file), _read_input(arguments.input)
    if page and page.exists() and page.samefile(arguments.file):
        raise ConfigError(f"The timeline would overwrite {arguments.file}. Name another file.")
    record, stop = RunRecord() if page else None, StopSignal()
    usual = signal.signal(signal.SIGTERM, lambda *_: stop.stop())
    try:
        output = anyio.run(_run, arguments, file, input, record, stop, backend=arguments.backend)
        text = json.dumps(output, ensure_ascii=False, indent=2)
        sys.stdout.flush()
        sys.stdout.buffer.write(text.encode(errors="backslashreplace") + b"\n")  # UTF-8 in any locale
    finally:
        signal.signal(signal.SIGTERM, usual)
        if record is not None and record.graphs:
            _write_timeline(page, record, file.id)


def _read_input(text: str) -> JsonValue:
    try:
        return to_json(json.loads(sys.stdin.buffer.read() if text == "-" else text))
    except (ValueError, RecursionError, ContractError) as error:
        advice = """Text needs quotes of its own, as in --input '"Hello"'."""
        raise ConfigError(f"--input is not JSON: {str(error).rstrip('.')}. {advice}") from None


async def _run(
    arguments: argparse.Namespace,
    file: AgentFile,
    input: JsonValue,
    record: RunRecord | None,
    stop: StopSignal,
) -> JsonValue:
    async with AsyncExitStack() as stack:
        config = None if arguments.config is None else load_config(arguments.config)
        workers = await _mapping(arguments.workers, stack)
        profiles = await _mapping(arguments.services, stack)
        workers |= await _built_in_workers(_needed(file, workers), arguments.memory, stack)
        checkpoint, run_id = None, arguments.run_id or f"{file.id[:64]}-{digest(input)[:12]}"
        if arguments.checkpoint is not None:
            store = await stack.enter_async_context(store_at(arguments.checkpoint, create=True))
            checkpoint = Checkpoint(store, run_id)
        async with open_agent_file(file, workers=workers, service_profiles=profiles, config=config) as agent:
            try:
                return await agent.run(input, checkpoint=checkpoint, record=record, signal=stop)
            except (RunPausedError, UnknownOutcomeError) as error:
                advice = f"See `ditto-trio runs show STORE {run_id}`, then repeat this command."
                raise DittoError(f"{error} {advice}", code=error.code) from None


async def _mapping(target: str | None, stack: AsyncExitStack) -> dict[str, Any]:
    found: Any = {} if target is None else find(target)
    if inspect.isasyncgenfunction(getattr(found, "__wrapped__", None)):
        found = await stack.enter_async_context(kept(found()))
    if not isinstance(found, Mapping):
        raise ConfigError(
            f"{target} must be a mapping from names, or an @asynccontextmanager function that yields one."
        )
    return dict(found)


def _needed(file: AgentFile, given: Mapping[str, Any]) -> set[str]:
    """Name the built-in workers to add. One more than is needed would take calls from the user's own."""
    if file.workers is not None:
        wanted = {entry.use for entry in file.workers}
    else:
        definitions = (each.get("definition") if isinstance(each, dict) else each for each in given.values())
        provided = {node for each in definitions for node in getattr(each, "expose", ())}
        wanted = {node.partition(".")[0].lower() for node in file.node_names if node not in provided}
    return wanted.intersection(_BUILT_IN).difference(given)


async def _built_in_workers(names: set[str], path: str, stack: AsyncExitStack) -> dict[str, WorkerDefinition]:
    workers = {
        "context": context.create_context_worker(),
        "infer": infer.create_infer_worker(),
        "interaction": interaction.create_interaction_worker(output=_StandardError()),
    }
    if names & {"memory", "retrieval"}:  # only then is the file made
        store = await stack.enter_async_context(memory.SqliteMemoryStore(path))
        providers = {"keyword": retrieval.create_memory_provider(store.search)}
        target = retrieval.TargetProviders(default_strategy="keyword", providers=providers)
        workers["memory"] = memory.create_memory_worker(store=store)
        workers["retrieval"] = retrieval.create_retrieval_worker(targets={"memory": target})
    return {name: worker for name, worker in workers.items() if name in names}


class _StandardError:
    """Where INTERACTION.OUTPUT delivers. Standard output holds only the run's own output."""

    async def deliver(self, input: interaction.OutputInput, ctx: WorkerContext) -> interaction.OutputReceipt:
        content = input.message.content
        text = content if isinstance(content, str) else dump_json(content).decode()
        print(*map(printable, text.splitlines()), sep="\n", file=sys.stderr)
        return interaction.OutputReceipt(delivery_id=input.delivery_id, status="accepted")


def _write_timeline(page: Path, record: RunRecord, title: str) -> None:
    try:
        page.write_text(render_timeline(record, title=title), encoding="utf-8")
    except OSError as error:
        raise DittoError(f"Cannot write {page}: {error.strerror}.") from error
