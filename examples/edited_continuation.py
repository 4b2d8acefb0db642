"""A person edits a draft halfway through a durable run, and the run goes on from their version."""

from dataclasses import dataclass

import anyio

from ditto_trio import Agent, NodeType, Plan, Runtime, WorkerContext, define_worker, from_json, to_json
from ditto_trio.checkpoints import Checkpoint, RunPausedError, SqliteCheckpointStore
from ditto_trio.testing import ScriptedProvider


@dataclass
class Letter:
    subject: str
    text: str


SEND = NodeType("MAIL.SEND", Letter, type(None))
# The script has one reply, which is enough: a resume reads the draft from the store.
writer = Agent(ScriptedProvider(Letter("Your order", "It is late. Too bad.")), output_type=Letter)


async def send(letter: Letter, ctx: WorkerContext) -> None:
    print(f"sent: {letter.text}")


async def write_to_customer(plan: Plan, topic: str) -> None:
    draft = await writer.run(topic, on=plan)
    edited = await plan.ask(to_json(draft.output), type=Letter)  # an edit that is no Letter is refused
    await plan.invoke(SEND, edited)


async def main() -> None:
    mail = define_worker("MAIL", nodes={SEND: send})
    async with SqliteCheckpointStore(":memory:") as store, Runtime(workers=[mail]) as runtime:
        checkpoint = Checkpoint(store, "letter-1")
        try:
            await runtime.plan(write_to_customer, "Order 7 is late.", checkpoint=checkpoint)
        except RunPausedError as pause:
            (question,) = pause.questions
            draft = from_json(Letter, question.content)
            print(f"draft: {draft.text}")
            await checkpoint.answer(question.id, Letter(draft.subject, "It is late, and we are sorry."))
        await runtime.plan(write_to_customer, "Order 7 is late.", checkpoint=checkpoint)


if __name__ == "__main__":
    anyio.run(main, backend="trio")
