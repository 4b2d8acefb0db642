"""Tools, and their registry."""

import inspect
import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from types import UnionType
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeVar, Union, get_args, get_origin

from ditto_trio._support.schema import schema_validator
from ditto_trio.contracts import ConfigError, ContractError, JsonObject, from_json, to_json
from ditto_trio.runtime import WorkerContext
from ditto_trio.sandbox import Sandbox

from ._contracts import ToolError

Effect: TypeAlias = Literal["read", "write", "execute", "network"]


@dataclass(frozen=True, slots=True, weakref_slot=True, kw_only=True, eq=False)
class RegisteredTool:
    """A tool with a hand-written JSON Schema. `@tool` makes one from a function.

    `execute(arguments, ctx)` runs only once the arguments meet `input_schema` and `validate(arguments)` has
    not raised `ToolError`. It may be async, or plain, and then runs in a thread. It returns any value, or
    a `ToolResult`. `effects` are labels for the application to read. `idempotent` lets an agent repeat a call
    whose outcome is unknown.
    """

    name: str
    description: str | None = None
    input_schema: JsonObject
    execute: Callable[[Any, WorkerContext], object] = field(repr=False)  # it may hold a key
    validate: Callable[[Any], object] | None = field(default=None, repr=False)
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

    if TYPE_CHECKING:  # lets `ToolLike` tell a hand-written tool from one whose deps it must check

        @property
        def function(self) -> None:
            """A hand-written tool has no function."""

    @property
    def deps_type(self) -> Any:
        """The `Deps` of the tool's `ToolContext[Deps]`, or `Any` if it asks for none."""
        return Any

    @property
    def takes_context(self) -> bool:
        """Whether the tool has a `ToolContext` parameter, and so must run where the deps are."""
        return False

    def check_deps(self, deps: object) -> None:
        """Raise `ConfigError` if the tool needs deps, and these are missing or of another class."""
        if not _may_be(deps, self.deps_type):
            wanted = getattr(self.deps_type, "__name__", self.deps_type)
            given = "none were given" if deps is None else f"they are of type {type(deps).__name__}"
            raise ConfigError(f"The tool {self.name} needs deps of type {wanted}, but {given}. Pass deps=.")

    def check_arguments(self, arguments: JsonObject) -> None:
        """Raise a `ToolError`, written for the model, unless the tool may run with these arguments."""
        try:
            self._meets_schema(arguments)
            if self.validate is not None:
                self.validate(to_json(arguments))
        except ContractError as error:
            message = f"{self.name} did not run. Correct its arguments: {error}"
            raise ToolError(message, code="INVALID_ARGUMENTS") from None


def _may_be(value: object, hint: Any) -> bool:
    if hint is Any or isinstance(hint, TypeVar):
        return True
    if get_origin(hint) in (Union, UnionType):
        return any(_may_be(value, arm) for arm in get_args(hint))
    try:
        return isinstance(value, get_origin(hint) or hint)
    except TypeError:  # a protocol or a TypedDict, which only a type checker can judge
        return value is not None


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

    def get(self, name: str) -> RegisteredTool | None:
        """Give the tool of that name, if there is one."""
        return self._tools.get(name)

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
