"""The guard that workers ask before they touch anything outside the process."""

import os
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Literal, TypeAlias

import anyio

from ditto_trio._support.permissions import LISTS, PERMISSION_PREFIX, SWITCHES, origin_of
from ditto_trio._support.waiting import in_child_task, in_thread
from ditto_trio.config import SandboxPolicy
from ditto_trio.contracts import ConfigError, ContractError, DittoError, PermissionDeniedError

from . import _files
from ._executor import CommandResult, SandboxExecutor

Permission: TypeAlias = Literal["read", "write", "execute", "tools", "mcp", "skills", "network"]

_DENY_ALL = SandboxPolicy()


class Sandbox:
    """A workspace folder, a policy that denies by default, and perhaps an executor for commands.

    Paths are relative to the workspace, and no `..`, absolute path or symlink leads out of it.
    """

    __slots__ = ("_executor", "_policy", "_workspace")

    def __init__(
        self,
        workspace: str | os.PathLike[str],
        policy: SandboxPolicy | None = None,
        executor: SandboxExecutor | None = None,
    ) -> None:
        if not isinstance(policy, SandboxPolicy | None):
            raise ConfigError("A sandbox's policy must be a SandboxPolicy, like SandboxPolicy(read=True).")
        self._workspace = Path(workspace).absolute()
        self._policy = policy or _DENY_ALL
        self._executor = executor

    @property
    def workspace(self) -> Path:
        """The absolute path of the workspace."""
        return self._workspace

    @property
    def policy(self) -> SandboxPolicy:
        """The permissions."""
        return self._policy

    def allows(self, kind: Permission, name: str = "") -> bool:
        """Say whether the policy allows this. For `"network"`, `name` is an origin or a URL."""
        if kind in SWITCHES:
            return bool(getattr(self._policy, kind))
        if kind not in LISTS:
            raise ContractError(f"{kind!r} is not a permission. Use one of {', '.join(SWITCHES + LISTS)}.")
        names = getattr(self._policy, kind)
        return "*" in names or (origin_of(name) if kind == "network" else name) in names

    def require(self, kind: Permission, name: str = "") -> None:
        """Raise `PermissionDeniedError`, naming the setting that would allow this, unless it is allowed."""
        if self.allows(kind, name):
            return
        if kind == "network":
            # Only the origin is quoted: the rest of a URL may hold a key.
            name = origin_of(name) or "<an http(s) origin>"
        in_code, in_environment = ("True", "true") if kind in SWITCHES else (f"[{name!r}]", name)
        raise PermissionDeniedError(
            f"The sandbox has no {kind} permission{f' for {name!r}' if name else ''}. "
            f"Allow it with SandboxPolicy({kind}={in_code}), or for load_config with "
            f"{PERMISSION_PREFIX}{kind.upper()}={in_environment}."
        )

    async def resolve(self, path: str | os.PathLike[str]) -> Path:
        """Give the real place of `path`, with symlinks followed, or refuse one outside the workspace."""
        return await in_thread(lambda: _files.resolve(self._workspace, os.fspath(path)))

    async def read_text(self, path: str | os.PathLike[str], *, max_bytes: float = 16 * 1024 * 1024) -> str:
        """Read a UTF-8 file. A byte order mark is dropped, and line endings stay as they are.

        Pipes and devices are refused.
        """
        name = os.fspath(path)
        self.require("read", name)
        return await in_thread(lambda: _files.read_text(self._workspace, name, max_bytes))

    async def write_text(self, path: str | os.PathLike[str], content: str) -> None:
        """Create or replace a UTF-8 file, wholly or not at all. Its folder must exist.

        The folder must be writable too. A file keeps its mode, and a link to nothing is refused.
        """
        name = os.fspath(path)
        self.require("write", name)
        await in_thread(lambda: _files.write_text(self._workspace, name, content))

    async def list_files(
        self,
        folder: str | os.PathLike[str] = ".",
        *,
        exclude: Collection[str] = (),
        on_error: Callable[[DittoError], object] | None = None,
    ) -> list[str]:
        """Give the sorted workspace paths of the files under `folder`, at any depth.

        Files and folders whose name matches a pattern in `exclude`, like `".*"`, are left out. A subfolder
        that cannot be read, or that leads out of the workspace, is an error: it is passed to `on_error` if
        that is given, and raised if not.

        Links to folders are not followed. More than a million files is an error.
        """
        name = os.fspath(folder)
        self.require("read", name)
        if isinstance(exclude, str):
            raise ContractError(f"exclude must be a list of patterns, like [{exclude!r}].")
        # In a task, whose cancel scope lets the walk see a native cancellation too.
        files, problems = await in_child_task(
            lambda: in_thread(lambda: _files.list_files(self._workspace, name, exclude))
        )
        for problem in problems:
            if on_error is None:
                raise problem
            on_error(problem)
        return files

    async def run(self, command: str, args: Sequence[str] = ()) -> CommandResult:
        """Run a command in the workspace, with no shell. A non-zero exit is a result, not an error."""
        self.require("execute", command)
        if self._executor is None:
            raise PermissionDeniedError(
                "The sandbox has no executor, so it runs nothing. "
                f"Pass sandbox_executor=create_local_sandbox_executor(commands=[{command!r}]) to the runtime."
            )
        if isinstance(args, str) or not all(isinstance(arg, str) for arg in args):
            raise ContractError("A command's args must be a list of strings, like ['-n', '3'].")
        snapshot = tuple(args)
        await anyio.lowlevel.checkpoint()
        return await self._executor.run(command, snapshot, workspace=self._workspace)
