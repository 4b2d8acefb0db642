"""Doing some work on each message of a request, without going through a long history again on every turn.

What was found out is left on the request's last message, where the next request of that conversation finds
it. It lives as long as that message does. It is used only if the history still begins with the same messages,
and nobody has changed the lists and dicts inside them. Each of those two checks is one comparison of lists.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

from ditto_trio.contracts import JsonValue, Message

T = TypeVar("T")

# A shorter history is not worth it, and a turn seldom adds more.
_SOME = 32


class _Done(NamedTuple):
    messages: list[Message]
    results: list[Any]
    changeable: list[JsonValue]  # the messages' own contents and metadata, where they are not text
    copies: list[JsonValue]  # of those, as they were


def for_each_message(
    messages: Sequence[Message], job: Hashable, work: Callable[[Message], tuple[JsonValue, JsonValue, T]]
) -> list[T]:
    """Give each message's result. `work` gives it after the copies of the content and metadata that it read.

    `job` tells kinds of work apart.
    """
    if len(messages) < _SOME or not isinstance(messages[-1], Message):
        return [work(message)[2] for message in messages]
    *earlier, last = messages
    done = _take_done(messages, job)
    if not (done and done.messages == earlier[: len(done.messages)] and done.changeable == done.copies):
        done = _Done([], [], [], [])
    new = earlier[len(done.messages) :]
    if not all(isinstance(message, Message) for message in new):
        return [work(message)[2] for message in messages]
    for message in new:
        content, metadata, result = work(message)
        done.results.append(result)
        if message.metadata is not None or type(message.content) is not str:
            done.changeable.extend((message.content, message.metadata))
            done.copies.extend((content, metadata))
    results = [*done.results, work(last)[2]]
    object.__setattr__(last, "_done", getattr(last, "_done", {}) | {job: done._replace(messages=earlier)})
    return results


def _take_done(messages: Sequence[Message], job: Hashable) -> _Done | None:
    for message in reversed(messages[-_SOME:]):
        done: _Done | None = getattr(message, "_done", {}).pop(job, None)
        if done is not None:
            return done
    return None
