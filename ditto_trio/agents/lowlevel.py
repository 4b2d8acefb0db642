"""The loop that `Agent` and `run_react_flow` share, for those who build another agent on it."""

from ._action import Action, descriptor_of
from ._conversation import messages_of
from ._loop import AgentLoop, Route
from ._transcript import Transcript, began_with, write_to

__all__ = [
    "Action",
    "AgentLoop",
    "Route",
    "Transcript",
    "began_with",
    "descriptor_of",
    "messages_of",
    "write_to",
]
