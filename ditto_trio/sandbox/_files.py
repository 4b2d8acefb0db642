"""Files inside a workspace. Everything here blocks, and runs in a thread."""

import errno
import fnmatch
import os
import stat
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import anyio

from ditto_trio.contracts import DittoError, PermissionDeniedError

MAX_FILES = 1_000_000


class SandboxError(DittoError):
    """A file or a command that the sandbox allows could not be used.

    The codes are FILE_NOT_FOUND, NOT_A_FILE, FILE_TOO_LARGE, NOT_UTF8, FILE_ERROR, TOO_MANY_FILES,
    COMMAND_NOT_STARTED, COMMAND_TIMEOUT and COMMAND_OUTPUT_LIMIT.
    """

    code = "FILE_ERROR"


@contextmanager
def _failing_to(verb: str, path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        code = "FILE_NOT_FOUND" if isinstance(error, FileNotFoundError) else "FILE_ERROR"
        raise SandboxError(f"Cannot {verb} {path!r}: {error.strerror}.", code=code) from error
    except ValueError as error:
        raise SandboxError(f"Cannot {verb} {path!r}: no file can have that name.") from error


def resolve(workspace: Path, path: str) -> Path:
    """Give the place that `path` really names, with every symlink followed, if it is in the workspace."""
    with _failing_to("find", path):
        target = Path(os.path.realpath(workspace / path))
        # At a loop of links, realpath gives up and leaves the rest of the path unresolved.
        settled = os.path.realpath(target) == str(target)
    if not settled or not target.is_relative_to(os.path.realpath(workspace)):
        raise PermissionDeniedError(
            f"{path!r} leads out of the workspace. Use a path inside it, or choose a wider workspace "
            "(DITTO_RUNTIME_WORKSPACE)."
        )
    return target


def read_text(workspace: Path, path: str, max_bytes: float) -> str:
    """Read a regular file as UTF-8, with its line endings as they are."""
    target = resolve(workspace, path)
    with _failing_to("read", path):
        _require_regular(os.stat(target), path)
        # The flags are for a file that has become a FIFO or a link since that check.
        with open(os.open(target, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "rb") as file:
            data = bytearray()
            while len(data) <= max_bytes and (chunk := file.read(1024 * 1024)):
                data += chunk
    if len(data) > max_bytes:
        message = f"{path!r} is larger than {max_bytes} bytes. To read it, raise max_bytes."
        raise SandboxError(message, code="FILE_TOO_LARGE")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise SandboxError(
            f"{path!r} is not UTF-8 (line {line}). Save it as UTF-8.", code="NOT_UTF8"
        ) from None


def write_text(workspace: Path, path: str, content: str) -> None:
    """Replace a file in one step, so that a failure leaves the old content whole."""
    target = resolve(workspace, path)
    try:
        data = content.encode()
    except UnicodeEncodeError:
        raise SandboxError(f"The text for {path!r} holds a lone surrogate.", code="NOT_UTF8") from None
    with _failing_to("write", path):
        existing = os.stat(target) if os.path.lexists(target) else None
        if existing is not None:
            _require_regular(existing, path)
            if not os.access(target, os.W_OK):
                raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        elif (workspace / path).is_symlink():
            raise PermissionDeniedError(f"{path!r} is a link to nothing. Remove it, or write to its target.")
        draft = target.with_name(f".{os.urandom(8).hex()}.tmp")
        try:
            with open(draft, "xb") as file:
                if existing is not None:
                    os.fchmod(file.fileno(), stat.S_IMODE(existing.st_mode))
                file.write(data)
            os.replace(draft, target)
        except OSError:
            with suppress(OSError):
                draft.unlink()
            raise


def list_files(workspace: Path, folder: str, exclude: Collection[str]) -> tuple[list[str], list[DittoError]]:
    """Give the files under `folder`, and the reason for each subfolder that could not be entered."""
    root = Path(os.path.realpath(workspace))
    top = resolve(workspace, folder).relative_to(root).as_posix()
    files: list[str] = []
    problems: list[DittoError] = []
    pending = [top]
    while pending:
        anyio.from_thread.check_cancelled()
        current = pending.pop()
        try:
            # A link to a folder inside the workspace is passed over: that folder has a name of its own.
            if resolve(root, current) != root / current:
                continue
            with _failing_to("list", current), os.scandir(root / current) as entries:
                for entry in entries:
                    if not any(fnmatch.fnmatchcase(entry.name, pattern) for pattern in exclude):
                        is_folder = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
                        (pending if is_folder else files).append(f"{current}/{entry.name}".removeprefix("./"))
        except DittoError as error:
            if current == top:
                raise
            problems.append(error)
        if len(files) > MAX_FILES:
            message = f"{folder!r} holds over {MAX_FILES} files. List a subfolder, or exclude some."
            raise SandboxError(message, code="TOO_MANY_FILES")
    return sorted(files), problems


def _require_regular(status: os.stat_result, path: str) -> None:
    if not stat.S_ISREG(status.st_mode):
        kind = "a folder" if stat.S_ISDIR(status.st_mode) else "a pipe, a socket or a device"
        raise SandboxError(f"{path!r} is {kind}, not a file.", code="NOT_A_FILE")
