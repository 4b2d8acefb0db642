"""Messages to items and back, with nothing lost."""

from ditto_trio._support.canonical import digest
from ditto_trio.contracts import JsonValue, Message

from ._contracts import Context, ContextItem, decode
from ._groups import PROTECTING_HINTS, hint, requested_calls

_ROLES = ("system", "user", "assistant", "tool")
_HINTS = frozenset(
    {*PROTECTING_HINTS, "callId", "priority", "relevance", "retrievable"}
    | {"private", "memoryEligible", "memoryCandidate", "reusable", "stable"}
)


def message_item(message: Message) -> ContextItem:
    """Give a message as an item, whose id is the hash of the whole message."""
    metadata: dict[str, JsonValue] = {"sourceType": "message", "role": message.role}
    if message.name is not None:
        metadata["name"] = message.name
    if message.metadata is not None:
        # Kept whole under a key of its own, since a message's "name" or "role" must not clash with ours.
        metadata["messageMetadata"] = message.metadata
        metadata |= {key: value for key, value in message.metadata.items() if key in _HINTS}
    return ContextItem(id=f"message:{digest(message)}", content=message.content, metadata=metadata)


def to_messages(context: Context) -> list[Message]:
    """Give a context as messages for a model, one for each item, in order.

    An item that was loaded from a message gives that message back, with its tool calls and vendor data. A
    tool's observation answers the call that its `callId` names, if the context holds that call. Any other
    item is a user message, unless the application gave it a `role` in its metadata.
    """
    messages = []
    open_calls: set[str] = set()
    for item in decode(Context, context).items:
        open_calls.update(requested_calls(item))
        messages.append(_to_message(item, open_calls))
    return messages


def _to_message(item: ContextItem, open_calls: set[str]) -> Message:
    role, name, call = hint(item, "role"), hint(item, "name"), hint(item, "callId")
    if hint(item, "messageRole") is not None:
        # An observation. The rest of its metadata is the tool's, which must not choose the role.
        if not isinstance(call, str) or call not in open_calls:
            return Message(role="user", content=item.content)  # vendors refuse a result without its call
        open_calls.remove(call)
        metadata = {"actionRequestId": call, "name": hint(item, "messageName") or hint(item, "source")}
        return Message(role="tool", content=item.content, metadata=metadata)
    if role not in _ROLES or hint(item, "sourceType") not in (None, "message"):
        return Message(role="user", content=item.content)
    name = name if isinstance(name, str) else None
    return Message(role=role, content=item.content, name=name, metadata=hint(item, "messageMetadata"))
