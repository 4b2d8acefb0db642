"""The rules for inputs that their types cannot state."""

from collections.abc import Sequence

from ditto_trio._support.rules import settings_of
from ditto_trio._support.settings import Generation
from ditto_trio.contracts import ContractError

from ._contracts import GenerationConfig, SampleInput

_TARGET_NEEDS = {"tool": (), "mcp": ("server", "tool_name"), "node": ("node",)}


def require(condition: object, complaint: str) -> None:
    """Raise `ContractError` unless the condition holds."""
    if not condition:
        raise ContractError(f"Invalid input: {complaint}.")


def require_distinct(names: Sequence[str], field: str) -> None:
    """Refuse a blank or repeated name."""
    seen = set()
    for name in names:
        require(name.strip(), f"{field} must not be blank")
        require(name not in seen, f"{field} must be distinct, but {name!r} is there twice")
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
