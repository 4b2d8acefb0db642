"""Answer from a web search, and accept only sources that the search really gave.

`Shelf` and the script stand in for a search service and a model. For Brave, use
`create_brave_search_provider(api_key=...)` from the same package as `create_web_search_tool`.
"""

from dataclasses import dataclass

import anyio

from ditto_trio import Agent, Runtime, SandboxPolicy, ToolCall, WorkerContext
from ditto_trio.testing import ScriptedProvider
from ditto_trio.workers.interaction import create_web_search_tool

PAGE = {"title": "Tides", "url": "https://sea.example/tides", "snippet": "The Moon causes the tides."}


@dataclass
class Answer:
    text: str
    sources: list[str]


class Shelf:
    origin = "https://search.example"

    def __init__(self) -> None:
        self.found: set[str] = set()

    async def search(self, query: str, limit: int, ctx: WorkerContext) -> list[dict[str, str]]:
        pages = [PAGE] if "tides" in query else []
        self.found.update(page["url"] for page in pages)
        return pages


async def main() -> None:
    shelf = Shelf()

    def check_sources(answer: Answer) -> None:
        if invented := sorted(set(answer.sources) - shelf.found):
            print("sent back for citing", *invented)
            raise ValueError(f"No search gave {invented}. Cite only pages that you found.")

    script = ScriptedProvider(
        ToolCall(id="a", name="web_search", arguments={"query": "what causes tides"}),
        Answer("The Moon.", ["https://moon.example/made-up"]),
        Answer("The Moon.", [PAGE["url"]]),
    )
    agent = Agent(
        script, tools=[create_web_search_tool(shelf)], output_type=Answer, check_output=check_sources
    )
    # The search service is a network origin, so the sandbox has to allow it.
    async with Runtime(sandbox=SandboxPolicy(tools=["web_search"], network=[shelf.origin])) as runtime:
        answer = (await agent.run("What causes the tides?", on=runtime)).output
    print(answer.text, *answer.sources)


if __name__ == "__main__":
    anyio.run(main, backend="trio")
