"""A chat page with an agent that you can interrupt.

    pip install ".[server]" starlette        # and uvicorn, for --backend asyncio
    python examples/chat_server.py           # then open http://127.0.0.1:8000

Stop, a new message, a closed tab and SIGTERM each end the model call and the tools, and the chat goes on from
what really happened. With no model in the environment (see docs/agents.md), a scripted one stands in.
There is no login: whoever can reach the port can use the model.
"""

import argparse
import json
import re
import signal
import socket
import sys
import uuid
from collections.abc import Awaitable, Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any

import anyio
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from ditto_trio import (
    DittoError,
    Message,
    RunStoppedError,
    Runtime,
    RuntimeClosedError,
    StepEvent,
    StopSignal,
    ToolCall,
    create_infer_worker,
    create_interaction_worker,
    load_config,
)
from ditto_trio.flows import Conversation, ReactResult, run_react_flow
from ditto_trio.workers import infer
from ditto_trio.workers.interaction import tool

MAX_CHATS = 200  # the one that was used longest ago makes room
MAX_MESSAGES = 200  # in one chat
MAX_BODY_BYTES = 16_384
TURN_SECONDS = 300


@tool
async def clock() -> str:
    """Give the server's date and time."""
    return f"{datetime.now():%A %d %B %Y, %H:%M:%S}"


@tool
async def timer(seconds: int) -> str:
    """Wait for a number of seconds."""
    await anyio.sleep(max(seconds, 0))
    return f"{seconds} seconds have passed."


TOOLS = [clock, timer]


class ScriptedModel:
    """Uses both tools whatever is said, and then reads out their results, slowly enough to be interrupted."""

    async def invoke(self, request: infer.SampleInput, report: Any) -> infer.SampleOutput:
        calls: tuple[ToolCall, ...] = ()
        if request.messages[-1].role == "user":
            number = re.search(r"\d{1,3}", request.messages[-1].content)
            seconds = int(number[0]) if number else 5
            text = f"No model is set up, so I follow a script: read the clock, and wait {seconds} seconds."
            calls = (
                ToolCall(id=uuid.uuid4().hex, name="clock"),
                ToolCall(id=uuid.uuid4().hex, name="timer", arguments={"seconds": seconds}),
            )
        else:
            now, waited = (message.content for message in request.messages[-2:])
            text = f"When you asked it was {now}, and now {waited} Ask again, and press Stop at any point."
        for word in re.findall(r"\S+\s*", text):
            await report({"type": "text_delta", "delta": word})
            await anyio.sleep(0.05)
        return infer.SampleOutput(
            message=Message(role="assistant", content=text),
            finish_reason="action_request" if calls else "stop",
            action_requests=calls or None,
        )


@dataclass
class Chat:
    history: Conversation = field(default_factory=Conversation)
    stop: StopSignal = field(default_factory=StopSignal)  # that of the latest turn
    busy: anyio.Lock = field(default_factory=anyio.Lock)

    async def turn(self, runtime: Runtime, text: str) -> ReactResult:
        self.stop.stop(grace=0)  # a new message cuts in
        stop = self.stop = StopSignal()
        async with self.busy:
            return await run_react_flow(
                runtime, text, tools=TOOLS, history=self.history, timeout=TURN_SECONDS, signal=stop
            )

    def rows(self) -> Iterator[dict[str, Any]]:
        """Give the history as the page shows it."""
        calls = {}
        for message in self.history.messages:
            notes = message.metadata or {}
            calls |= {call["id"]: call for call in notes.get("actionRequests", [])}
            if message.role == "tool":
                call = calls[notes["actionRequestId"]]
                yield {"role": "tool", **call, "status": notes["status"], "text": message.content}
            elif message.content:
                yield {"role": message.role, "text": message.content, "interrupted": "interrupted" in notes}


def updates(event: StepEvent) -> Iterator[dict[str, Any]]:
    """Give what the page needs to know of one event."""
    if event.graph_id == "react.actions":
        status = event.payload.status if event.kind == "ended" and event.payload else event.status
        yield {"type": "status", "id": event.step_id, "status": status}
    elif event.kind == "report" and event.payload["type"] == "text_delta":
        yield {"type": "text", "text": event.payload["delta"]}
    elif event.status == "succeeded":
        for call in event.payload.output.action_requests or ():
            yield {"type": "call", "id": call.id, "name": call.name, "arguments": call.arguments}


def stream_turn(runtime: Runtime, chat: Chat, text: str) -> ASGIApp:
    # Not a StreamingResponse, which may notice a closed tab only when it next has something to send.
    async def respond(scope: Scope, receive: Receive, send: Send) -> None:
        async def tell(update: dict[str, Any], *, more: bool = True) -> None:
            data = f"data: {json.dumps(update)}\n\n".encode()
            await send({"type": "http.response.body", "body": data, "more_body": more})

        async def cancel_when_the_tab_closes() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            group.cancel_scope.cancel()

        headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-store")]
        async with anyio.create_task_group() as group:
            group.start_soon(cancel_when_the_tab_closes)
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            note = None
            try:
                async with runtime.stream(chat.turn, runtime, text) as events:
                    async for event in events:
                        for update in updates(event):
                            await tell(update)
                if error := events.result.error:
                    print(f"A turn ended with {error.code}: {error.message}", file=sys.stderr)
                    note = f"The agent could not finish ({error.code}). The server's log says why."
            except (RunStoppedError, RuntimeClosedError) as stopped:
                by_user = isinstance(stopped, RunStoppedError) and stopped.reason == "stopped"
                note = "Stopped." if by_user else "The server is shutting down."
            await tell({"type": "end", "rows": list(chat.rows()), "note": note}, more=False)
            group.cancel_scope.cancel()

    return respond


async def read_text(request: Request) -> str:
    # Another site's page cannot send this content type without the browser asking us first.
    if request.headers.get("content-type", "").split(";")[0].lower() != "application/json":
        raise HTTPException(415, "Send application/json.")
    body = b""
    async for chunk in request.stream():
        if len(body := body + chunk) > MAX_BODY_BYTES:
            raise HTTPException(413, f"A message may have at most {MAX_BODY_BYTES} bytes.")
    try:
        text: str = json.loads(body)["text"]
        if text.strip().encode():
            return text
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        pass
    raise HTTPException(400, 'Send {"text": "..."}, with some text.')


def create_app(runtime: Runtime, chats: dict[str, Chat], hosts: list[str]) -> Starlette:
    async def page(request: Request) -> Response:
        return FileResponse(Path(__file__).with_suffix(".html"))

    async def show(request: Request) -> Response:
        chat = chats.get(str(request.path_params["id"]))
        return JSONResponse({"rows": list(chat.rows()) if chat else []})

    async def say(request: Request) -> ASGIApp:
        id, text = str(request.path_params["id"]), await read_text(request)
        if id not in chats and len(chats) >= MAX_CHATS:
            idle = next((other for other, chat in chats.items() if not chat.busy.locked()), None)
            if idle is None:
                raise HTTPException(503, "The server is full. Try again in a moment.")
            del chats[idle]
        chat = chats[id] = chats.pop(id, None) or Chat()
        if len(chat.history.messages) >= MAX_MESSAGES:
            raise HTTPException(409, "This chat is full. Start a new one.")
        return stream_turn(runtime, chat, text)

    async def stop(request: Request) -> Response:
        if chat := chats.get(str(request.path_params["id"])):
            chat.stop.stop(grace=0)
        return Response(status_code=204)

    routes = [
        Route("/", page),
        Route("/chats/{id:uuid}", show),
        Route("/chats/{id:uuid}", say, methods=["POST"]),
        Route("/chats/{id:uuid}/stop", stop, methods=["POST"]),
    ]
    return Starlette(routes=routes, middleware=[Middleware(TrustedHostMiddleware, allowed_hosts=hosts)])


async def serve_with_hypercorn(
    app: Any, listener: socket.socket, until: Callable[[], Awaitable[None]]
) -> None:
    import hypercorn.trio

    config = hypercorn.Config.from_mapping(bind=f"fd://{listener.detach()}", loglevel="WARNING")
    await hypercorn.trio.serve(app, config, shutdown_trigger=until)


async def serve_with_uvicorn(app: Any, listener: socket.socket, until: Callable[[], Awaitable[None]]) -> None:
    import uvicorn

    class Server(uvicorn.Server):
        capture_signals: Any = nullcontext  # `until` has them

    server = Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=3))
    async with anyio.create_task_group() as group:
        group.start_soon(server.serve, [listener])
        await until()
        server.should_exit = True


async def serve(options: argparse.Namespace, runtime: Runtime, chats: dict[str, Chat]) -> None:
    async def until_a_signal() -> None:
        await anext(signals)
        # Before the web server begins to wait for its requests, which are these turns.
        await runtime.close(timeout=0)

    # Checking the Host header keeps out pages that point a name of their own at this machine.
    hosts = ["127.0.0.1", "localhost"] if options.host == "127.0.0.1" else ["*"]
    web_server = serve_with_hypercorn if options.backend == "trio" else serve_with_uvicorn
    with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        async with runtime:
            print(f"Chat at http://{options.host}:{options.listener.getsockname()[1]}", flush=True)
            await web_server(create_app(runtime, chats, hosts), options.listener, until_a_signal)


def load(path: Path | None) -> dict[str, Chat]:
    if path is None:
        return {}
    if not path.exists():
        save(path, {})  # so that a path that cannot be written is found out now
    try:
        saved = json.loads(path.read_text(encoding="utf-8-sig"))
        return {id: Chat(Conversation.from_json(history)) for id, history in saved.items()}
    except (ValueError, AttributeError, DittoError) as error:
        sys.exit(f"{path} does not hold saved chats, and was left as it is: {error}")


def save(path: Path, chats: dict[str, Chat]) -> None:
    draft = path.with_name(f"{path.name}.new")
    draft.write_text(json.dumps({id: chat.history.to_json() for id, chat in chats.items()}))
    draft.replace(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--backend", choices=["trio", "asyncio"], default="trio", help="hypercorn or uvicorn")
    parser.add_argument("--save", type=Path, metavar="FILE", help="keep the chats there between runs")
    options = parser.parse_args()
    try:
        config, chats = load_config(), load(options.save)
        options.listener = socket.create_server((options.host, options.port))
    except (DittoError, OSError, OverflowError) as error:
        sys.exit(f"Cannot start: {error}")
    runtime = Runtime(
        config=config,
        providers={} if config.providers else {"script": ScriptedModel()},
        sandbox=replace(config.sandbox, tools=[each.name for each in TOOLS]),
        workers=[create_infer_worker(), create_interaction_worker(tools=TOOLS)],
    )
    try:
        anyio.run(serve, options, runtime, chats, backend=options.backend)
    finally:
        if options.save:
            save(options.save, chats)


if __name__ == "__main__":
    main()
