"""The `web_search` tool, over any search service."""

import logging
from collections.abc import Mapping, Sequence
from typing import Protocol

import anyio

from ditto_trio._support.permissions import origin_of
from ditto_trio._support.rules import SECONDS
from ditto_trio.contracts import JsonObject, Reference
from ditto_trio.runtime import WorkerContext

from ._contracts import ToolError, ToolResult
from ._results import failure
from ._tools import RegisteredTool

logger = logging.getLogger("ditto_trio.interaction")

_DEFAULT_LIMIT = 5
_MAX_WORDS = 75
_LONGEST = {"title": 256, "snippet": 2048}
_LONGEST_URL = 8192
_SCHEMA = {
    "type": "object",
    "properties": {
        "query": {"type": "string", "minLength": 1, "maxLength": 600},
        "limit": {"type": "integer", "minimum": 1, "maximum": 20, "default": _DEFAULT_LIMIT},
    },
    "required": ["query"],
    "additionalProperties": False,
}


class WebSearchProvider(Protocol):
    """A search service."""

    @property
    def origin(self) -> str:
        """The origin that it calls, which the sandbox's `network` permission must list."""
        ...

    async def search(self, query: str, limit: int, ctx: WorkerContext) -> Sequence[Mapping[str, str]]:
        """Give rows with a `title`, a `url` and a `snippet`. Only a `ToolError`'s text reaches the model."""
        ...


def create_web_search_tool(provider: WebSearchProvider, *, timeout: float | None = None) -> RegisteredTool:
    """Give the tool `web_search`. Any failure of the provider is a failed result, WEB_SEARCH_FAILED.

    A query is one line of up to 600 characters and 75 words, and `limit` is 1 to 20, by default 5. Titles are
    cut at 256 characters, and snippets at 2,048. Any failure of the service, a timeout included, is
    WEB_SEARCH_FAILED.
    """
    if timeout is not None:
        SECONDS.check("timeout", timeout)

    async def execute(arguments: JsonObject, ctx: WorkerContext) -> ToolResult:
        ctx.services.sandbox.require("network", provider.origin)
        query, limit = " ".join(arguments["query"].split()), int(arguments.get("limit", _DEFAULT_LIMIT))
        try:
            with anyio.move_on_after(timeout or ctx.services.config.interaction.web_search.timeout):
                return _result(query, limit, await provider.search(query, limit, ctx))
            reason = "The search took too long."
        except ToolError as error:
            reason = str(error)
        except Exception:
            logger.warning("The web search provider failed", exc_info=True)
            reason = "The search failed."
        return failure("WEB_SEARCH_FAILED", reason, retryable=False)

    return RegisteredTool(
        name="web_search",
        description="Search the web. Gives the title, the address and a snippet of each page found.",
        input_schema=_SCHEMA,
        validate=_check_query,
        execute=execute,
        effects=("read", "network"),
    )


def _check_query(arguments: JsonObject) -> None:
    query = arguments["query"].strip()
    if len(query.splitlines()) != 1 or len(query.split()) > _MAX_WORDS:
        raise ToolError(f"query must be one line of 1 to {_MAX_WORDS} words.", code="INVALID_ARGUMENTS")


def _result(query: str, limit: int, rows: Sequence[Mapping[str, str]]) -> ToolResult:
    results, truncated = [], len(rows) > limit
    for row in rows[:limit]:
        url = row["url"]
        if origin_of(url) is None or len(url) > _LONGEST_URL or not url.isprintable():
            raise ToolError("The search service gave an address that is not a plain http(s) URL.")
        texts = {name: " ".join(row[name].split()) for name in _LONGEST}
        truncated |= any(len(text) > _LONGEST[name] for name, text in texts.items())
        results.append({"url": url, **{name: text[: _LONGEST[name]] for name, text in texts.items()}})
    return ToolResult(
        structured_content={"query": query, "results": results, "truncated": truncated},
        references=[Reference(uri=url) for url in dict.fromkeys(result["url"] for result in results)],
    )
