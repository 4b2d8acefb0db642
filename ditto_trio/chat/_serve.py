"""One request for a turn: what it means for the conversation, and the two tasks that answer it.

Invariants:

1. Whatever can be refused is refused before the running turn is touched, and before the stream begins.
2. One task holds the conversation and runs the agent. Another tells the client. Neither waits for the other,
   but a client that leaves stops the turn.
3. What the client is told has ended, be it a text, a call or the turn, has been saved.
"""

import json
import uuid
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

import anyio

from ditto_trio._support.kept import without_groups
from ditto_trio._support.wakeup import Wakeup
from ditto_trio.agents import Agent
from ditto_trio.contracts import ErrorInfo, Message, ToolCall

from ._asks import ChatLimits, Decision
from ._hold import Hold, Storage, busy
from ._http import ClientGone, Exchange, Refusal
from ._play import IN_DOUBT, answer, play
from ._record import Record
from ._stream import Chunk, Encoder
from ._tables import Key, Row
from ._turns import Header, Turn

_KEEP_ALIVE = 15.0  # proxies close a connection that is silent for long
_STREAM = {"content-type": "text/event-stream", "x-accel-buffering": "no"}
_NOT_SAVED = ErrorInfo(code="STORE_UNAVAILABLE", message="The end of this answer could not be saved.")


class TurnRequest:
    """Call `prepare`, which may refuse, and then `respond`."""

    def __init__(self, exchange: Exchange, encoder: Encoder, storage: Storage, key: Key) -> None:
        self._exchange, self._encoder, self._storage, self._key = exchange, encoder, storage, key
        self._ask = encoder.ask
        self._prompt: Message | None = None  # of a new turn
        self._resume: Row | None = None  # of the conversation whose last turn goes on
        self._decisions: list[Decision] = []
        self._hold: Hold | None = None
        self._turn: Turn | None = None  # once there is one to tell of
        self._changed = Wakeup()
        self._ended = self._client_gone = False

    async def prepare(self, limits: ChatLimits, may_approve: Callable[[ToolCall], Awaitable[bool]]) -> None:
        """Decide between a new turn, more of the last one, and telling the last one again."""
        ask, found = self._ask, await self._storage.read(self._key)
        row, record = found or (None, Record({}))
        if ask.message_id is not None and not self._repeats_last_prompt(record):
            return self._plan_new_turn(ask.prompt, record, limits)
        status = record.turns[-1].header.status if record.turns else None
        if ask.message_id is None and not ask.decisions and status != "paused":
            raise Refusal(400, "The last message must be the user's, or decide on an approval that is open.")
        if row is None or status is None:
            raise _not_asked()
        last = record.turns[-1]
        if ask.decisions:
            await self._check_decisions(last, may_approve)
        if status == "finished" and not ask.again:
            self._turn, self._ended = last, True
        elif await self._can_resume(last, row):
            self._resume = row
        elif ask.message_id is None:
            raise _not_asked()
        else:
            self._plan_new_turn(last.prompt_in(record.history.messages), record, limits)

    def _repeats_last_prompt(self, record: Record) -> bool:
        """A message with no content stands for the stored one, so that attachments need not be sent again."""
        if not record.turns or (last := record.turns[-1]).header.id != self._ask.message_id:
            return False
        return self._ask.prompt in (None, last.prompt_in(record.history.messages))

    async def _can_resume(self, turn: Turn, row: Row) -> bool:
        if turn.header.status not in ("paused", "failed", "interrupted") or turn.header.run_id != row.run_id:
            return False
        run = await self._storage.inspect(row.run_id)
        if run is None or run.info.status == "stopped":
            return False
        if any(step.status == "unknown" and not (step.idempotent or step.abandoned) for step in run.steps):
            raise Refusal(409, IN_DOUBT)
        return True

    def _plan_new_turn(self, prompt: Message | None, record: Record, limits: ChatLimits) -> None:
        if prompt is None:
            raise Refusal(400, "The message is empty.")
        if record.size > limits.conversation_bytes:
            raise Refusal(413, f"This chat is full, at {limits.conversation_bytes:,} bytes. Start a new one.")
        self._prompt = prompt

    async def _check_decisions(self, turn: Turn, may_approve: Callable[[ToolCall], Awaitable[bool]]) -> None:
        if turn.header.status == "running":
            raise busy()
        asked = {part.approval_id: part for part in turn.parts.values()}
        for decision in self._ask.decisions:
            part = asked.get(decision.approval_id)
            if part is None or part.call is None or turn.header.status in ("finished", "stopped"):
                raise _not_asked()
            # Clients send a decision again until they have seen what came of it.
            if part.awaits_approval:
                if decision.approved and not await may_approve(part.call):
                    raise Refusal(403, f"You may not approve this call of {part.call.name}. You may deny it.")
                self._decisions.append(decision)

    async def respond(self, agent: Agent[Any, Any], options: dict[str, Any]) -> None:
        """Run the turn, and stream it."""
        error: Exception | None = None
        try:
            async with anyio.create_task_group() as watching:
                watching.start_soon(self._stop_on_disconnect)
                async with anyio.create_task_group() as group:
                    group.start_soon(self._tell)
                    error = None if self._ended else await self._run(agent, options)
                watching.cancel_scope.cancel()
        except ExceptionGroup as errors:
            raise without_groups(errors) from None
        if error is not None:
            raise error

    async def _run(self, agent: Agent[Any, Any], options: dict[str, Any]) -> Exception | None:
        try:
            async with self._storage.hold(self._key, self._resume) as hold:
                self._hold = hold
                turn = await self._go_on(hold) if self._prompt is None else self._begin(hold, self._prompt)
                if self._client_gone or (self._prompt and hold.row.stop_for == turn.header.id):
                    hold.run.signal.stop(0)

                def changed() -> None:
                    self._turn = turn
                    self._changed.notify()

                await play(agent, hold, changed, **options)
        except Exception as error:
            if self._turn is not None:
                self._turn.end("failed", _NOT_SAVED)
            return error
        finally:
            self._ended = True
            self._changed.notify()
        return None

    def _begin(self, hold: Hold, prompt: Message) -> Turn:
        record, id = hold.record, self._ask.message_id
        record.close_last_turn()
        if id is None or any(turn.header.id == id for turn in record.turns):
            id = uuid.uuid4().hex
        record.turns.append(
            Turn(Header(id=id, start=len(record.history.messages), run_id=hold.row.run_id, prompt=prompt))
        )
        return record.turns[-1]

    async def _go_on(self, hold: Hold) -> Turn:
        turn = hold.record.turns[-1]
        hold.record.prepare_to_resume()
        if self._ask.message_id is None or self._ask.decisions:  # then the client has the answer so far
            self._encoder.told = dict(turn.parts)
        for decision in self._decisions:
            await answer(hold, decision)
        return turn

    async def _stop_on_disconnect(self) -> None:
        await self._exchange.wait_for_disconnect()
        self._lose_client()

    def _lose_client(self) -> None:
        self._client_gone = True
        if self._hold is not None and not self._ended:
            self._hold.run.signal.stop(0)

    async def _tell(self) -> None:
        encoder, exchange = self._encoder, self._exchange
        while self._turn is None and not self._ended:
            await self._changed.wait()
        if (turn := self._turn) is None:
            return
        try:
            await exchange.start(200, {**_STREAM, **encoder.headers})
            await exchange.write(_events(encoder.begin(turn)))
            while not self._ended:
                ended_before = _count_ended(encoder)
                if news := _events(encoder.news(turn)):
                    if self._hold is not None and _count_ended(encoder) != ended_before:
                        await self._hold.try_to_save()
                    await exchange.write(news)
                    continue
                with anyio.move_on_after(_KEEP_ALIVE) as silence:
                    await self._changed.wait()
                if silence.cancelled_caught:
                    await exchange.write(": still here\n\n")
            await exchange.write(
                _events([*encoder.news(turn), *encoder.end(turn)]) + encoder.end_marker, more=False
            )
        except ClientGone:
            self._lose_client()


def _not_asked() -> Refusal:
    return Refusal(409, "This chat does not wait for that approval. Reload it to see how it stands.")


def _count_ended(encoder: Encoder) -> int:
    return sum(not part.is_open for part in encoder.told.values())


def _events(chunks: Iterable[Chunk]) -> str:
    return "".join(f"data: {json.dumps(chunk, separators=(',', ':'))}\n\n" for chunk in chunks)
