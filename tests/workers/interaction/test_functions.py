import datetime
import re
import threading
from dataclasses import dataclass, replace
from functools import partial

import pytest
from pydantic import BaseModel, model_validator

from ditto_trio.contracts import ConfigError, ContractError, from_json
from ditto_trio.workers.interaction import ToolContext, as_tool, create_interaction_worker, tool
from tests.support.tool_calls import call, runtime_with

pytestmark = pytest.mark.anyio


@dataclass
class Shop:
    owner: str

    @tool
    def greet(self, name: str) -> str:
        return f"{self.owner} greets {name}"

    @tool(requires_approval=True)
    async def close(self, ctx: "ToolContext[Shop]") -> None: ...

    @tool
    @classmethod
    def kind(cls) -> str:
        return cls.__name__

    @tool
    @staticmethod
    def double(n: int) -> int:
        return 2 * n


class Stay(BaseModel):
    day: datetime.date
    nights: int

    @model_validator(mode="before")
    @classmethod
    def passes_it_on(cls, data):
        return data


def owner(greeting: str, ctx: ToolContext[Shop]) -> str:
    return f"{greeting} {ctx.deps.owner}, from {ctx.call and ctx.call.id}"


def search(account: str, query: str, key: str = "none") -> str:
    """Search an account."""
    return f"{account} {query} {key}"


def test_a_tool_can_still_be_called_as_the_function():
    assert tool(owner)("Hi", ToolContext(Shop("Ada"))) == "Hi Ada, from None"
    assert (Shop("Ada").greet(name="Bo"), Shop.kind(), Shop.double(2)) == ("Ada greets Bo", "Shop", 4)


async def test_a_tool_in_a_class_is_bound_to_each_instance():
    ada, eve = Shop("Ada"), Shop("Eve")
    tools = [ada.greet, replace(eve.greet, name="other"), Shop.kind, ada.double]
    assert ada.close.requires_approval
    async with runtime_with(tools=tools) as runtime:
        assert (await call(runtime, "greet", name="Bo")).content == "Ada greets Bo"
        assert (await call(runtime, "other", name="Bo")).content == "Eve greets Bo"
        assert (await call(runtime, "kind")).content == "Shop"
        assert (await call(runtime, "double", n=2)).structured_content == 4


async def test_what_a_partial_has_fixed_is_hidden_from_the_model_and_cannot_be_changed():
    mine = as_tool(partial(search, "mine", key="SECRET"))
    assert (mine.description, list(mine.input_schema["properties"])) == ("Search an account.", ["query"])
    assert "SECRET" not in repr(mine)
    async with runtime_with(tools=[mine]) as runtime:
        assert (await call(runtime, "search", query="q")).content == "mine q SECRET"
        assert (await call(runtime, "search", query="q", key="x")).error.code == "INVALID_ARGUMENTS"


def test_a_tool_made_from_a_tool_still_requires_approval():
    guarded = tool(search, requires_approval=True)
    assert as_tool(partial(guarded, "mine")).requires_approval
    assert tool(guarded, name="find").requires_approval


async def test_a_tool_gets_the_deps_and_the_model_does_not_see_them():
    assert list(as_tool(owner).input_schema["properties"]) == ["greeting"]
    async with runtime_with(tools=[owner], deps=Shop("Ada")) as runtime:
        assert (await call(runtime, "owner", greeting="Hi")).content == "Hi Ada, from call-1"


def lock(name: str, guard: threading.Event, size: int): ...


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"tools": [owner]}, "owner needs deps of type Shop, but none were given"),
        ({"tools": [owner], "deps": "Ada"}, "they are of type str"),
        ({"tools": [Shop.greet]}, "Take it from an instance"),
        ({"tools": [lock]}, "The parameter guard of the tool lock has no JSON form"),
    ],
)
def test_bad_set_up_is_refused_by_name(options, expected):
    with pytest.raises(ConfigError, match=expected):
        create_interaction_worker(**options)


@pytest.mark.parametrize(
    "sections",
    [
        "Args:\n    city: Where to\n        look.\n    days (int): How far.\n\nReturns:\n    The sky.",
        "Parameters\n----------\ncity : str\n    Where to\n    look.\ndays : int\n    How far.\n\n"
        "Returns\n-------\nstr\n    The sky.",
        ":param city: Where to\n    look.\n:param int days: How far.\n:returns: The sky.",
    ],
    ids=["google", "numpy", "sphinx"],
)
def test_a_docstring_describes_each_parameter_once(sections):
    def forecast(city: str, days: int): ...

    forecast.__doc__ = f"Give a forecast.\n\nIt may be wrong.\n\n{sections}"
    made = tool(forecast)
    described = [each["description"] for each in made.input_schema["properties"].values()]
    assert described == ["Where to look.", "How far."]
    assert re.fullmatch(
        r"Give a forecast.\n\nIt may be wrong.\s+:?[Rr]eturns.*The sky.", made.description, re.S
    )
    assert "How far" not in made.description


async def test_arguments_that_meet_the_schema_are_accepted():
    def book(stay: Stay, rooms: int, note: str):
        return repr((stay.day, stay.nights, rooms, note))

    async with runtime_with(tools=[book]) as runtime:
        result = await call(
            runtime, "book", stay={"day": "2030-01-02", "nights": 2.0}, rooms=5.0, note="a\ud83d"
        )
    assert result.content == "(datetime.date(2030, 1, 2), 2, 5, 'a\ufffd')"


@pytest.mark.parametrize("wrong", [{"nights": "2"}, {"nights": 2.5}, {"nights": True}, {"day": "soon"}])
def test_lenient_decoding_still_refuses_what_the_type_does_not_allow(wrong):
    with pytest.raises(ContractError, match=next(iter(wrong))):
        from_json(Stay, {"day": "2030-01-02", "nights": 2} | wrong, lenient=True)
