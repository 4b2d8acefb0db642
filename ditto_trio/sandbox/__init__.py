"""Permissions, workspace files and commands. A guard for code that asks it, not an isolation boundary."""

from ditto_trio.config import SandboxPolicy

from ._executor import CommandResult, SandboxExecutor, create_local_sandbox_executor
from ._files import SandboxError
from ._sandbox import Sandbox

__all__ = [
    "CommandResult",
    "Sandbox",
    "SandboxError",
    "SandboxExecutor",
    "SandboxPolicy",
    "create_local_sandbox_executor",
]
