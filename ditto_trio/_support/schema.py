"""Holding a value to a JSON Schema."""

from collections.abc import Callable

from ditto_trio.contracts import ContractError, to_json

from .contract import JsonObject, JsonValue

_MESSAGE_LIMIT = 300


def schema_validator(schema: JsonObject) -> Callable[[JsonValue], None]:
    """Give a function that raises `ContractError` for a value that breaks `schema`.

    A schema that is itself invalid raises at once. A `$ref` to another document is never fetched.
    """
    from jsonschema import Draft202012Validator, SchemaError
    from jsonschema.exceptions import best_match
    from jsonschema.validators import validator_for
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    plain = to_json(schema)
    dialect = validator_for(plain, default=Draft202012Validator)
    try:
        dialect.check_schema(plain)
    except SchemaError as error:
        raise ContractError(f"Invalid JSON Schema at {error.json_path}: {error.message}") from None
    validator = dialect(plain, registry=Registry())

    def validate(value: JsonValue) -> None:
        try:
            problem = best_match(validator.iter_errors(to_json(value)))
        except Unresolvable as error:
            raise ContractError(f"The JSON Schema refers to {error.ref!r}, which it does not hold.") from None
        if problem is not None:
            raise ContractError(f"{problem.json_path}: {problem.message[:_MESSAGE_LIMIT]}")

    return validate
