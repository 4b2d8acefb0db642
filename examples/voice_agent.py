"""The caller cuts in. The model stops at once, and the history keeps the booking and only what was heard."""

import math

import anyio

from ditto_trio import Agent, ToolCall
from ditto_trio.agents import Conversation, TextDelta
from ditto_trio.testing import ScriptedProvider


async def book(seats: int) -> str:
    """Book a table."""
    return f"Table 4 is booked for {seats}."


script = ScriptedProvider(
    ToolCall(id="a", name="book", arguments={"seats": 2}),
    ["You have table four. Our specials tonight are ", "soup, ", math.inf],
    "You are welcome.",
)
agent = Agent(script, tools=[book])


async def speak(prompt: str, history: Conversation, patience: float = math.inf) -> None:
    """Play a reply word by word. The model writes faster, so it is ahead when the caller cuts in."""
    heard: list[str] = []
    with anyio.CancelScope() as listening:
        async with agent.stream(prompt, history=history) as run:
            async for event in run:
                for word in event.text.split() if isinstance(event, TextDelta) else ():
                    await anyio.sleep(0.01)
                    heard.append(word)
                    if len(heard) == patience:
                        listening.cancel()  # as a voice detector would, from a task of its own
    if listening.cancelled_caught:
        history.cut_last_reply(" ".join(heard))


async def main() -> None:
    history = Conversation()
    async with agent:
        await speak("A table for two, please.", history, patience=4)
        await speak("Thanks, that is all.", history)
    for message in history.messages:
        if message.content:
            cut = " [interrupted]" if (message.metadata or {}).get("interrupted") else ""
            print(f"{message.role}: {message.content}{cut}")


if __name__ == "__main__":
    anyio.run(main, backend="trio")
