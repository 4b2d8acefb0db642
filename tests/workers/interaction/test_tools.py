import asyncio
import datetime
import enum
import threading
import time
from dataclasses import dataclass
from typing import Annotated

import anyio
import pytest
from pydantic import Field

from ditto_trio.contracts import (
    ConfigError,
    ContractError,
    ErrorInfo,
    NoWorkerAvailableError,
    PermissionDeniedError,
    Reference,
)
from ditto_trio.runtime import Graph, RunRecord, WorkerContext
from ditto_trio.sandbox import Sandbox, SandboxPolicy
from ditto_trio.workers import interaction
from ditto_trio.workers.interaction import (
    ExternalResult,
    InteractionError,
    RegisteredTool,
    ToolError,
    ToolRegistry,
    ToolResult,
    tool,
)
from tests.support.interaction import cancel_when
from tests.support.tool_calls import call, runtime_with, tool_input

pytestmark = pytest.mark.anyio


class Seat(enum.Enum):
    AISLE = "aisle"


@dataclass
class Guest:
    full_name: str
    seat: Seat


@tool
async def add(a: int, b: Annotated[int, Field(ge=0, description="Not negative.")] = 1) -> int:
    """Add two numbers."""
    return a + b


def returning(value):
    return RegisteredTool(name="give", input_schema={}, execute=lambda arguments, ctx: value)


def test_a_function_gives_the_name_the_description_and_the_schema():
    assert (add.name, add.description) == ("add", "Add two numbers.")
    assert add.input_schema == {
        "type": "object",
        "properties": {
            "a": {"type": "integer"},
            "b": {"type": "integer", "minimum": 0, "description": "Not negative.", "default": 1},
        },
        "required": ["a"],
        "additionalProperties": False,
    }


async def test_a_result_is_stamped_and_the_input_may_be_in_wire_shape():
    async with runtime_with(tools=[add]) as runtime:
        input = {"call": {"id": "7", "name": "add", "arguments": {"a": -1}}}
        result = await runtime.invoke("INTERACTION.ACT.TOOL", input)
    assert result == ExternalResult(call_id="7", source="add", status="success", structured_content=0)


async def test_a_plain_function_runs_in_a_thread_with_typed_arguments_and_the_context():
    seen = []

    @tool(name="book-table")
    def book(guests: "list[Guest]", ctx: "WorkerContext", day: datetime.date, size: int = Field(2, le=8)):
        seen.extend([guests, day, size, ctx.cancelled, threading.current_thread() is threading.main_thread()])
        return guests[0]

    assert list(book.input_schema["properties"]) == ["guests", "day", "size"]
    guest = {"full_name": "Ada", "seat": "aisle"}
    async with runtime_with(tools=[book]) as runtime:
        result = await call(runtime, "book-table", guests=[guest], day="2030-01-02")
        wrong = await call(runtime, "book-table", guests=[guest], day="tomorrow")
    assert seen == [[Guest("Ada", Seat.AISLE)], datetime.date(2030, 1, 2), 2, False, False]
    assert result.structured_content == guest
    assert wrong.error.code == "INVALID_ARGUMENTS"


async def test_a_bound_method_is_a_tool_and_its_parameters_may_have_any_name():
    class Shop:
        def order(self, fn: str, title: str, ctx: str) -> str:
            return fn + title + ctx

    async with runtime_with(tools=[tool(Shop().order)]) as runtime:
        assert (await call(runtime, "order", fn="a", title="b", ctx="c")).content == "abc"


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({}, "'a'"),
        ({"a": "1"}, "$.a"),
        ({"a": True}, "$.a"),
        ({"a": 1, "b": -1}, "$.b"),
        ({"a": 1, "c": 1}, "'c'"),
    ],
)
async def test_invalid_arguments_are_a_failed_result_that_names_them(arguments, named):
    async with runtime_with(tools=[add]) as runtime:
        result = await call(runtime, "add", **arguments)
    assert (result.status, result.error.code) == ("failed", "INVALID_ARGUMENTS")
    assert named in result.error.message


async def test_an_explicit_tool_runs_only_after_its_schema_and_its_validator():
    ran = []

    def validate(arguments):
        if arguments["n"] % 2:
            raise ToolError("n must be even.")

    async def execute(arguments, ctx):
        ran.append(arguments)

    schema = {"properties": {"n": {"type": "integer"}}, "required": ["n"]}
    even = RegisteredTool(name="even", input_schema=schema, validate=validate, execute=execute)
    async with runtime_with(tools=[even]) as runtime:
        assert (await call(runtime, "even", n="2")).error.code == "INVALID_ARGUMENTS"
        assert (await call(runtime, "even", n=1)).error.message == "n must be even."
        assert (await call(runtime, "even", n=2)).content == "Done."
    assert ran == [{"n": 2}]


async def test_an_error_on_purpose_is_data_and_any_other_is_raised():
    @tool
    def fail(on_purpose: bool):
        if on_purpose:
            raise ToolError("task-1 at /tmp/x\n is full. " + "x" * 600, code="FULL", retryable=True)
        raise ContractError("a bug in the tool")

    async with runtime_with(tools=[fail]) as runtime:
        error = (await call(runtime, "fail", on_purpose=True)).error
        with pytest.raises(ContractError, match="a bug"):
            await call(runtime, "fail", on_purpose=False)
    assert (error.code, error.retryable, len(error.message)) == ("FULL", True, 512)
    assert error.message.startswith("task-1 at /tmp/x is full.")


async def test_a_tool_result_passes_whole():
    references = (Reference(uri="file:a"),)
    given = ToolResult(content="", structured_content={"snake_key": 1}, references=references, metadata={})
    async with runtime_with(tools=[returning(given)]) as runtime:
        result = await call(runtime, "give")
    assert (result.content, result.structured_content) == ("", {"snake_key": 1})
    assert (result.references, result.metadata) == (references, {})


@pytest.mark.parametrize(
    "value",
    [
        ToolResult(),
        ToolResult(status="failed"),
        ToolResult(status="failed", error=ErrorInfo(code="two words", message="m")),
        ToolResult(status="unknown", error=ErrorInfo(code="C", message=" ")),
    ],
)
async def test_an_invalid_result_raises_and_says_that_the_tool_ran(value):
    async with runtime_with(tools=[returning(value)]) as runtime:
        with pytest.raises(InteractionError, match="give ran, but"):
            await call(runtime, "give")


async def test_a_blank_id_a_denial_and_an_unknown_tool_raise_in_that_order():
    async with runtime_with(tools=[add], sandbox=SandboxPolicy(tools=["absent"], mcp=["add"])) as runtime:
        with pytest.raises(ContractError, match=r"call\.id"):
            await runtime.invoke(interaction.TOOL, {"call": {"id": " ", "name": "add"}})
        for name in ("add", "neither"):
            with pytest.raises(PermissionDeniedError, match="tools="):
                await call(runtime, name, a=1)
        with pytest.raises(InteractionError, match="There are: none") as raised:
            await call(runtime, "absent")
        assert raised.value.code == "UNKNOWN_TOOL"


async def test_mcp_and_output_are_exposed_only_when_configured():
    async with runtime_with() as runtime:
        for node in (interaction.MCP, interaction.OUTPUT):
            with pytest.raises(NoWorkerAvailableError):
                await runtime.invoke(node, {})


async def test_a_registry_changes_while_the_worker_runs():
    registry = ToolRegistry([returning("hi")])
    async with runtime_with(tools=registry) as runtime:
        remove = registry.register(add)
        assert (await call(runtime, "add", a=1)).structured_content == 2
        remove()
        with pytest.raises(InteractionError):
            await call(runtime, "add", a=1)
    registry.register(add)
    remove()
    assert registry.list(Sandbox(".", SandboxPolicy(tools=["add"]))) == [add]


def untyped(a): ...
def variadic(*a: int): ...
def opaque(a: threading.Thread): ...
def undefined(a: "Missing"): ...  # noqa: F821


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: tool(untyped), "needs a type"),
        (lambda: tool(variadic), "by name"),
        (lambda: tool(opaque), "no JSON form"),
        (lambda: tool(undefined), "Missing"),
        (lambda: tool("name"), "takes a function"),
        (lambda: tool(lambda: 1), "1 to 64 letters"),
        (lambda: tool(lambda: 1, name="a", effects="read"), "effects"),
        (lambda: RegisteredTool(name="a", input_schema={"type": "obj"}, execute=print), "input_schema"),
        (lambda: ToolRegistry([add, add]), "Two tools"),
        (lambda: ToolRegistry([untyped]), "@interaction.tool"),
    ],
)
def test_a_wrong_tool_is_refused_when_it_is_defined(make, expected):
    with pytest.raises(ConfigError, match=expected):
        make()


@pytest.mark.parametrize(
    ("anyio_backend", "native"), [("trio", False), ("asyncio", False), ("asyncio", True)]
)
async def test_a_plain_tool_that_finishes_during_a_cancel_is_recorded_with_its_result(native):
    started, record = anyio.Event(), RunRecord()

    @tool
    def book(ctx: WorkerContext):
        anyio.from_thread.run_sync(started.set)
        while not ctx.cancelled:
            time.sleep(0.005)
        return "booked"

    graph = Graph("booking").node("book", interaction.TOOL, [], lambda *_: tool_input("book"))
    async with runtime_with(tools=[book]) as runtime:
        if native:
            task = asyncio.create_task(runtime.run(graph, None, record=record))
            await started.wait()
            task.cancel()
            await asyncio.wait([task])
        else:
            await cancel_when(started.wait, lambda: runtime.run(graph, None, record=record))
    assert (record.steps["book"].status, record.steps["book"].output.content) == ("succeeded", "booked")
