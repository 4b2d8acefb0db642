"""Brave's web search API as a search provider."""

import json
from collections.abc import Mapping, Sequence
from urllib.parse import urlencode

from ditto_trio._support.permissions import origin_of
from ditto_trio._support.rules import check_overrides
from ditto_trio._support.settings import WebSearch
from ditto_trio.contracts import ConfigError
from ditto_trio.runtime import WorkerContext

from ._contracts import ToolError
from ._web_search import WebSearchProvider


def create_brave_search_provider(
    *,
    api_key: str,
    base_url: str = "https://api.search.brave.com/res/v1",
    max_response_bytes: int | None = None,
) -> WebSearchProvider:
    """Give a provider for `create_web_search_tool` that asks Brave. It follows no redirect."""
    if not isinstance(api_key, str) or not api_key.strip():
        raise ConfigError("Brave search needs an api_key.")
    origin = origin_of(base_url)
    if origin is None:
        raise ConfigError("base_url must be a URL like https://host/res/v1, with no password.")
    if max_response_bytes is not None:
        check_overrides(WebSearch, max_response_bytes=max_response_bytes)
    return _Brave(api_key.strip(), origin, f"{base_url.rstrip('/')}/web/search", max_response_bytes)


class _Brave:
    def __init__(self, api_key: str, origin: str, url: str, max_bytes: int | None) -> None:
        self.origin = origin
        self._url = url
        self._headers = {"accept": "application/json", "x-subscription-token": api_key}
        self._max_bytes = max_bytes

    async def search(self, query: str, limit: int, ctx: WorkerContext) -> Sequence[Mapping[str, str]]:
        from html import unescape

        from ditto_trio._support.http import HttpClient, HttpError

        # With decorations, snippets come with <strong> tags around the query's words.
        url = f"{self._url}?{urlencode({'q': query, 'count': limit, 'text_decorations': 'false'})}"
        max_bytes = self._max_bytes or ctx.services.config.interaction.web_search.max_response_bytes
        try:
            async with HttpClient() as client, client.stream("GET", url, headers=self._headers) as response:
                if response.status != 200:
                    raise ToolError(f"Brave search answered with HTTP status {response.status}.")
                body = await response.read(max_bytes)
        except HttpError as error:
            raise ToolError(f"Brave search failed: {error}.") from None
        # When nothing is found, there is no `web` at all.
        rows = (json.loads(body).get("web") or {}).get("results", [])
        return [
            {"title": unescape(r["title"]), "url": r["url"], "snippet": unescape(r.get("description") or "")}
            for r in rows
        ]
