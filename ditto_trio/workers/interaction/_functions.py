"""Making a tool from a typed function."""

import copy
import inspect
from collections.abc import Callable, Collection
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    Protocol,
    Self,
    TypeAlias,
    TypedDict,
    TypeVar,
    TypeVarTuple,
    Unpack,
    cast,
    overload,
)

from ditto_trio._support.waiting import in_thread
from ditto_trio.contracts import ConfigError, JsonObject, from_json
from ditto_trio.runtime import WorkerContext

from ._context import ToolContext
from ._signature import Signature, read_signature, underlying
from ._tools import Effect, RegisteredTool

if TYPE_CHECKING:
    import typing_extensions

    Deps = typing_extensions.TypeVar("Deps", default=Any)  # for a parameter that takes any object
else:
    Deps = TypeVar("Deps")
Deps_contra = TypeVar("Deps_contra", contravariant=True)
Result = TypeVar("Result")
Result_co = TypeVar("Result_co", covariant=True)
Others = TypeVarTuple("Others")

# `execute(arguments, ctx)` has no room for deps, and applications wrap it, so they travel beside it.
running: ContextVar[ToolContext[Any]] = ContextVar("running tool")


@dataclass(frozen=True, kw_only=True, eq=False)
class FunctionTool(RegisteredTool, Generic[Deps_contra, Result_co]):
    """What `@tool` makes. Calling it calls the function itself, with no checks and no approval."""

    function: Callable[..., Result_co] = field(repr=False)  # type: ignore[assignment]
    signature: Signature = field(repr=False)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Result_co:
        """Call the function."""
        return self.function(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Self:
        """Be a method: an instance gives a tool that is bound to it."""
        if not self.signature.needs_self or (instance is None and not isinstance(self.function, classmethod)):
            return self
        bound, method = copy.copy(self), self.function.__get__(instance, owner)
        signature = self.signature._replace(needs_self=False)
        object.__setattr__(bound, "function", method)
        object.__setattr__(bound, "signature", signature)
        object.__setattr__(bound, "execute", partial(_execute, method, signature))
        return bound

    @property
    def deps_type(self) -> Any:
        """The `Deps` of the function's `ToolContext[Deps]`, or `Any` if it asks for none."""
        return self.signature.deps_type

    @property
    def takes_context(self) -> bool:
        """Whether the function has a `ToolContext` parameter."""
        return ToolContext in self.signature.contexts.values()

    def check_deps(self, deps: object) -> None:
        """Raise `ConfigError` if the function lacks its deps, or the instance that it is a method of."""
        _require_instance(self)
        super().check_deps(deps)


class _HandWritten(Protocol):
    """A `RegisteredTool` that is not a `FunctionTool`, which would otherwise pass whatever its deps."""

    @property
    def input_schema(self) -> JsonObject: ...
    @property
    def function(self) -> None: ...


class _Function(Protocol):
    """A function or a method. A `FunctionTool` has no `__name__`, so it cannot pass as one."""

    @property
    def __name__(self) -> str: ...
    def __call__(self, *args: Any, **kwargs: Any) -> object: ...


ToolLike: TypeAlias = FunctionTool[Deps, Any] | _HandWritten | _Function | partial[Any]
"""What can be a tool of an agent with these deps. Type checkers hold `@tool` functions to the deps."""


class _Options(TypedDict, total=False):
    name: str | None
    effects: Collection[Effect]
    requires_approval: bool
    idempotent: bool


class _Decorator(Protocol):
    @overload
    def __call__(
        self, fn: Callable[Concatenate[Any, ToolContext[Deps], ...], Result], /
    ) -> FunctionTool[Deps, Result]: ...
    @overload
    def __call__(
        self, fn: Callable[Concatenate[ToolContext[Deps], ...], Result], /
    ) -> FunctionTool[Deps, Result]: ...
    @overload
    def __call__(
        self, fn: Callable[[*Others, ToolContext[Deps]], Result], /
    ) -> FunctionTool[Deps, Result]: ...
    @overload
    def __call__(self, fn: Callable[..., Result], /) -> FunctionTool[Any, Result]: ...


# The overloads find the deps in a parameter that is the first, the second or the last.
@overload
def tool(
    fn: Callable[Concatenate[Any, ToolContext[Deps], ...], Result], /, **options: Unpack[_Options]
) -> FunctionTool[Deps, Result]: ...
@overload
def tool(
    fn: Callable[Concatenate[ToolContext[Deps], ...], Result], /, **options: Unpack[_Options]
) -> FunctionTool[Deps, Result]: ...
@overload
def tool(
    fn: Callable[[*Others, ToolContext[Deps]], Result], /, **options: Unpack[_Options]
) -> FunctionTool[Deps, Result]: ...
@overload
def tool(fn: Callable[..., Result], /, **options: Unpack[_Options]) -> FunctionTool[Any, Result]: ...
@overload
def tool(**options: Unpack[_Options]) -> _Decorator: ...
def tool(
    fn: Any = None,
    /,
    *,
    name: str | None = None,
    effects: Collection[Effect] = (),
    requires_approval: bool = False,
    idempotent: bool = False,
) -> Any:
    """Turn a function, a method or a `partial` into a tool, which can still be called as the function.

    The docstring describes the tool and its parameters, and the annotations are the schema. The function gets
    its arguments in the annotated types. A parameter of type `ToolContext` or `WorkerContext` gets the
    context, and is hidden from the model, as is what a `partial` has fixed.

    A plain function runs in a thread.
    """
    if fn is None:
        return partial(
            tool, name=name, effects=effects, requires_approval=requires_approval, idempotent=idempotent
        )
    if isinstance(earlier := underlying(fn), FunctionTool):
        # Made from a tool, it keeps that tool's marks: above all, its need for approval.
        fn = (
            partial(earlier.function, *fn.args, **fn.keywords)
            if isinstance(fn, partial)
            else earlier.function
        )
        name, effects = earlier.name if name is None else name, effects or earlier.effects
        requires_approval = requires_approval or earlier.requires_approval
        idempotent = idempotent or earlier.idempotent
    function = underlying(fn)
    is_generator = inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)
    if not inspect.isroutine(function) or is_generator:
        what = function.__qualname__ if is_generator else f"a value of type {type(function).__name__}"
        raise ConfigError(
            f"@tool takes a function, a method or a partial that returns its result, not {what}."
        )
    fn = function if isinstance(fn, staticmethod) else fn
    name = function.__name__ if name is None else name
    signature = read_signature(fn, name)
    return FunctionTool(
        name=name,
        description=signature.description,
        input_schema=signature.schema,
        validate=partial(from_json, signature.arguments_type, lenient=True),
        execute=partial(_execute, fn, signature),
        effects=effects,
        requires_approval=requires_approval,
        idempotent=idempotent,
        function=fn,
        signature=signature,
    )


def as_tool(candidate: ToolLike[Any]) -> RegisteredTool:
    """Give a tool as it is, and make one of a function, a method or a `partial`."""
    made = candidate if isinstance(candidate, RegisteredTool) else tool(cast(Any, candidate))
    if isinstance(made, FunctionTool):
        _require_instance(made)
    return made


def _require_instance(method: FunctionTool[Any, Any]) -> None:
    if method.signature.needs_self:
        raise ConfigError(
            f"The tool {method.name} is a method. Take it from an instance, not from its class."
        )


async def _execute(
    fn: Callable[..., object], signature: Signature, arguments: JsonObject, ctx: WorkerContext
) -> object:
    given = from_json(signature.arguments_type, arguments, lenient=True)
    for name, kind in signature.contexts.items():
        given[name] = running.get(ToolContext(None, None, ctx)) if kind is ToolContext else ctx
    return await call_function(fn, **given)


async def call_function(fn: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    """Await an async function, or a plain one in a thread.

    A cancellation waits for the thread. Nothing awaits after it, so its result still reaches the record.
    """
    if inspect.iscoroutinefunction(fn):
        return await fn(*args, **kwargs)
    value = await in_thread(lambda: fn(*args, **kwargs), keep_result=True)
    return await value if inspect.isawaitable(value) else value
