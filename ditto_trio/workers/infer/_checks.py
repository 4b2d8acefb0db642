"""The rules for inputs that their types cannot state."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, TypeVar

from ditto_trio._support.histories import for_each_message
from ditto_trio._support.memo import Memo
from ditto_trio._support.messages import checked_message
from ditto_trio._support.rules import settings_of
from ditto_trio._support.settings import Generation
from ditto_trio._support.text import well_formed
from ditto_trio.contracts import ContractError, JsonValue, Message, from_json, to_json

from ._contracts import ActionDescriptor, GenerationConfig, ModelConfig, SampleInput

T = TypeVar("T")

_TARGET_NEEDS = {"tool": (), "mcp": ("server", "tool_name"), "node": ("node",)}

_read: Memo[Any] = Memo()


def require(condition: object, complaint: str) -> None:
    """Raise `ContractError` unless the condition holds."""
    if not condition:
        raise ContractError(f"Invalid input: {complaint}.")


def require_distinct(names: Sequence[str], field: str) -> None:
    """Refuse a blank or repeated name."""
    seen = set()
    for name in names:
        if name in seen or not name.strip():
            require(name.strip(), f"{field} must not be blank")
            require(False, f"{field} must be distinct, but {name!r} is there twice")
        seen.add(name)


def check_generation(generation: GenerationConfig) -> None:
    """Hold settings to the ranges that they have in `ditto.yaml`."""
    for name, (_, rule, key) in settings_of(Generation).items():
        if (value := getattr(generation, name)) is not None:
            assert not isinstance(rule, type)
            accepted = rule.accepts(list(value) if name == "stop" else value)
            require(accepted, f"generation.{key} must be {rule.expects}")


def check_sample(request: SampleInput) -> None:
    """Check the messages, the actions and the kind of schema."""
    require(request.messages, "messages must not be empty")
    require(
        isinstance(request.output_schema, dict | None), "outputSchema must be a JSON Schema object or a type"
    )
    require_distinct([action.name for action in request.actions or ()], "the names of actions")
    for action in request.actions or ():
        if target := action.target:
            missing = [field for field in _TARGET_NEEDS[target.kind] if not getattr(target, field)]
            require(
                not missing,
                f"the {target.kind} target of action {action.name!r} needs {' and '.join(missing)}",
            )
    require(request.timeout is None or request.timeout > 0, "timeout must be above 0")


def check_request(request: SampleInput) -> None:
    """Raise the `ContractError` that a SAMPLE call would fail with for this input, if any."""
    request = checked_request(request)
    check_sample(request)
    if request.generation is not None:
        check_generation(request.generation)


def decoded(type: type[T], raw: object) -> T:
    """Read a node's input. A lone surrogate, as in text that was cut inside an emoji, is replaced."""
    try:
        return from_json(type, raw)
    except ContractError:
        return from_json(type, well_formed(to_json(raw)))


def checked_request(raw: object) -> SampleInput:
    """Read SAMPLE's input. Messages, actions and settings that were read before cost next to nothing."""
    if type(raw) is SampleInput and _has_usual_types(raw):
        # The long way below gives the same error, but with the place.
        with suppress(ContractError):
            schema, metadata = raw.output_schema, raw.metadata
            if schema is not None or metadata is not None:
                schema, metadata = well_formed(to_json([schema, metadata]))
            return SampleInput(
                messages=for_each_message(raw.messages, "check", _checked),
                model=None if raw.model is None else _remembered(ModelConfig, raw.model),
                generation=None if raw.generation is None else _remembered(GenerationConfig, raw.generation),
                actions=raw.actions and [_remembered(ActionDescriptor, action) for action in raw.actions],
                output_schema=schema,
                metadata=metadata,
                timeout=raw.timeout,
                cache_prompt=raw.cache_prompt,
                keep_slips=raw.keep_slips,
            )
    return decoded(SampleInput, raw)


def _checked(message: Message) -> tuple[JsonValue, JsonValue, Message]:
    copy = checked_message(message)
    return copy.content, copy.metadata, copy


def _has_usual_types(raw: SampleInput) -> bool:
    return (
        isinstance(raw.messages, (list, tuple))
        and (raw.actions is None or isinstance(raw.actions, (list, tuple)))
        and (raw.metadata is None or isinstance(raw.metadata, dict))
        and (raw.timeout is None or type(raw.timeout) in (int, float))
        and {type(raw.cache_prompt), type(raw.keep_slips)} <= {bool, type(None)}
    )


def _remembered(kind: type[T], value: object) -> T:
    if type(value) is not kind:
        return decoded(kind, value)
    known: T | None = _read.get(value)
    if known is None or known != value:
        _read.keep(value, known := decoded(kind, value))
    return known
