"""An agent whose model obeys the user's last message, and a program that serves it.

python -m tests.support.shop uvicorn|hypercorn|fastapi STORE FOLDER LEASE
"""

import socket
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import anyio

from ditto_trio import Agent, Message, ToolCall, ToolContext
from ditto_trio._support.messages import media_in, text_of
from ditto_trio.chat import Caller, create_chat_app
from ditto_trio.cli._runs import store_at
from ditto_trio.workers.infer import InferError, SampleOutput
from ditto_trio.workers.interaction import tool


class Model:
    """`say TEXT` says it, `call a b` calls those tools, and `ask TASK` gives a task to the clerk."""

    def __init__(self):
        self.requests = []
        self.is_down = True
        self.writing = 0

    async def invoke(self, request, report):
        self.requests.append(request)
        last, said, calls = request.messages[-1], [], []

        async def say(text):
            said.append(text)
            await report({"type": "text_delta", "delta": text})

        def call(name, **arguments):
            calls.append(
                ToolCall(id=f"c{len(request.messages)}-{len(calls)}", name=name, arguments=arguments)
            )

        order, _, rest = text_of(last.content).partition(" ")
        if last.role == "tool":
            await say(f"Result: {text_of(last.content)}")
        elif files := media_in(last.content):
            await say(f"I see {files[0]['mediaType']} {files[0].get('data') or files[0]['url']}")
        elif order == "call":
            await report({"type": "reasoning_delta", "delta": "A tool will know."})
            await say("One moment.")
            for name in rest.split():
                call(name, order=7)
        elif order == "ask":
            call("clerk", task=rest)
        elif order == "history":
            await say(" ".join(map(brief, request.messages)))
        elif order in ("hang", "count", "ponder"):
            self.writing += 1
            try:
                if order != "ponder":
                    await say(rest or "Once upon")
                while True:
                    await anyio.sleep(0.05)
                    if order == "count":
                        await say(f"\n\nLine {len(said)}")
            finally:
                self.writing -= 1
        elif order == "flaky" and self.is_down:
            self.is_down = False
            await say("Half an ans")
            raise InferError("The key sk-secret was refused.", code="MODEL_DOWN")
        elif "empty" not in [each.content for each in request.messages]:
            await say(rest or order)
        return SampleOutput(
            message=Message(role="assistant", content="".join(said)),
            finish_reason="action_request" if calls else "stop",
            action_requests=tuple(calls) or None,
        )


def brief(message):
    notes = message.metadata or {}
    return "denied" if notes.get("denied") else notes.get("status", message.role)


def shop(model, folder):
    """Give the agent. Its tools note what they do in the file `effects`."""

    def note(line):
        with (folder / "effects").open("a") as effects:
            print(line, file=effects)

    async def look_up(order: int) -> str:
        """Say what became of an order."""
        return f"Order {order} has shipped."

    async def wait(order: int) -> str:
        """Wait for ever."""
        note("waiting")
        try:
            await anyio.sleep_forever()
        finally:
            note("ended")

    @tool(requires_approval=True)
    async def refund(order: int, ctx: ToolContext[str]) -> str:
        """Pay an order back."""
        note(f"refunded by {ctx.deps}")
        return f"Order {order} was refunded."

    tools = [look_up, wait, refund]
    clerk = Agent(model, name="clerk", description="Does chores.", tools=tools, deps_type=str)
    return Agent(model, name="shop", tools=[*tools, clerk], deps_type=str)


def effects(folder):
    path = folder / "effects"
    return path.read_text().splitlines() if path.exists() else []


async def authenticate(headers):
    user = headers.get("X-User")
    return Caller(id=user, deps=user) if user else None


async def serve(kind, place, folder, lease):
    store, agent = store_at(place, create=True), shop(Model(), folder)
    app = create_chat_app(agent, store=store, deps="the owner", lease=float(lease))
    listener = socket.create_server(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"

    @asynccontextmanager
    async def lifespan(_):
        async with store, agent:
            print(url, flush=True)
            yield
            await app.wait_for_turns()

    if kind == "hypercorn":
        import hypercorn.trio

        config = hypercorn.Config.from_mapping(bind=f"fd://{listener.detach()}", loglevel="WARNING")
        async with lifespan(None):
            return await hypercorn.trio.serve(app, config)
    import uvicorn

    if kind == "uvicorn":
        async with lifespan(None):
            return await uvicorn.Server(uvicorn.Config(app, log_level="warning")).serve([listener])
    from fastapi import FastAPI

    site, url = FastAPI(lifespan=lifespan), f"{url}/help/chat"
    site.mount("/help/chat", app)
    await uvicorn.Server(uvicorn.Config(site, log_level="warning", timeout_graceful_shutdown=0)).serve(
        [listener]
    )


if __name__ == "__main__":
    kind, place, folder, lease = sys.argv[1:]
    anyio.run(serve, kind, place, Path(folder), lease, backend="trio" if kind == "hypercorn" else "asyncio")
