"""JSON Schemas, in the forms that vendors take."""

from collections.abc import Collection, Iterator

from ditto_trio.contracts import JsonValue

WRAPPER_KEY = "value"

_STRUCTURE = frozenset({"type", "enum", "const", "description", "title", "required", "$ref"})
_TYPING = frozenset({"type", "enum", "const", "$ref", "anyOf", "oneOf"})
_OPENING = frozenset({"patternProperties", "allOf"})
_DEFINED = "#/$defs/"
_STRICT_LIMITS = (
    "pattern",
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "minItems",
    "maxItems",
)


def with_plain_root(schema: JsonValue) -> JsonValue:
    """Write out a root that only refers to a definition, as that of a recursive type does."""
    target = schema.get("$defs", {}).get(str(schema.get("$ref")).removeprefix(_DEFINED))
    if not isinstance(target, dict):
        return schema
    return target | {key: value for key, value in schema.items() if key != "$ref"}


def tool_parameters(schema: JsonValue) -> JsonValue:
    """Give a tool's schema with the `type` and `properties` that OpenAI insists on and MCP does not."""
    return {"type": "object", "properties": {}} | with_plain_root(schema)


def wrapped(schema: JsonValue) -> JsonValue:
    """Give the schema of an object whose one key holds a value of `schema`."""
    outer = {key: schema[key] for key in ("$defs", "$schema") if key in schema}

    def move(node: JsonValue) -> JsonValue:
        if isinstance(node, list):
            return [move(item) for item in node]
        if not isinstance(node, dict):
            return node
        moved = {key: move(value) for key, value in node.items()}
        if isinstance(ref := node.get("$ref"), str) and ref.startswith("#") and not ref.startswith(_DEFINED):
            moved["$ref"] = f"#/properties/{WRAPPER_KEY}{ref[1:]}"
        return moved

    inner = {key: value for key, value in schema.items() if key not in outer}
    return move({"type": "object", "properties": {WRAPPER_KEY: inner}, "required": [WRAPPER_KEY], **outer})


def is_recursive(schema: JsonValue) -> bool:
    """Say whether any part of a schema leads back to itself."""
    leads_to = {_DEFINED + name: set(_references(child)) for name, child in schema.get("$defs", {}).items()}
    if any(not ref.startswith(_DEFINED) for ref in _references(schema)):
        return True
    while ends := [name for name, targets in leads_to.items() if targets.isdisjoint(leads_to)]:
        for name in ends:
            del leads_to[name]
    return bool(leads_to)


def _references(node: JsonValue) -> Iterator[str]:
    if isinstance(node, dict) and isinstance(node.get("$ref"), str):
        yield node["$ref"]
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        yield from _references(child)


def openai_format(schema: JsonValue) -> dict[str, JsonValue]:
    """Give the fields of OpenAI's `json_schema` format, which is strict if the schema allows that."""
    strict = closed_schema(schema, keep=_STRICT_LIMITS, all_required=True)
    return {"name": "answer", "schema": strict or schema, "strict": bool(strict)}


def closed_schema(schema: JsonValue, *, keep: Collection[str] = (), all_required: bool = False) -> JsonValue:
    """Give a schema as constrained decoding needs it, or None if that would rule out answers that it wants.

    Objects take no other keys, and limits other than `keep` are left for the check of the reply.
    """

    def close(node: JsonValue) -> JsonValue:
        if not isinstance(node, dict) or not node.keys() & _TYPING:
            raise ValueError("any value")
        if "$ref" in node and "$defs" not in node:
            return {"$ref": node["$ref"]}
        closed = {key: value for key, value in node.items() if key in _STRUCTURE or key in keep}
        if arms := node.get("anyOf") or node.get("oneOf"):
            closed["anyOf"] = [close(arm) for arm in arms]
        if "$defs" in node:
            closed["$defs"] = {name: close(child) for name, child in node["$defs"].items()}
        if "array" in node.get("type", ""):
            closed["items"] = close(node.get("items"))
        if "object" in node.get("type", ""):
            properties = node.get("properties")
            if not properties or node.get("additionalProperties") or node.keys() & _OPENING:
                raise ValueError("an open mapping")
            closed["properties"] = {name: close(child) for name, child in properties.items()}
            closed["additionalProperties"] = False
            if all_required:
                # In place of a field that has a default, the model can write that default.
                optional = properties.keys() - node.get("required", ())
                if any("default" not in properties[name] for name in optional):
                    raise ValueError("an optional field")
                closed["required"] = list(properties)
        return closed

    try:
        return None if "definitions" in schema else close(schema)
    except ValueError:
        return None
