import datetime
import enum
import itertools
import json
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ditto_trio import (
    ABSENT,
    ContractError,
    DittoError,
    ErrorInfo,
    Message,
    MissingExtraError,
    NodeResult,
    Reference,
    ToolCall,
    from_json,
    to_json,
)
from ditto_trio._support.canonical import canonical_json, digest, dump_json
from ditto_trio._support.contract import Contract, Seconds
from ditto_trio._support.extras import needs_extra
from ditto_trio._support.schema import schema_validator

json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)


@dataclass(frozen=True, slots=True, kw_only=True)
class Request(Contract):
    sources: Sequence[Message | Reference] = ()
    ttl: Seconds | None = None
    content: Any = ABSENT


class Colour(enum.Enum):
    RED = "red"


class Address(pydantic.BaseModel):
    post_code: str


@dataclass
class Order:
    placed_on: datetime.date
    colour: Colour
    address: Address
    note: Reference


def test_json_is_camel_case_without_absent_fields_and_leaves_free_keys_alone():
    assert to_json(Reference(uri="u", media_type="text/plain")) == {"uri": "u", "mediaType": "text/plain"}
    call = ToolCall(id="1", name="n", arguments={"snake_case": None})
    assert to_json({"any": [call]}) == {"any": [{"id": "1", "name": "n", "arguments": {"snake_case": None}}]}


def test_null_is_kept_apart_from_absent():
    assert to_json(Message(role="user", content=None)) == {"role": "user", "content": None}
    assert to_json(Request(content=None)) == {"sources": [], "content": None}
    assert (from_json(Request, {}).content, from_json(Request, {"content": None}).content) == (ABSENT, None)


@pytest.mark.parametrize(("seconds", "milliseconds"), [(1.1, 1100), (0, 0), (0.0001, 1)])
def test_durations_are_seconds_here_and_milliseconds_on_the_wire(seconds, milliseconds):
    assert to_json(Request(ttl=seconds))["ttlMs"] == milliseconds
    assert from_json(Request, {"ttlMs": milliseconds}).ttl == milliseconds / 1000


def test_users_own_types_come_back_inside_a_result():
    order = Order(
        datetime.date(2026, 1, 2), Colour.RED, Address(post_code="N1"), Reference(uri="u", media_type="m")
    )
    result = NodeResult[Order](node="A.B", status="success", output=order)
    assert from_json(NodeResult[Order], json.loads(json.dumps(to_json(result)))) == result


@given(json_values)
def test_any_json_content_survives_the_round_trip(value):
    message = Message(role="user", content=value, metadata={"key_name": value})
    assert from_json(Message, json.loads(dump_json(to_json(message)))) == message


def test_other_collections_keep_wire_names_and_sets_have_one_order():
    reference = Reference(uri="u", media_type="t")
    assert to_json(deque([reference])) == to_json({reference}) == [{"uri": "u", "mediaType": "t"}]
    assert to_json(set("hgfedcba")) == list("abcdefgh")


def test_text_that_cannot_be_decoded_is_explained():
    with pytest.raises(ContractError, match="lone surrogate"):
        from_json(str, "\ud800")


def circular():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"x": [math.nan]}, "not a JSON number"),
        (Message(role="user", content=math.inf), "not a JSON number"),
        ({1: "x"}, "keys must be strings"),
        (object(), "type object has no JSON form"),
        (circular(), "contains itself"),
        ({"x": itertools.count()}, "Make a list of it"),
        (deque([(n for n in itertools.count())]), "Make a list of it"),
    ],
)
def test_what_is_not_json_is_refused(value, message):
    with pytest.raises(ContractError, match=message):
        to_json(value)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (
            {"sources": [{"role": "usr", "content": "x"}]},
            "sources[0].role: input should be 'system', 'user', 'assistant' or 'tool'",
        ),
        ({"sources": [{"uri": 1}]}, "sources[0].uri: input should be a valid string"),
        ({"sources": [{"role": "user"}]}, "sources[0].content: field required"),
        ({"sources": "secret"}, "sources: input should be a valid array"),
        ({"ttlMs": "5"}, "ttlMs: input should be a valid integer"),
        ({"ttl": 5}, "ttl: unknown field"),
    ],
)
def test_error_names_the_field_and_the_closest_arm_and_never_the_value(data, message):
    with pytest.raises(ContractError) as caught:
        from_json(Request, data)
    assert str(caught.value) == f"Invalid Request: {message}"


def test_unknown_fields_can_be_ignored():
    assert from_json(Reference, {"uri": "u", "newer": 1}, ignore_unknown=True) == Reference(uri="u")


def test_unwrap_gives_the_output_or_raises_with_the_code():
    assert NodeResult(node="A.B", status="success", output=0).unwrap() == 0
    with pytest.raises(DittoError, match="too slow") as caught:
        NodeResult(node="A.B", status="timeout", error=ErrorInfo(code="TIMEOUT", message="too slow")).unwrap()
    assert caught.value.code == "TIMEOUT"


def test_canonical_json_prints_and_sorts_as_javascript_does():
    numbers = [1.0, -0.0, 1e20, 1e21, 1e-7, 0.00001, 1.5e300]
    assert canonical_json(numbers) == "[1,0,100000000000000000000,1e+21,1e-7,0.00001,1.5e+300]"
    assert canonical_json({"\uff5e": "é", "\U0001f600": "\ud800"}) == '{"\U0001f600":"\\ud800","\uff5e":"é"}'
    expected = "f4f7e767b9a1966921d93f1818bb0238c1633ed715f29a789b4e3a624ab16512"
    assert digest(Message(role="user", content="hello")) == expected


def test_schema_is_enforced_and_its_references_are_never_fetched():
    with pytest.raises(ContractError, match=r"\$\.n: 'x' is not of type 'integer'"):
        schema_validator({"properties": {"n": {"type": "integer"}}})({"n": "x"})
    with pytest.raises(ContractError, match="Invalid JSON Schema"):
        schema_validator({"type": "whole number"})
    with pytest.raises(ContractError, match="does not hold"):
        schema_validator({"$ref": "urn:example:elsewhere"})({})


def test_missing_extra_gives_the_install_command():
    with pytest.raises(MissingExtraError, match=r"pip install .ditto-trio\[redis\]"), needs_extra("redis"):
        import no_such_module  # noqa: F401
