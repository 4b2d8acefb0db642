"""Everyday commands that only read, as tools. A model chooses values, never an option or a program."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from ditto_trio._support.rules import check_overrides
from ditto_trio._support.settings import Commands
from ditto_trio.contracts import ErrorInfo, JsonObject, PermissionDeniedError
from ditto_trio.runtime import WorkerContext
from ditto_trio.sandbox import SandboxError

from ._contracts import ToolError, ToolResult
from ._tools import RegisteredTool

_TEXT = {"type": "string", "minLength": 1, "maxLength": 1024}
_PATH = {**_TEXT, "description": "Relative to the workspace, like src/main.py."}
_FOLDER = {**_PATH, "default": "."}
_FLAG = {"type": "boolean", "default": False}
_LINES = {"type": "integer", "minimum": 1, "maximum": 1000, "default": 20}
_DEPTH = {"type": "integer", "minimum": 0, "maximum": 32}
_FIELDS = {**_TEXT, "pattern": "^[1-9][0-9]*(-([1-9][0-9]*)?)?(,[1-9][0-9]*(-([1-9][0-9]*)?)?)*$"}
_METRICS = {"lines": "-l", "words": "-w", "bytes": "-c"}

_STOPPED = {
    "COMMAND_TIMEOUT": "ran too long and was ended. Ask for less.",
    "COMMAND_OUTPUT_LIMIT": "wrote too much and was ended. Ask for less, as with head, tail or grep.",
}


class _Command(NamedTuple):
    description: str
    required: JsonObject
    optional: JsonObject
    argv: Callable[[JsonObject], list[str]]


def _flags(arguments: JsonObject, **flags: str) -> list[str]:
    return [flag for name, flag in flags.items() if arguments[name]]


def _on_path(
    description: str,
    optional: JsonObject | None = None,
    options: Callable[[JsonObject], list[str]] = lambda _: [],
) -> _Command:
    return _Command(description, {"path": _PATH}, optional or {}, lambda a: [*options(a), "--", a["path"]])


def _grep(a: JsonObject) -> list[str]:
    # Unlike -R, -r follows no symlink that it meets on the way.
    flags = _flags(a, recursive="-r", ignoreCase="-i", fixedStrings="-F")
    return ["-n", *flags, "--", a["pattern"], *a["paths"]]


def _find(a: JsonObject) -> list[str]:
    kind = ["-type", a["type"][0]] if "type" in a else []
    name = ["-name", a["name"]] if "name" in a else []
    return [a["path"], "-maxdepth", f"{a['maxDepth']:.0f}", *kind, *name, "-print"]


def _cut(a: JsonObject) -> list[str]:
    return [*(["-d", a["delimiter"]] if "delimiter" in a else []), "-f", a["fields"], "--", a["path"]]


def _line_count(a: JsonObject) -> list[str]:
    return ["-n", f"{a['lines']:.0f}"]


_COMMANDS = {
    "grep": _Command(
        "Print the lines that match a basic regular expression. Exit code 1 means that none does.",
        {"pattern": _TEXT, "paths": {"type": "array", "items": _PATH, "minItems": 1, "maxItems": 16}},
        dict.fromkeys(("recursive", "ignoreCase", "fixedStrings"), _FLAG),
        _grep,
    ),
    "ls": _Command(
        "List a folder.",
        {},
        {"path": _FOLDER, "all": _FLAG},
        lambda a: ["-1", *_flags(a, all="-a"), "--", a["path"]],
    ),
    "cat": _on_path("Print a file."),
    "stat": _on_path("Print a file's size, mode and times."),
    "file": _on_path("Say what kind of data a file holds."),
    "find": _Command(
        "Find files and folders. name is a pattern like *.py.",
        {},
        {
            "path": _FOLDER,
            "name": _TEXT,
            "type": {"type": "string", "enum": ["file", "directory"]},
            "maxDepth": {**_DEPTH, "default": 8},
        },
        _find,
    ),
    "head": _on_path("Print the first lines of a file.", {"lines": _LINES}, _line_count),
    "tail": _on_path("Print the last lines of a file.", {"lines": _LINES}, _line_count),
    "wc": _on_path(
        "Count the lines, words or bytes of a file.",
        {"metric": {"type": "string", "enum": list(_METRICS), "default": "lines"}},
        lambda a: [_METRICS[a["metric"]]],
    ),
    "sort": _on_path(
        "Print the lines of a file in order.",
        dict.fromkeys(("reverse", "numeric", "unique"), _FLAG),
        partial(_flags, reverse="-r", numeric="-n", unique="-u"),
    ),
    "uniq": _on_path(
        "Print a file without the lines that repeat the line before.",
        dict.fromkeys(("count", "ignoreCase"), _FLAG),
        partial(_flags, count="-c", ignoreCase="-i"),
    ),
    "cut": _Command(
        "Print some fields of each line, like 1,3-5,7-. A tab separates fields unless a delimiter is given.",
        {"path": _PATH, "fields": _FIELDS},
        {"delimiter": {**_TEXT, "maxLength": 1}},
        _cut,
    ),
    "du": _on_path(
        "Print disk usage in KiB.",
        {"maxDepth": {**_DEPTH, "default": 1}},
        lambda a: ["-k", "-d", f"{a['maxDepth']:.0f}"],
    ),
    "pwd": _Command("Print the path of the workspace.", {}, {}, lambda _: []),
}


def create_read_only_command_tools(
    *, max_entries: int | None = None, max_output_bytes: int | None = None, max_error_bytes: int | None = None
) -> list[RegisteredTool]:
    """Give grep, ls, cat, stat, file, find, head, tail, wc, sort, uniq, cut, du and pwd as tools.

    Each needs the `tools` and `execute` permissions, and an executor that runs the program of its name. No
    path leaves the workspace. Output is cut at `max_entries` lines and at the byte limits.

    A symlink does not lead out either, and no value becomes an option. `content` is the output, and
    `structured_content` has `command`, `args`, `stdout`, `stderr`, `exitCode` and `truncated`. A non-zero
    exit, which includes a `grep` with no match, fails with COMMAND_EXIT_NONZERO. Passing the executor's own
    limits fails too, so give it more room than these tools. Each tool's `input_schema` has its arguments.
    They are tested with the GNU programs on Linux.
    """
    given = {
        "max_entries": max_entries,
        "max_output_bytes": max_output_bytes,
        "max_error_bytes": max_error_bytes,
    }
    limits = {name: value for name, value in given.items() if value is not None}
    check_overrides(Commands, **limits)
    return [
        RegisteredTool(
            name=name,
            description=command.description,
            input_schema={
                "type": "object",
                "properties": {**command.required, **command.optional},
                "required": list(command.required),
                "additionalProperties": False,
            },
            validate=_check_strings,
            execute=partial(_execute, name, limits),
            effects=("read", "execute"),
        )
        for name, command in _COMMANDS.items()
    ]


def _paths(arguments: JsonObject) -> Sequence[str]:
    return [arguments["path"]] if "path" in arguments else arguments.get("paths", [])


def _check_strings(arguments: JsonObject) -> None:
    named = [*arguments.items(), *(("paths", path) for path in arguments.get("paths", []))]
    for name, text in named:
        if isinstance(text, str):
            blank = not text.strip() and name != "delimiter"
            if blank or any(char in "\0\r\n" or "\ud800" <= char <= "\udfff" for char in text):
                raise ToolError(f"{name} must be one line of text.", code="INVALID_ARGUMENTS")
    for path in _paths(arguments):
        if "\\" in path or {"", ".."} & set(path.split("/")):
            raise ToolError(
                "A path must be relative, like src/main.py: no '..', backslash, or slash at either end.",
                code="INVALID_ARGUMENTS",
            )


def _as_operand(path: str) -> str:
    # Even after `--`, "-" means standard input, and find reads the others as the start of an expression.
    return f"./{path}" if path[0] in "-!()," else path


async def _execute(name: str, limits: dict[str, int], given: JsonObject, ctx: WorkerContext) -> ToolResult:
    command, sandbox = _COMMANDS[name], ctx.services.sandbox
    sandbox.require("execute", name)
    arguments: dict[str, Any] = {k: v["default"] for k, v in command.optional.items() if "default" in v}
    arguments.update(given)
    try:
        for path in _paths(arguments):
            await sandbox.resolve(path)
    except PermissionDeniedError:
        raise ToolError("That path leads out of the workspace.", code="PATH_OUTSIDE_WORKSPACE") from None
    if "path" in arguments:
        arguments["path"] = _as_operand(arguments["path"])
    arguments["paths"] = [_as_operand(path) for path in arguments.get("paths", [])]
    argv = command.argv(arguments)
    try:
        ran = await sandbox.run(name, argv)
    except SandboxError as error:
        if error.code not in _STOPPED:
            raise
        raise ToolError(f"{name} {_STOPPED[error.code]}", code=error.code) from error

    limit = Commands(**vars(ctx.services.config.interaction.commands) | limits)
    stdout = _cut_to(ran.stdout, limit.max_entries, limit.max_output_bytes)
    stderr = _cut_to(ran.stderr, limit.max_entries, limit.max_error_bytes)
    error_info = ErrorInfo(code="COMMAND_EXIT_NONZERO", message=f"{name} exited with code {ran.exit_code}.")
    return ToolResult(
        status="failed" if ran.exit_code else "success",
        error=error_info if ran.exit_code else None,
        content=stdout,
        structured_content={
            "command": name,
            "args": argv,
            "stdout": stdout,
            "stderr": stderr,
            "exitCode": ran.exit_code,
            "truncated": (stdout, stderr) != (ran.stdout, ran.stderr),
        },
    )


def _cut_to(text: str, lines: int, size: int) -> str:
    *head, rest = text.split("\n", lines)
    kept = text[: len(text) - len(rest)] if len(head) == lines else text
    return kept.encode()[:size].decode(errors="ignore")
