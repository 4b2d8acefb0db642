"""One support service for several shops: a typed answer, a sub-agent, photos, and refunds that staff approve.

    pip install . fastapi uvicorn
    uvicorn --app-dir examples support_service:app --timeout-graceful-shutdown 3

Start as many as you like in one folder, each with a `--port`, and they share its chats.db. Customers talk to
/chat/ai-sdk or /chat/ag-ui (see docs/chat.md), and staff to /approvals. Each sends one of the made-up tokens
below as their Authorization header. With no model set up (see docs/models.md), a script stands in.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, FastAPI, Header, HTTPException

from ditto_trio import Agent, ToolCall, ToolContext, load_config
from ditto_trio.agents import tool
from ditto_trio.chat import Caller, PendingApproval, create_chat_app
from ditto_trio.checkpoints import SqliteCheckpointStore
from ditto_trio.testing import ScriptedProvider
from ditto_trio.workers.infer import SampleInput


@tool(requires_approval=True)
async def refund(order: int, ctx: ToolContext[str]) -> str:
    """Pay an order back."""
    return f"Order {order} was refunded to {ctx.deps}."


def script(request: SampleInput) -> object:
    last, is_support = request.messages[-1], request.output_schema is not None
    if last.role == "tool":
        return Answer(str(last.content), "was refunded" in str(last.content)) if is_support else last.content
    name, arguments = ("billing", {"task": "Refund order 7."}) if is_support else ("refund", {"order": 7})
    return ToolCall(id=f"call-{len(request.messages)}", name=name, arguments=arguments)


@dataclass
class Answer:
    text: str
    refunded: bool


CUSTOMERS = {"Bearer ann": "acme/ann", "Bearer bob": "globex/bob"}  # an id begins with its shop
STAFF = {"Bearer sam": "acme/", "Bearer gus": "globex/"}


def authenticate(headers: Mapping[str, str]) -> Caller | None:
    customer = CUSTOMERS.get(headers.get("authorization", ""))
    return Caller(customer, deps=customer) if customer else None


def shop_of_staff(authorization: Annotated[str, Header()] = "") -> str:
    if authorization not in STAFF:
        raise HTTPException(403, "This is for staff.")
    return STAFF[authorization]


Shop = Annotated[str, Depends(shop_of_staff)]
model = None if load_config().providers else ScriptedProvider(script, repeat=True)
billing = Agent(model, name="billing", description="Makes refunds.", tools=[refund], deps_type=str)
support = Agent(model, name="support", tools=[billing], deps_type=str, output_type=Answer)
chat = create_chat_app(support, store=SqliteCheckpointStore("chats.db"), authenticate=authenticate)
app = FastAPI(lifespan=chat.lifespan)
app.mount("/chat", chat)


@app.get("/approvals")
async def approvals(shop: Shop) -> list[PendingApproval]:
    return await chat.list_approvals(owner_prefix=shop)


@app.post("/approvals/{id}")
async def decide(shop: Shop, id: str, owner: str, conversation_id: str, approved: bool) -> str:
    if owner.startswith(shop) and (
        status := await chat.decide(Caller(owner, deps=owner), conversation_id, id, approved=approved)
    ):
        return status
    raise HTTPException(404, "Your shop has no such approval open.")
