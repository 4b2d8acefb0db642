"""An agent hands a case that is beyond it to a person, with a summary. The person's reply ends the run."""

from dataclasses import dataclass

import anyio

from ditto_trio import Agent, Plan, Runtime, StepTimeoutError
from ditto_trio.checkpoints import Checkpoint, RunPausedError, SqliteCheckpointStore
from ditto_trio.testing import ScriptedProvider

A_DAY = 24 * 60 * 60


@dataclass
class Triage:
    needs_a_person: bool
    text: str  # the answer, or else a summary for the person


script = ScriptedProvider(Triage(False, "We open at nine."), Triage(True, "Says that order 7 caught fire."))
desk = Agent(script, instructions="Answer, but leave safety and legal matters to staff.", output_type=Triage)


async def support(plan: Plan, message: str) -> str:
    triage = (await desk.run(message, on=plan)).output
    if not triage.needs_a_person:
        return f"agent: {triage.text}"
    try:
        return f"staff: {await plan.ask({'summary': triage.text}, type=str, timeout=A_DAY)}"
    except StepTimeoutError:
        return "Nobody could answer in time. Please ring us."


async def main() -> None:
    async with SqliteCheckpointStore(":memory:") as store, Runtime() as runtime:
        for number, message in enumerate(["When do you open?", "My toaster caught fire!"]):
            case = Checkpoint(store, f"case-{number}")
            try:
                print(await runtime.plan(support, message, checkpoint=case))
            except RunPausedError as pause:  # nothing runs while the case waits, and any process may go on
                (ticket,) = pause.questions
                print(f"handed over: {ticket.content}")
                await case.answer(ticket.id, "Unplug it. We will collect it today.")
                print(await runtime.plan(support, message, checkpoint=case))


if __name__ == "__main__":
    anyio.run(main, backend="trio")
