"""The flows of fixtures/react-runs-v1.sql. This file wrote it, run there on the first release."""

import sqlite3

import anyio

from ditto_trio import (
    Message,
    Runtime,
    SandboxPolicy,
    ToolCall,
    create_infer_worker,
    create_interaction_worker,
)
from ditto_trio.checkpoints import Checkpoint, RunPausedError, SqliteCheckpointStore
from ditto_trio.flows import Conversation, run_react_flow
from ditto_trio.testing import ScriptedProvider
from ditto_trio.workers.interaction import ask_for_approval, tool


def reply(request):
    name, last = request.messages[1].content, request.messages[-1]
    if last.role == "user":
        return ToolCall(id="a", name="look_up")
    return (
        ToolCall(id="b", name="refund", arguments={"name": name}) if last.content == "Lost" else last.content
    )


class Desk:
    def __init__(self, system, approval):
        self.effects, self.system, self.model = [], system, ScriptedProvider(reply, repeat=True)
        self.tools = [tool(self.look_up), tool(requires_approval=approval)(self.refund)]
        workers = [
            create_infer_worker(),
            create_interaction_worker(tools=self.tools, approver=ask_for_approval),
        ]
        self.runtime = Runtime(
            providers={"script": self.model}, sandbox=SandboxPolicy(tools=["*"]), workers=workers
        )

    async def look_up(self) -> str:
        self.effects.append("looked")
        return "Lost"

    async def refund(self, name: str) -> str:
        self.effects.append(name)
        return f"Paid {name}"

    async def serve(self, runner, name, **options):
        history = Conversation([Message(role="user", content=name)])
        result = await run_react_flow(
            runner, "Help", history=history, system=self.system, tools=self.tools, **options
        )
        return result.unwrap().text

    async def both(self, plan):
        async def serve(name):
            try:
                answers[name] = await self.serve(plan, name)
            except RunPausedError:
                answers[name] = None

        answers = {}
        async with anyio.create_task_group() as group:
            for name in "Alice", "Bob":
                group.start_soon(serve, name)
        return answers

    async def go(self, store, run):
        checkpoint = Checkpoint(store, run)
        if run == "both":
            return await self.runtime.plan(self.both, checkpoint=checkpoint)
        return await self.serve(self.runtime, run, checkpoint=checkpoint)


async def main():
    desk = Desk("It is Monday.", approval=True)
    async with SqliteCheckpointStore("scratch.db") as store, desk.runtime:
        for run in "Alice", "Bob", "Done", "both":
            try:
                await desk.go(store, run)
            except RunPausedError as pause:
                for question in pause.questions:
                    approved = question.content["call"]["arguments"]["name"] != "Bob"
                    await Checkpoint(store, run).answer(question.id, approved)
        await desk.go(store, "Done")
    database = sqlite3.connect("scratch.db")
    pragmas = [
        f"PRAGMA {name} = {database.execute(f'PRAGMA {name}').fetchone()[0]};"
        for name in ("application_id", "user_version")
    ]
    await anyio.Path("react-runs-v1.sql").write_text("\n".join([*pragmas, *database.iterdump(), ""]))
    database.close()
    await anyio.Path("scratch.db").unlink()


if __name__ == "__main__":
    anyio.run(main)
