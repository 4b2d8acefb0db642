"""Never run. mypy and pyright must complain of the lines that end in "wrong", and of no others."""

from functools import partial
from typing import Any, assert_type

from ditto_trio.workers.interaction import RegisteredTool, ToolContext, ToolLike, tool


class Shop:
    @tool
    def stock(self, item: str, ctx: "ToolContext[Shop]") -> int:
        return 1

    def hours(self) -> str:
        return ""


class BigShop(Shop): ...


class Bank: ...


@tool
def last(order: int, context: ToolContext[Shop]) -> str:
    return ""


@tool(requires_approval=True)
async def first(context: ToolContext[Shop], order: int) -> str:
    return ""


@tool
def middle(order: int, ctx: ToolContext[Shop], limit: int = 1) -> str:
    return ""


@tool
def plain(order: int) -> str:
    return ""


@tool
def loose(order: Any, **more: Any) -> str:
    return ""


@tool
def anything(value: object) -> str:
    return ""


@tool
def nothing() -> str:
    return ""


def bare(order: int) -> str:
    return ""


written = RegisteredTool(name="a", input_schema={}, execute=print)
assert_type(plain(order=1), str)
old: list[RegisteredTool] = [last, plain]
right: list[ToolLike[BigShop]] = [last, first, middle, Shop().stock]
free: list[ToolLike[Bank]] = [plain, loose, anything, nothing, bare, written, partial(bare, 1), Shop().hours]
a: list[ToolLike[Bank]] = [last]  # wrong
b: list[ToolLike[Bank]] = [first]  # wrong
c: list[ToolLike[None]] = [middle]  # wrong
d: list[ToolLike[Bank]] = [Shop().stock]  # wrong
