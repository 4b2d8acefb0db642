"""A model provider that plays a script."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import is_dataclass, replace

import anyio

from ditto_trio._support.failures import ScriptAssertionError
from ditto_trio._support.messages import json_text, parse_json
from ditto_trio.contracts import JsonObject, Message, ToolCall, Usage, to_json
from ditto_trio.workers.infer import InferError, Report, SampleInput, SampleOutput


class ScriptedProvider:
    """Answers each request with the next of `replies`, and keeps the requests in `requests`.

    A reply is one of these pieces, or a list of them, which are played in order:

    - a string: streamed as one text delta
    - a mapping, a dataclass or a pydantic model: streamed as JSON text, for structured output
    - a `ToolCall`: an action request, whose `arguments` may also be text, JSON or not
    - a `Usage`: the reply's usage, in place of `usage`
    - a number: waits that many seconds; `math.inf` hangs until cancelled
    - an `anyio.Event`: waits for it
    - an exception: raised; an `InferError` keeps its code
    - a `SampleOutput`: returned as it is
    - a function, async or not: called with the request; what it returns, if anything, is played. An
      `assert` that fails in it is raised to the test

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
        slips: dict[str, str] = {}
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
                case ToolCall(arguments=str() as written):
                    arguments = _arguments(written)
                    calls.append(replace(piece, arguments=arguments or {}))
                    if arguments is None:
                        slips[piece.id] = "The arguments are not a JSON object."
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
                    pending.append(await _call(piece, request))
                case _ if isinstance(piece, Mapping) or is_dataclass(piece) or hasattr(piece, "model_dump"):
                    pending.append(json_text(to_json(piece)))
                case _:
                    raise InferError(f"A script cannot hold a {type(piece).__name__}.", code="INVALID_INPUT")
        return SampleOutput(
            message=Message(role="assistant", content=text),
            finish_reason="action_request" if calls else "stop",
            action_requests=tuple(calls) or None,
            slips=slips or None,
            usage=usage,
        )


async def _call(function: Callable[[SampleInput], object], request: SampleInput) -> object:
    try:
        result = function(request)
        return await result if inspect.isawaitable(result) else result
    except AssertionError as error:
        raise ScriptAssertionError(*error.args).with_traceback(error.__traceback__) from None


def _arguments(written: str) -> JsonObject | None:
    with suppress(ValueError):
        if isinstance(arguments := parse_json(written), dict):
            return arguments
    return None
