"""What a client may ask for, whichever protocol it speaks.

Clients send their whole copy of a conversation. Nothing is taken from it but the last message, if it is the
user's, and decisions on approvals. So a client cannot add a tool's result or a system message.
"""

import base64
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from ditto_trio._support.messages import checked_message
from ditto_trio._support.rules import LIMIT
from ditto_trio.contracts import ContractError, JsonValue, Media, Message

from ._http import Refusal
from ._store import NAME

T = TypeVar("T")

_LONGEST_REASON = 2000
_JSON_NAMES: dict[type, str] = {str: "a string", list: "a list", dict: "an object", bool: "true or false"}


@dataclass(frozen=True, slots=True, kw_only=True)
class ChatLimits:
    """What the chat app accepts. `math.inf` lifts a limit. Turns at once are counted in each process."""

    body_bytes: float = 32 * 2**20
    message_characters: float = 100_000
    attachments: float = 8
    attachment_bytes: float = 5 * 2**20
    conversation_bytes: float = 64 * 2**20
    turns: float = 100
    turns_per_caller: float = 8

    def __post_init__(self) -> None:
        for name in self.__dataclass_fields__:
            LIMIT.check(name, getattr(self, name))


class Decision(NamedTuple):
    """A person's answer to a request for approval."""

    approval_id: str
    approved: bool
    reason: str | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Ask:
    """A request for a turn, or for more of one. `message_id` is set if the last message is the user's."""

    conversation_id: str
    message_id: str | None = None
    prompt: Message | None = None
    decisions: Sequence[Decision] = ()
    again: bool = False


def field(holder: JsonValue, name: str, kind: type[T], default: Any = ...) -> T:
    """Give a member of a JSON object, or refuse the request."""
    value = holder.get(name) if isinstance(holder, dict) else None
    if value is None and default is not ... and isinstance(holder, dict):
        value = default
    elif not isinstance(value, kind):
        raise Refusal(400, f'The request needs an object whose "{name}" is {_JSON_NAMES[kind]}.')
    return value


def name_in(holder: JsonValue, name: str, *, required: bool = True) -> str:
    """Give an id that a client chose, or a new one."""
    value = field(holder, name, str, ... if required else "") or ("" if required else uuid.uuid4().hex)
    if not NAME.accepts(value):
        raise Refusal(400, f'"{name}" must be {NAME.expects}.')
    return value


def decision_of(approval_id: str, answer: JsonValue) -> Decision:
    """Read `{"approved": ..., "reason": ...}`."""
    approved, reason = field(answer, "approved", bool), field(answer, "reason", str, None)
    if answer.keys() & {"arguments", "editedArgs"}:
        raise Refusal(400, "A call can be approved or denied, but its arguments cannot be changed.")
    if len(reason or "") > _LONGEST_REASON:
        raise Refusal(413, f"The reason is too long. It may have {_LONGEST_REASON:,} characters.")
    return Decision(approval_id, approved, reason)


def attachment(source: str, media_type: str | None, name: str | None, limits: ChatLimits) -> Media:
    """Read a file from a `data:` URL. A web address is passed on to the model, and never fetched here."""
    try:
        if source.startswith(("https://", "http://")) and len(source) <= 8192:
            return Media(url=source, media_type=media_type or None, name=name and name[:200])
        head, _, text = source.partition(",")
        if not (head.startswith("data:") and head.endswith(";base64")):
            raise Refusal(400, "An attachment must be a data: URL in base64, or an http(s) address.")
        if len(text.rstrip("=")) * 3 // 4 > limits.attachment_bytes:
            raise Refusal(
                413, f"An attachment is too large. Each may have {limits.attachment_bytes:,} bytes."
            )
        kind = media_type or head.removeprefix("data:").split(";")[0]
        return Media(data=base64.b64decode(text, validate=True), media_type=kind, name=name and name[:200])
    except (ValueError, ContractError) as error:
        raise Refusal(400, f"An attachment cannot be read: {error}") from None


def prompt_of(pieces: Sequence[str | Media], limits: ChatLimits) -> Message | None:
    """Make the user's message, unless it is empty."""
    texts = [piece for piece in pieces if isinstance(piece, str)]
    if sum(map(len, texts)) > limits.message_characters:
        raise Refusal(413, f"The message is too long. It may have {limits.message_characters:,} characters.")
    files = [piece for piece in pieces if not isinstance(piece, str)]
    if len(files) > limits.attachments:
        raise Refusal(413, f"The message has too many attachments. It may have {limits.attachments}.")
    text = "\n\n".join(filter(str.strip, texts))
    if not text and not files:
        return None
    content = [*files, *([{"type": "text", "text": text}] if text else [])] if files else text
    return checked_message(Message(role="user", content=content))
