"""What the conformance suites share: running rules, and saying which one broke."""

import itertools
import types
import uuid
from collections.abc import Awaitable, Callable, Generator, Iterable
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeAlias, TypeVar

import anyio

from ditto_trio.contracts import DittoError

StoreT = TypeVar("StoreT")

OpenStore: TypeAlias = Callable[[], AbstractAsyncContextManager[StoreT]]

_LOOKALIKES = ("a", "A", "a ", "a:b", "null", "x" * 2000)
AWKWARD_TEXTS = (*_LOOKALIKES, "*", "{a}", "a\r\nDEL a", "'); --", "%s\\", "記憶🙂")
_SCALARS = ("", "é 記憶 🙂 \0 \u2028", None, False, 0, 2**63 + 1, 0.1)
AWKWARD_VALUES: tuple[object, ...] = (*_SCALARS, [], {}, {"b": [[], None], "a": "1"})

_RULE_TIMEOUT = 60


def new_id() -> str:
    """Give a name that no earlier check has left in the store."""
    return f"check-{uuid.uuid4()}"


async def check_rules(
    open_store: OpenStore[StoreT], rules: Iterable[Callable[[StoreT, StoreT], Awaitable[None]]]
) -> None:
    """Give each rule a store and a replica of it. A rule's name, read as words, says what it demands."""
    for rule in rules:
        try:
            async with open_store() as store, open_store() as replica:
                with anyio.fail_after(_RULE_TIMEOUT):
                    await rule(store, replica)
        except Exception as error:
            cause: BaseException = error
            while isinstance(cause, BaseExceptionGroup):
                cause = cause.exceptions[0]
            found = str(cause) if isinstance(cause, AssertionError) else f"it raised {cause!r}"
            name = rule.__name__.strip("_").replace("_", " ")
            raise AssertionError(f"The store breaks the rule '{name}': {found}") from error


def expect(what: str, got: object, wanted: object) -> None:
    """Fail unless two values are equal. Not `assert`, which `python -O` removes."""
    if got != wanted:
        raise AssertionError(f"for {what}, expected {wanted!r:.300} but got {got!r:.300}")


async def code_of(call: Awaitable[object]) -> str | None:
    """Give the code of the `DittoError` that a call raises, or `None` if it succeeds."""
    try:
        await call
    except DittoError as error:
        return error.code
    return None


async def cancel_after(waits: int, call: Callable[[], Awaitable[object]]) -> None:
    """Make a call, let it wait `waits` times, and cancel it at its next wait, on any schedule."""

    @types.coroutine
    def watch(steps: Generator[Any, Any, object]) -> Generator[Any, Any, None]:
        resume: Callable[[Any], Any] = steps.send
        value: object = None
        for wait in itertools.count():
            try:
                signal = resume(value)
            except StopIteration:
                return
            if wait == waits:
                scope.cancel()
            try:
                resume, value = steps.send, (yield signal)
            except BaseException as error:
                resume, value = steps.throw, error

    with anyio.CancelScope() as scope:
        await watch(call().__await__())
