"""A shop's support chat behind a login, in FastAPI.

    pip install . fastapi uvicorn
    python examples/chat_server.py           # prints an address to open, and two users' passwords

Anyone may ask for a refund, and only the manager may approve one. With no model in the environment (see
docs/models.md), a script stands in, which always asks to refund order 7.
"""

import argparse
import base64
import secrets
import socket
from collections.abc import Mapping

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import RedirectResponse

from ditto_trio import Agent, ToolCall, ToolContext, load_config
from ditto_trio.chat import Caller, create_chat_app
from ditto_trio.checkpoints import SqliteCheckpointStore
from ditto_trio.testing import ScriptedProvider
from ditto_trio.workers.infer import SampleInput
from ditto_trio.workers.interaction import tool

PASSWORDS = {user: secrets.token_urlsafe(9) for user in ("customer", "manager")}


@tool(requires_approval=True)
async def refund(order: int, ctx: ToolContext[str]) -> str:
    """Pay an order back."""
    return f"Order {order} was refunded to {ctx.deps}."


def script(request: SampleInput) -> object:
    if request.messages[-1].role == "tool":
        return f"The shop says: *{request.messages[-1].content}*"
    call = ToolCall(id=secrets.token_hex(8), name="refund", arguments={"order": 7})
    return ["No model is set up, so I follow a script, and refund **order 7**.", call]


def authenticate(headers: Mapping[str, str]) -> Caller | None:
    """Check HTTP Basic credentials. Yours would look up a session cookie or a token."""
    for user, password in PASSWORDS.items():
        expected = b"Basic " + base64.b64encode(f"{user}:{password}".encode())
        if secrets.compare_digest(headers.get("authorization", "").encode(), expected):
            return Caller(id=user, deps=user)
    return None


def may_approve(caller: Caller, call: ToolCall) -> bool:
    return caller.id == "manager"


def create_app(path: str) -> FastAPI:
    model = None if load_config().providers else ScriptedProvider(script, repeat=True)
    agent = Agent(model, name="support", instructions="Help with orders.", tools=[refund], deps_type=str)
    store = SqliteCheckpointStore(path)
    chat = create_chat_app(agent, store=store, authenticate=authenticate, may_approve=may_approve)
    app = FastAPI(lifespan=chat.lifespan)
    app.mount("/chat", chat)

    @app.get("/")
    async def log_in(request: Request) -> Response:
        if authenticate(request.headers) is None:
            return Response(status_code=401, headers={"WWW-Authenticate": 'Basic realm="shop"'})
        return RedirectResponse("/chat/")

    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--store", default="chats.db", metavar="FILE")
    options = parser.parse_args()
    listener = socket.create_server(("127.0.0.1", options.port))
    print(f"Chat at http://127.0.0.1:{listener.getsockname()[1]}")
    print("Log in as", " or ".join(f"{user}:{password}" for user, password in PASSWORDS.items()), flush=True)
    # Without the timeout, uvicorn would wait for every turn to end.
    config = uvicorn.Config(create_app(options.store), log_level="warning", timeout_graceful_shutdown=3)
    uvicorn.Server(config).run([listener])
