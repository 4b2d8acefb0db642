"""The loop that `Agent` and `run_react_flow` share, for those who build another agent on it.

Unlike the rest of the package, it may change in any release.
"""

from ._action import Action, describe_tool
from ._conversation import messages_of
from ._loop import AgentLoop, Route
from ._transcript import Transcript, open_transcript, starting_messages

__all__ = [
    "Action",
    "AgentLoop",
    "Route",
    "Transcript",
    "describe_tool",
    "messages_of",
    "open_transcript",
    "starting_messages",
]
