"""Tools, their registry, and the order of a call: permission, lookup, arguments, approval, execution."""

import inspect
import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias, get_args

import anyio

from ditto_trio._support.schema import schema_validator
from ditto_trio.contracts import ConfigError, ContractError, JsonObject, ToolCall, from_json, to_json
from ditto_trio.runtime import WorkerContext
from ditto_trio.sandbox import Sandbox

from ._approval import Approver, require_approval
from ._contracts import ExternalResult, InteractionError, ToolError, ToolInput, ToolResult
from ._results import failure, require_text, stamp

Effect: TypeAlias = Literal["read", "write", "execute", "network"]


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class RegisteredTool:
    """A tool with a hand-written JSON Schema. `@tool` makes one from a function.

    `execute(arguments, ctx)` runs only once the arguments meet `input_schema` and `validate(arguments)` has
    not raised `ToolError`. It may be async, or plain, and then runs in a thread. It returns a string, any
    other value that has a JSON form, or a `ToolResult`. `effects` are labels for the application to read.
    `idempotent` lets `run_react_flow` repeat a call whose outcome is unknown.
    """

    name: str
    description: str | None = None
    input_schema: JsonObject
    execute: Callable[[Any, WorkerContext], object]
    validate: Callable[[Any], object] | None = None
    effects: Collection[Effect] = ()
    requires_approval: bool = False
    idempotent: bool = False
    _meets_schema: Callable[[JsonObject], None] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", self.name):
            raise ConfigError(f"A tool's name is 1 to 64 letters, digits, '_' or '-', not {self.name!r}.")
        if not set(self.effects) <= set(get_args(Effect)):
            raise ConfigError(f"The effects of {self.name} must be a list of {', '.join(get_args(Effect))}.")
        if inspect.iscoroutinefunction(self.validate):
            raise ConfigError(f"The validate of {self.name} must be a plain function, not an async one.")
        try:
            object.__setattr__(self, "input_schema", from_json(JsonObject, self.input_schema))
            object.__setattr__(self, "_meets_schema", schema_validator(self.input_schema))
        except ContractError as error:
            raise ConfigError(f"The input_schema of {self.name} is wrong. {error}") from None
        object.__setattr__(self, "effects", tuple(self.effects))


class ToolRegistry:
    """Tools by name. Pass one as a worker's `tools` to add and remove tools while it runs."""

    def __init__(self, tools: Iterable[RegisteredTool] = ()) -> None:
        self._tools: dict[str, RegisteredTool] = {}
        for tool in tools:
            self.register(tool)

    def register(self, tool: RegisteredTool) -> Callable[[], None]:
        """Add a tool, and give the function that removes it."""
        if not isinstance(tool, RegisteredTool):
            raise ConfigError(f"{tool!r} is not a tool. Put @interaction.tool above a function.")
        if tool.name in self._tools:
            raise ConfigError(f"Two tools are called {tool.name!r}. Give one another name=.")
        return add_removably(self._tools, tool.name, tool)

    def list(self, sandbox: Sandbox) -> list[RegisteredTool]:
        """Give the tools that `sandbox` permits, in the order of registration."""
        return [tool for tool in self._tools.values() if sandbox.allows("tools", tool.name)]


def add_removably(entries: dict[str, Any], name: str, value: object) -> Callable[[], None]:
    """Add an entry. A second call of the remover does nothing, even if the name is in use again."""
    entries[name] = value
    once = [name]

    def remove() -> None:
        if once:
            del entries[once.pop()]

    return remove


async def call_tool(
    registry: ToolRegistry, approver: Approver | None, input: ToolInput, ctx: WorkerContext
) -> ExternalResult:
    """Handle ACT.TOOL."""
    call = from_json(ToolInput, input).call
    require_text(call.id, "call.id")
    ctx.services.sandbox.require("tools", call.name)
    tool = registry._tools.get(call.name)
    if tool is None:
        known = ", ".join(tool.name for tool in registry.list(ctx.services.sandbox)) or "none"
        raise InteractionError(f"No tool is called {call.name!r}. There are: {known}.", code="UNKNOWN_TOOL")
    try:
        _check_arguments(tool, call)
        if tool.requires_approval:
            await require_approval(approver, call, ctx)
        result = _as_result(await call_function(tool.execute, call.arguments, ctx))
    except ToolError as error:
        result = failure(error.code, str(error).strip() or "The tool failed.", retryable=error.retryable)
    return stamp(result, call, tool.name)


async def call_function(fn: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    """Await an async function, or a plain one in a thread.

    A cancellation waits for the thread. Nothing awaits after it, so its result still reaches the record.
    """
    if inspect.iscoroutinefunction(fn):
        return await fn(*args, **kwargs)
    value = await anyio.to_thread.run_sync(lambda: fn(*args, **kwargs))
    return await value if inspect.isawaitable(value) else value


def _check_arguments(tool: RegisteredTool, call: ToolCall) -> None:
    try:
        tool._meets_schema(call.arguments)
        if tool.validate is not None:
            tool.validate(to_json(call.arguments))
    except ContractError as error:
        message = f"{tool.name} did not run. Correct its arguments: {error}"
        raise ToolError(message, code="INVALID_ARGUMENTS") from None


def _as_result(value: object) -> ToolResult:
    if isinstance(value, ToolResult):
        return value
    if value is None or isinstance(value, str):
        return ToolResult(content="Done." if value is None else value)
    return ToolResult(structured_content=value)
