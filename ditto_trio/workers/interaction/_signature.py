"""What a function's annotations and docstring tell a model."""

import inspect
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, NamedTuple, NotRequired, cast, get_args, get_origin, get_type_hints

from ditto_trio.contracts import ConfigError, ContractError, JsonObject, json_schema, to_json
from ditto_trio.runtime import WorkerContext

from ._context import ToolContext

_CONTEXTS = {"WorkerContext": WorkerContext, "ToolContext": ToolContext}


class Signature(NamedTuple):
    """How a function is offered and called."""

    description: str | None
    schema: JsonObject
    arguments_type: Any
    contexts: dict[str, type]  # the parameters that take a context, and which
    deps_type: Any
    needs_self: bool


def underlying(fn: Any) -> Any:
    """Give the function that a `partial`, a `staticmethod` or a `classmethod` holds."""
    while isinstance(fn, partial | staticmethod | classmethod):
        fn = fn.func if isinstance(fn, partial) else fn.__func__
    return fn


def read_signature(fn: Any, name: str) -> Signature:
    """Read a function, a method or a `partial`, or raise a `ConfigError` that names what is wrong."""
    from pydantic.fields import FieldInfo

    function = underlying(fn)
    parameters = list(inspect.signature(function if isinstance(fn, classmethod) else fn).parameters.values())
    needs_self = isinstance(fn, classmethod) or (bool(parameters) and _is_self(fn, parameters[0]))
    # What a partial has fixed, such as a key or an account, is not the model's to see or to change.
    fixed = fn.keywords if isinstance(fn, partial) else {}

    fields: dict[str, Any] = {}
    defaults: dict[str, Any] = {}
    contexts: dict[str, type] = {}
    deps_type: Any = Any
    for parameter in parameters[needs_self:]:
        if parameter.name in fixed:
            continue
        hint = _annotation(function, parameter, name)
        if (context := get_origin(hint) or hint) in _CONTEXTS.values():
            contexts[parameter.name] = context
            deps_type = get_args(hint)[0] if context is ToolContext and get_args(hint) else deps_type
        elif isinstance(parameter.default, FieldInfo):
            fields[parameter.name] = Annotated[hint, parameter.default]
        elif parameter.default is parameter.empty:
            fields[parameter.name] = hint
        else:
            fields[parameter.name], defaults[parameter.name] = NotRequired[hint], parameter.default

    arguments_type, schema = _schema(fields, name)
    description, explained = _read_docstring(inspect.getdoc(function))
    # Titles only repeat the names, and the model pays for them on every turn.
    del schema["title"]
    for key, described in schema["properties"].items():
        described.pop("title", None)
        if key in explained:
            described.setdefault("description", explained[key])
        with suppress(KeyError, ContractError):
            described["default"] = to_json(defaults[key])
    return Signature(description, schema, arguments_type, contexts, deps_type, needs_self)


def _is_self(fn: object, first: inspect.Parameter) -> bool:
    owner = getattr(fn, "__qualname__", "").rpartition(".")[0]
    in_class = inspect.isfunction(fn) and bool(owner) and not owner.endswith("<locals>")
    return in_class and first.name in ("self", "cls")


def _annotation(fn: Callable[..., object], parameter: inspect.Parameter, tool: str) -> Any:
    where = f"The parameter {parameter.name} of the tool {tool}"
    if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
        raise ConfigError(f"{where} cannot be passed by name. Leave out *args, **kwargs and /.")
    if parameter.annotation is parameter.empty:
        raise ConfigError(f"{where} needs a type, as in `{parameter.name}: str`.")
    # One at a time, since the return type may be a name that only a type checker knows.
    holder = type("holder", (), {"__annotations__": {"hint": parameter.annotation}})
    namespace = getattr(inspect.unwrap(fn), "__globals__", {})
    try:
        return get_type_hints(holder, namespace, _CONTEXTS, include_extras=True)["hint"]
    except NameError as error:
        if re.match(r"[\w.]*\bToolContext\[", str(parameter.annotation)):
            return ToolContext  # deps need no schema, so their type may stay unknown
        raise ConfigError(f"{where} has a type that its module does not define: {error}.") from None


def _schema(fields: dict[str, Any], tool: str) -> tuple[Any, dict[str, Any]]:
    from pydantic import PydanticUserError, with_config
    from typing_extensions import TypedDict  # pydantic refuses typing's before Python 3.12

    arguments_type = with_config(extra="forbid")(cast(Any, TypedDict)("arguments", fields))
    try:
        return arguments_type, json_schema(arguments_type)
    except (ContractError, PydanticUserError) as error:
        if len(fields) > 1:
            for name, hint in fields.items():
                _schema({name: hint}, tool)  # raises for the one at fault
        raise ConfigError(
            f"The parameter {', '.join(fields)} of the tool {tool} has no JSON form. Use JSON types, "
            "dataclasses or pydantic models, and pass other objects as deps or with functools.partial."
        ) from error


def _read_docstring(text: str | None) -> tuple[str | None, dict[str, str]]:
    """Take the parameters' descriptions out of a Google, NumPy or Sphinx docstring."""
    if text is None or ("\n" not in text and ":param" not in text):
        return text, {}

    import docstring_parser

    try:
        parsed = docstring_parser.parse(text)
    except docstring_parser.ParseError:
        return text, {}
    explained = {
        name.strip(): " ".join(parameter.description.split())
        for parameter in parsed.params
        for name in parameter.arg_name.split(",")
        if parameter.description
    }
    if not explained:
        return text, {}
    parsed.meta = [section for section in parsed.meta if section not in parsed.params]
    return docstring_parser.compose(parsed).strip() or None, explained
