"""An agent in front of people: an ASGI app for standard front ends, with a page and stored conversations."""

from ._app import Caller, ChatApp, create_chat_app
from ._approvals import PendingApproval
from ._asks import ChatLimits
from ._store import ConversationInfo, ConversationStore, OpenConversation

__all__ = [
    "Caller",
    "ChatApp",
    "ChatLimits",
    "ConversationInfo",
    "ConversationStore",
    "OpenConversation",
    "PendingApproval",
    "create_chat_app",
]
