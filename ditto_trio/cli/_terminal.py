"""A chat in the terminal.

Invariants:

1. Ctrl-C during a turn stops that turn, and the prompt returns only once all of it has ended.
2. Only a line typed after an approval was shown can answer it.
3. Nothing that a model or a tool wrote can send the terminal a command.
"""

import json
import os
import re
import signal
import sys
import termios
from collections import defaultdict
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

import anyio

from ditto_trio._support.lines import Lines
from ditto_trio._support.messages import text_of
from ditto_trio._support.waiting import in_thread
from ditto_trio.agents import (
    Agent,
    AgentError,
    AgentEvent,
    ApprovalNeeded,
    Conversation,
    HandedOff,
    ReasoningDelta,
    TextDelta,
    ToolEnded,
    ToolStarted,
)
from ditto_trio.contracts import RunStoppedError, ToolCall
from ditto_trio.runtime import StopSignal, WorkerContext
from ditto_trio.workers.interaction import Approval

from ._agents import until

_SHOWN = 200  # characters of a call's arguments or result
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")  # and changes of direction
_DIM, _BOLD = "2", "1"


async def chat_in_terminal(agent: Agent[Any, Any], history: Conversation) -> None:
    """Answer each line of standard input, until it ends. Ctrl-C at the prompt raises `KeyboardInterrupt`."""
    terminal = _Terminal()
    async with agent:
        with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
            ended_by = await _converse(agent, history, terminal, signals)
        await terminal.end_turn()
    if ended_by == signal.SIGINT:
        raise KeyboardInterrupt


async def _converse(
    agent: Agent[Any, Any], history: Conversation, terminal: "_Terminal", signals: AsyncIterator[int]
) -> int | None:
    heard: list[int] = []

    async def hear() -> None:
        heard.append(await anext(signals))
        terminal.in_line |= terminal.is_interactive  # it has echoed ^C

    async def stop_on_signals(stop: StopSignal) -> None:
        while True:
            await hear()
            if stop.stopped:
                await terminal.line("Waiting for a tool that cannot be interrupted. Ctrl-\\ kills it.", _DIM)
            stop.stop(grace=0)

    if terminal.is_interactive:
        earlier = f", after {len(history.messages)} earlier messages" if history.messages else ""
        await terminal.line(
            f"Talking to {agent.name}{earlier}. Ctrl-C stops a turn, and Ctrl-D leaves.", _DIM
        )
    while signal.SIGTERM not in heard:
        heard.clear()
        line = await until(hear, partial(terminal.ask, "> " if terminal.is_interactive else ""))
        if not line:
            break
        if line.strip():
            stop = StopSignal()
            await until(
                partial(stop_on_signals, stop), partial(_turn, agent, line.strip(), history, terminal, stop)
            )
    return heard[-1] if heard else None


async def _turn(
    agent: Agent[Any, Any], prompt: str, history: Conversation, terminal: "_Terminal", stop: StopSignal
) -> None:
    try:
        async with agent.stream(
            prompt, history=history, approver=agent.approver or terminal.approve, signal=stop
        ) as run:
            async for event in run:
                await terminal.show(event)
    except RunStoppedError:
        await terminal.line("Stopped.", _BOLD)
    except AgentError as error:
        if not terminal.is_interactive:  # a script needs the exit status, and must not go on
            await terminal.end_turn()
            raise
        cause = (
            f" ({type(error.__cause__).__name__}: {error.__cause__})" if error.code == "TOOL_FAILED" else ""
        )
        await terminal.line(f"{error.code}: {error}{cause}", _BOLD)
    await terminal.end_turn()


class _Terminal:
    """Standard input and output. One task at a time has them, so nothing is written into an open question."""

    def __init__(self) -> None:
        self.is_interactive = sys.stdin.isatty()
        self._has_styles = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
        self._lines = Lines(sys.stdin.fileno())
        self._lock = anyio.Lock()
        self.in_line = False
        self._speaker: object = None
        self._due: defaultdict[str, anyio.Event] = defaultdict(anyio.Event)  # approvals, by call id

    async def show(self, event: AgentEvent) -> None:
        indent = "  " * len(event.agent)
        match event:
            case TextDelta() | ReasoningDelta() if len(event.agent) == 1:
                async with self._lock:
                    if self._speaker != (speaker := (type(event), event.agent, event.reply)):
                        await self._write("\n" * self.in_line)
                    self._speaker = speaker
                    await self._write(event.text, _DIM if isinstance(event, ReasoningDelta) else "")
            case ToolStarted(call=call):
                await self.line(f"{indent}-> {call.name} {_brief(text_of(dict(call.arguments)))}", _DIM)
            case ToolEnded(call=call, status=status, content=content):
                said = text_of(content).removeprefix(f"{status}: ")
                await self.line(f"{indent}<- {call.name} {status}: {_brief(said)}", _DIM)
            case ApprovalNeeded(call=call):
                self._due[call.id].set()
            case HandedOff(to=other):
                await self.line(f"{indent}{other} takes over.", _DIM)

    async def approve(self, call: ToolCall, ctx: WorkerContext) -> Approval:
        """Show a call whole, and ask. Any answer but yes denies it, and the model reads it as the reason."""
        if not self.is_interactive:  # the next line of a pipe was written without seeing the call
            return Approval(approved=False, reason="Nobody is at the terminal to approve it.")
        await self._due[call.id].wait()  # so that what the model said before it is on the screen
        arguments = json.dumps(call.arguments, ensure_ascii=False)
        question = f"Allow {call.name} {arguments}? [y/N, or say why not] "
        answer = (await self.ask(question, afresh=True)).strip()
        if answer.lower() in ("y", "yes"):
            return Approval(approved=True)
        return Approval(approved=False, reason=None if answer.lower() in ("", "n", "no") else answer)

    async def ask(self, question: str, *, afresh: bool = False) -> str:
        async with self._lock:
            if afresh:
                termios.tcflush(sys.stdin, termios.TCIFLUSH)
            await self._write("\n" * self.in_line + question, _BOLD)
            line = await self._lines.read()
            self.in_line = self.in_line and not line.endswith("\n")
            return line

    async def line(self, text: str, style: str) -> None:
        async with self._lock:
            await self._write("\n" * self.in_line + text + "\n", style)

    async def end_turn(self) -> None:
        self._due.clear()
        async with self._lock:
            await self._write("\n" * self.in_line)

    async def _write(self, text: str, style: str = "") -> None:
        if text := _CONTROLS.sub("\ufffd", text.replace("\r", "")):
            self.in_line = not text.endswith("\n")
            styled = f"\x1b[{style}m{text}\x1b[0m" if style and self._has_styles else text
            await in_thread(partial(_print, styled))  # a paused terminal or a full pipe blocks


def _print(text: str) -> None:
    sys.stdout.flush()
    sys.stdout.buffer.write(text.encode(sys.stdout.encoding, "replace"))
    sys.stdout.buffer.flush()


def _brief(text: str) -> str:
    return " ".join(text[:_SHOWN].split()) + "..." * (len(text) > _SHOWN)
