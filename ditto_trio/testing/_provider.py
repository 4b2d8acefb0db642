"""A model provider that plays a script."""

import inspect
from collections.abc import Mapping
from dataclasses import is_dataclass

import anyio

from ditto_trio.contracts import Message, ToolCall, Usage, to_json
from ditto_trio.workers.infer import InferError, SampleInput, SampleOutput
from ditto_trio.workers.infer._contracts import Report
from ditto_trio.workers.infer._text import json_text


class ScriptedProvider:
    """Answers each request with the next of `replies`, and keeps the requests in `requests`.

    A reply is one of these pieces, or a list of them, which are played in order:

    - a string: streamed as one text delta
    - a mapping or a dataclass: streamed as JSON text, for structured output
    - a `ToolCall`: an action request
    - a `Usage`: the reply's usage, in place of `usage`
    - a number: waits that many seconds; `math.inf` hangs until cancelled
    - an `anyio.Event`: waits for it
    - an exception: raised; an `InferError` keeps its code
    - a `SampleOutput`: returned as it is
    - a function, async or not: called with the request; what it returns, if anything, is played

    With `repeat` the script starts again at its end. Otherwise a further request fails as SCRIPT_EXHAUSTED.
    """

    def __init__(self, *replies: object, usage: Usage | None = None, repeat: bool = False) -> None:
        self.requests: list[SampleInput] = []
        self._replies = replies
        self._usage = usage
        self._repeat = repeat and bool(replies)

    async def invoke(self, request: SampleInput, report: Report, /) -> SampleOutput:
        """Play the next reply."""
        turn = len(self.requests)
        self.requests.append(request)
        if turn >= len(self._replies) and not self._repeat:
            message = f"This is request {turn + 1}, and the script has {len(self._replies)} replies."
            raise InferError(message, code="SCRIPT_EXHAUSTED")
        text, usage = "", self._usage
        calls: list[ToolCall] = []
        pending = [self._replies[turn % len(self._replies)]]
        while pending:
            await anyio.lowlevel.checkpoint()
            match piece := pending.pop():
                case None:
                    pass
                case list() | tuple():
                    pending += reversed(piece)
                case str():
                    text += piece
                    await report({"type": "text_delta", "delta": piece})
                case ToolCall():
                    calls.append(piece)
                case Usage():
                    usage = piece
                case int() | float():
                    await anyio.sleep(piece)
                case anyio.Event():
                    await piece.wait()
                case BaseException():
                    raise piece
                case SampleOutput():
                    return piece
                case _ if callable(piece):
                    result = piece(request)
                    pending.append(await result if inspect.isawaitable(result) else result)
                case _ if isinstance(piece, Mapping) or is_dataclass(piece):
                    pending.append(json_text(to_json(piece)))
                case _:
                    raise InferError(f"A script cannot hold a {type(piece).__name__}.", code="INVALID_INPUT")
        return SampleOutput(
            message=Message(role="assistant", content=text),
            finish_reason="action_request" if calls else "stop",
            action_requests=tuple(calls) or None,
            usage=usage,
        )
