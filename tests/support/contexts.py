"""Short ways to write contexts and to call a CONTEXT worker once."""

from contextlib import contextmanager

import pytest

from ditto_trio.contracts import Message
from ditto_trio.runtime import Runtime
from ditto_trio.workers.context import Context, ContextError, ContextItem, create_context_worker


def item(id, content="xx", **hints):
    """The default content costs one token."""
    return ContextItem(id=id, content=content, metadata=hints or None)


def context_of(*items):
    return Context(items=tuple(item(each) if isinstance(each, str) else each for each in items))


def ids(result):
    return [each.id for each in getattr(result, "context", result).items]


def calling(*calls, **metadata):
    requests = [{"id": call, "name": "look", "arguments": {"at": call}} for call in calls]
    return Message(role="assistant", content="", metadata={"actionRequests": requests, **metadata})


def answering(call, content="found"):
    return Message(role="tool", content=content, metadata={"actionRequestId": call, "name": "look"})


async def call(node, input, **options):
    async with Runtime(workers=[create_context_worker(**options)]) as runtime:
        return await runtime.invoke(node, input)


@contextmanager
def refused(code, match=None):
    with pytest.raises(ContextError, match=match) as caught:
        yield
    assert caught.value.code == code
