"""Agent files: the TypeScript Ditto's `agent.json`, compiled to ordinary graphs and a plan."""

from ._agent import AgentFile, load_agent_file
from ._deployment import OpenAgentFile, WorkerWithServices, open_agent_file
from ._faults import AgentFileError, Diagnostic
from ._model import WorkerEntry

__all__ = [
    "AgentFile",
    "AgentFileError",
    "Diagnostic",
    "OpenAgentFile",
    "WorkerEntry",
    "WorkerWithServices",
    "load_agent_file",
    "open_agent_file",
]
