"""Hooks that change what a model is sent, and the two that keep a long history within its window."""

import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeAlias, TypeVar

from ditto_trio._support.messages import estimate_tokens, json_text, text_of
from ditto_trio._support.rules import LIMIT, whole
from ditto_trio.contracts import ConfigError, Message, Usage
from ditto_trio.workers.infer import GenerationConfig, ModelConfig, SampleInput, SampleOutput

from ._conversation import Conversation, log_of
from ._log import Summary, digest, starts_turn
from ._outcomes import AgentError

Deps = TypeVar("Deps")
Deps_co = TypeVar("Deps_co", covariant=True)

_BYTES_PER_TOKEN = 4
_CUT = "\n[The rest was cut, to fit the model's window.]"
_SUMMARISE = (
    "Summarise this conversation for an assistant who will carry it on without seeing it. Keep every fact, "
    "name, number, decision and open question, and what each tool call did. Reply with the summary alone."
)


@dataclass(frozen=True, kw_only=True, eq=False)
class HookContext(Generic[Deps_co]):
    """The second argument of a `before_model` hook.

    `await ctx.sample(request)` makes a model call of the hook's own, by default to the agent's model. It is
    stored, and counts in the run's usage. `step` is the number of the agent's coming call, from 1.
    """

    deps: Deps_co = field(repr=False)
    agent: tuple[str, ...]
    step: int
    usage: Usage
    history: Conversation
    sample: Callable[[SampleInput], Awaitable[SampleOutput]] = field(repr=False)


Hook: TypeAlias = Callable[[SampleInput, HookContext[Deps]], Awaitable[SampleInput]]


def keep_recent(*, max_tokens: float = math.inf, max_messages: float = math.inf) -> Hook[Any]:
    """Give a hook that sends the instructions and as many of the latest whole turns as fit.

    Tokens are estimated. The current question is always sent. If the work on it is too much by itself, its
    oldest calls go, each with its results, and then the latest results are cut.
    """
    LIMIT.check("max_tokens", max_tokens)
    LIMIT.check("max_messages", max_messages)
    if max_tokens == max_messages == math.inf:
        raise ConfigError("keep_recent needs max_tokens= or max_messages=.")

    async def keep_recent(request: SampleInput, ctx: HookContext[Any]) -> SampleInput:
        system, rest = _split(request.messages)
        recent = _recent(rest, max_tokens - _size(system), max_messages, ctx.history)
        return replace(request, messages=[*system, *recent])

    return keep_recent


def summarise_old(
    *,
    max_tokens: int,
    keep_tokens: int | None = None,
    model: ModelConfig | None = None,
    instructions: str = _SUMMARISE,
) -> Hook[Any]:
    """Give a hook that sends a summary in place of the older turns, once the history passes `max_tokens`.

    The latest turns stay as they are, up to `keep_tokens` (by default, half). The summary is kept in the
    conversation, and is written again only when the history has outgrown it. `model` writes it.
    """
    whole(1).check("max_tokens", max_tokens)
    if not isinstance(model, ModelConfig | None):
        raise ConfigError(
            'summarise_old takes model=ModelConfig(model="NAME"), of the agent\'s own provider.'
        )
    keep = whole(0, max_tokens - 1).check(
        "keep_tokens", max_tokens // 2 if keep_tokens is None else keep_tokens
    )
    generation = GenerationConfig(max_tokens=max(min((max_tokens - keep) // 2, 4096), 256))

    async def summarise_old(request: SampleInput, ctx: HookContext[Any]) -> SampleInput:
        system, messages = _split(request.messages)
        log = log_of(ctx.history)
        summary = log.summary if log.summary and _stands_for(log.summary, messages) else None
        covered = summary.covers if summary else 0
        if _size([*system, *_told(summary), *messages[covered:]]) > max_tokens:
            end = covered + _start_of_recent(messages[covered:], keep, math.inf, ctx.history)
            while covered < end:
                covered, text = _next_part(messages, covered, end, max_tokens)
                text = f"The summary so far:\n{summary.text}\n\nWhat followed:\n{text}" if summary else text
                asked = [Message(role="system", content=instructions), Message(role="user", content=text)]
                reply = await ctx.sample(SampleInput(messages=asked, model=model, generation=generation))
                if not reply.text.strip():
                    raise AgentError(
                        "The model's summary of the history is empty.", code="INVALID_MODEL_OUTPUT"
                    )
                last = digest(messages[covered - 1 : covered])
                summary = log.summary = Summary(text=reply.text, covers=covered, last=last)
        head = [*system, *_told(summary)]
        # What the summary does not cover is dropped only if the current turn is too much by itself.
        room = max(max_tokens - _size(head), keep)
        return replace(request, messages=[*head, *_recent(messages[covered:], room, math.inf, ctx.history)])

    return summarise_old


def _split(messages: Sequence[Message]) -> tuple[Sequence[Message], Sequence[Message]]:
    at = next((at for at, message in enumerate(messages) if message.role != "system"), len(messages))
    return messages[:at], messages[at:]


def _size(messages: Sequence[Message]) -> int:
    return sum(map(estimate_tokens, messages))


def _place_of_question(messages: Sequence[Message], history: Sequence[Message]) -> float:
    """Find the current question, which an earlier hook may have followed with user messages, or rewritten."""
    asked = next((at for at in reversed(range(len(history))) if starts_turn(history[at])), len(history))
    replies = sum(message.role == "assistant" for message in history[asked:])
    for at in reversed(range(len(messages))):
        replies -= messages[at].role == "assistant"
        if replies < 0:  # the same words further back were an earlier question
            break
        if messages[at] in history[asked : asked + 1]:
            return at
    return math.inf


def _start_of_recent(messages: Sequence[Message], tokens: float, count: float, history: Conversation) -> int:
    """Give the start of the latest turns that fit, or that of the current turn if even it does not."""
    start, latest = None, _place_of_question(messages, log_of(history).messages)
    for at in reversed(range(len(messages))):
        tokens, count = tokens - estimate_tokens(messages[at]), count - 1
        if start is not None and (tokens < 0 or count < 0):
            break
        if at <= latest and starts_turn(messages[at]):
            start = at
    return start or 0


def _recent(
    messages: Sequence[Message], tokens: float, count: float, history: Conversation
) -> Sequence[Message]:
    recent = messages[_start_of_recent(messages, tokens, count, history) :]
    if len(recent) <= count and _size(recent) <= tokens:
        return recent
    groups: list[list[Message]] = []  # a message, with the results of its calls
    for message in recent:
        if message.role == "tool" and groups:
            groups[-1].append(message)
        else:
            groups.append([message])
    # What the user said stays, and so does the latest thing that the model did.
    replies = [group for group in groups if group[0].role != "user"]
    tokens, count = tokens - _size(recent), count - len(recent)
    for group in replies[:-1]:
        if tokens < 0 or count < 0:
            tokens, count = tokens + _size(group), count + len(group)
            group.clear()
    if tokens < 0 and replies:
        results = replies[-1][1:]
        room = tokens + _size(results)
        for left, at in enumerate(sorted(range(len(results)), key=lambda at: estimate_tokens(results[at]))):
            short = replies[-1][1 + at] = _shortened(results[at], room / (len(results) - left))
            room -= estimate_tokens(short)
    return [message for group in groups for message in group]


def _shortened(message: Message, tokens: float) -> Message:
    if estimate_tokens(message) <= tokens:
        return message
    return replace(message, content=_cut(text_of(message.content), tokens))


def _cut(text: str, tokens: float) -> str:
    data, room = text.encode(), max(int(tokens) * _BYTES_PER_TOKEN - len(_CUT), 0)
    return text if len(data) <= room + len(_CUT) else data[:room].decode(errors="ignore") + _CUT


def _stands_for(summary: Summary, messages: Sequence[Message]) -> bool:
    covers = summary.covers
    fits = 0 < covers < len(messages) and messages[covers].role != "tool"
    return fits and digest(messages[covers - 1 : covers]) == summary.last


def _told(summary: Summary | None) -> list[Message]:
    # As the user's words: a summary holds what tools returned, which must not gain a system message's weight.
    text = summary and f"A summary of our conversation so far:\n{summary.text}"
    return [Message(role="user", content=text)] if text else []


def _next_part(messages: Sequence[Message], start: int, end: int, tokens: int) -> tuple[int, str]:
    """Give the end of as many messages as one request can summarise, and their text."""
    lines: list[str] = []
    share = longest = max(tokens / 2, 256)
    room = tokens * _BYTES_PER_TOKEN
    for at in range(start, end):
        message = messages[at]
        calls = (message.metadata or {}).get("actionRequests")
        text = f"{message.role}: {text_of(message.content)}" + (
            f"\ncalls: {json_text(calls)}" if calls else ""
        )
        line = _cut(text, share if message.role == "tool" else longest)
        if calls:  # a part cannot end among results, so they share the room of one message
            share = longest / len(calls)
        room -= len(line)
        if room < 0 and lines and message.role != "tool":
            return at, "\n".join(lines)
        lines.append(line)
    return end, "\n".join(lines)
