"""Making a tool from a typed function."""

import inspect
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Annotated, Any, NotRequired, cast, get_origin, get_type_hints, overload

from ditto_trio.contracts import ConfigError, ContractError, JsonObject, from_json, json_schema, to_json
from ditto_trio.runtime import WorkerContext

from ._tools import Effect, RegisteredTool, call_function


@overload
def tool(
    fn: Callable[..., object],
    /,
    *,
    name: str | None = None,
    effects: Collection[Effect] = (),
    requires_approval: bool = False,
    idempotent: bool = False,
) -> RegisteredTool: ...
@overload
def tool(
    *,
    name: str | None = None,
    effects: Collection[Effect] = (),
    requires_approval: bool = False,
    idempotent: bool = False,
) -> Callable[[Callable[..., object]], RegisteredTool]: ...
def tool(
    fn: Callable[..., object] | None = None,
    /,
    *,
    name: str | None = None,
    effects: Collection[Effect] = (),
    requires_approval: bool = False,
    idempotent: bool = False,
) -> RegisteredTool | Callable[[Callable[..., object]], RegisteredTool]:
    """Turn a function into a tool: its docstring is the description, and its annotations are the schema.

    The function gets its arguments in the annotated types. A parameter of type `WorkerContext` gets the
    context, and is hidden from the model. A plain function runs in a thread.
    """

    def decorate(fn: Callable[..., object]) -> RegisteredTool:
        if not inspect.isroutine(fn) or inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn):
            raise ConfigError(f"@tool takes a function or a method that returns its result, not {fn!r}.")
        arguments_type, context_names, schema = _read_signature(fn)

        def decode(arguments: JsonObject) -> Any:
            return from_json(arguments_type, arguments)

        async def execute(arguments: JsonObject, ctx: WorkerContext) -> object:
            return await call_function(fn, **decode(arguments), **dict.fromkeys(context_names, ctx))

        return RegisteredTool(
            name=fn.__name__ if name is None else name,
            description=inspect.getdoc(fn),
            input_schema=schema,
            validate=decode,
            execute=execute,
            effects=effects,
            requires_approval=requires_approval,
            idempotent=idempotent,
        )

    return decorate if fn is None else decorate(fn)


def _read_signature(fn: Callable[..., object]) -> tuple[Any, list[str], JsonObject]:
    """Give the type of the model's arguments, the parameters that take the context, and the schema."""
    from pydantic import PydanticUserError, with_config
    from pydantic.fields import FieldInfo
    from typing_extensions import TypedDict  # pydantic refuses typing's before Python 3.12

    fields: dict[str, Any] = {}
    defaults: dict[str, Any] = {}
    context_names = []
    for name, parameter in inspect.signature(fn).parameters.items():
        hint = _annotation(fn, parameter)
        if WorkerContext in (hint, get_origin(hint)):
            context_names.append(name)
        elif isinstance(parameter.default, FieldInfo):
            fields[name] = Annotated[hint, parameter.default]
        elif parameter.default is parameter.empty:
            fields[name] = hint
        else:
            fields[name], defaults[name] = NotRequired[hint], parameter.default
    arguments_type = with_config(extra="forbid")(cast(Any, TypedDict)("arguments", fields))
    try:
        schema = json_schema(arguments_type)
    except (ContractError, PydanticUserError) as error:
        message = f"A parameter of the tool {fn.__name__} has no JSON form. Use JSON types and dataclasses."
        raise ConfigError(message) from error
    # Titles only repeat the names, and the model pays for them on every turn.
    del schema["title"]
    for name, described in schema["properties"].items():
        described.pop("title", None)
        with suppress(KeyError, ContractError):
            described["default"] = to_json(defaults[name])
    return arguments_type, context_names, schema


def _annotation(fn: Callable[..., object], parameter: inspect.Parameter) -> Any:
    where = f"The parameter {parameter.name} of the tool {fn.__name__}"
    if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
        raise ConfigError(f"{where} cannot be passed by name. Leave out *args, **kwargs and /.")
    if parameter.annotation is parameter.empty:
        raise ConfigError(f"{where} needs a type, as in `{parameter.name}: str`.")
    # One at a time, since the return type may be a name that only a type checker knows.
    holder = type("holder", (), {"__annotations__": {"hint": parameter.annotation}})
    namespace = getattr(inspect.unwrap(fn), "__globals__", {})
    try:
        return get_type_hints(holder, namespace, {"WorkerContext": WorkerContext}, include_extras=True)[
            "hint"
        ]
    except NameError as error:
        raise ConfigError(f"{where} has a type that its module does not define: {error}.") from None
