"""One run of an agent, as a tree of plans.

An agent's plan is named after it. A sub-agent's plan is inside its caller's. The agents that a conversation
is handed to run one after another inside the plan of the first, so that handing to and fro adds no depth.
"""

import math
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, TypedDict, cast

import anyio

from ditto_trio._support.text import well_formed
from ditto_trio.contracts import (
    ConfigError,
    DittoError,
    Message,
    RunStoppedError,
    ToolCall,
    from_json,
    to_json,
)
from ditto_trio.runtime import Plan, RunOptions, Runtime, WorkerContext
from ditto_trio.workers.interaction import Approver, ToolContext

from ._action import Action
from ._conversation import Conversation, Prompt, log_of, messages_of
from ._events import ApprovalNeeded, HandedOff
from ._outcomes import AgentError, AgentResult, AgentStoppedError
from ._profile import Kit, Profile, Tree, check_limits
from ._spending import Limits, Spending
from ._stage import Role, Runner, Stage, own_stage, stage_on
from ._thread import Shared, Thread
from ._transcript import Transcript, open_transcript, starting_messages
from ._turns import Turns

MAX_STEPS = 50


class AgentOptions(RunOptions, total=False):
    """The keyword options of `Agent.run` and `Agent.stream`: those of any run, and these."""

    history: Conversation | None
    """Is read, and gets the prompt, each reply and each result as it comes."""
    on: "Runtime | Plan | WorkerContext | ToolContext[Any] | None"
    """What to run on, whose sandbox and workers then apply. Default: a runtime of the agent's own."""
    approver: Approver | None
    """In place of that of every agent in the run."""
    max_steps: float | None
    max_total_tokens: float | None
    max_cost: float | None
    timeout: float | None
    """These four replace the agent's."""


class Run:
    """Checks its arguments when it is made, and does nothing else until `finish` is awaited."""

    def __init__(
        self, tree: Tree, kept: Stage | None, prompt: Prompt, deps: object, given: AgentOptions
    ) -> None:
        if unknown := given.keys() - AgentOptions.__optional_keys__:
            known = ", ".join(sorted(AgentOptions.__optional_keys__))
            raise TypeError(f"Unknown option {min(unknown)!r}. The options are: deps, {known}.")
        check_limits(given)
        tree.check_deps(deps)
        self.on = _runner_of(given.get("on"))
        self.history = Conversation() if (history := given.get("history")) is None else history
        self._kept = kept
        self._prompt = messages_of(_spelled_out(prompt), self.history)
        self._timeout = given.get("timeout") or tree.top.timeout
        self._options = cast(
            RunOptions, {k: v for k, v in given.items() if k in RunOptions.__optional_keys__}
        )
        spending = Spending(_limits(tree.top, MAX_STEPS, given))
        self.shared = Shared(tree, deps, given.get("approver"), spending)
        self.thread = Thread(self.shared, self.history, spending, math.inf)

    @property
    def runtime(self) -> Runtime | None:
        """The open runtime that this will run on, if there is one."""
        runner = self._kept.runner if self.on is None and self._kept else self.on
        return runner if isinstance(runner, Runtime) else None

    async def finish(self) -> AgentResult[Any]:
        try:
            with _time_limit(self.shared.tree.top, self._timeout):
                async with self._stage() as self.shared.stage:
                    return await self._plan(self.shared.stage.runner)
        except AgentError as error:
            self._account_for(error)
            raise
        except RunStoppedError as error:
            stopped = AgentStoppedError(str(error))
            stopped.reason = error.reason
            raise self._account_for(stopped) from error
        except DittoError as error:
            self._announce(getattr(error, "questions", ()))
            raise
        finally:
            self.thread.end()

    def _stage(self) -> AbstractAsyncContextManager[Stage]:
        if self.on is not None:
            return stage_on(self.on, self.shared.tree)
        return own_stage(self.shared.tree) if self._kept is None else nullcontext(self._kept)

    async def _plan(self, runner: Runner) -> AgentResult[Any]:
        top, thread = self.shared.tree.top, self.thread

        async def converse(plan: Plan, prompt: list[Message]) -> AgentResult[Any]:
            return await _converse(plan, thread, top, prompt)

        # Only a durable plan can start several agents that have to be told apart.
        among_others = isinstance(runner, Plan) and runner.key is not None
        hint = self._hint() if among_others else None
        patient: RunOptions = {} if "wait_for_worker" in self._options else {"wait_while_busy": math.inf}
        options = patient | self._options
        return await runner.plan(converse, self._prompt, hint=hint, **_plan_of(top.name), **options)

    def _hint(self) -> tuple[object, object]:
        top = self.shared.tree.top
        instructions = top.instructions if isinstance(top.instructions, str) else None
        settings = [self.shared.deps, instructions, list(self.shared.tree.kits[top].tools)]
        return starting_messages(self.history, self._prompt), settings

    def _account_for(self, error: AgentError) -> AgentError:
        error.usage, error.history = self.shared.spending.usage, self.history
        return error

    def _announce(self, questions: Any) -> None:
        """Show the approvals that this run waits for. Other agents in the same durable run have theirs."""
        emit, own = self.shared.emit, to_json(self.shared.paused)
        for question in questions:
            asked = question.content
            if (
                emit
                and isinstance(asked, dict)
                and asked.get("type") == "approval"
                and asked.get("call") in own
            ):
                agent, within = asked.get("agent", [self.shared.tree.top.name]), asked.get("within", ())
                call = from_json(ToolCall, asked["call"])
                emit(ApprovalNeeded(call, question.id, agent=tuple(agent), within=tuple(within)))


async def _converse(plan: Plan, thread: Thread, first: Profile, prompt: list[Message]) -> AgentResult[Any]:
    """Let `first`, or whoever has the conversation, answer the prompt."""
    peers = thread.run.tree.peers.get(first, {first.name: first})
    with open_transcript(thread.history, plan, prompt) as transcript:
        thread.keep_in(plan)
        if (name := plan.recall("first")) is None:
            name = thread.history.agent if thread.history.agent in peers else first.name
            plan.remember("first", name)
        thread.approver = first.approver or thread.approver
        agent, count = first, 0
        try:
            while True:
                # If a stored handoff names an agent that has gone, the one before goes on in its place.
                agent = first if name == first.name else peers.get(name, agent)
                role = thread.run.stage.roles.get(agent) or _no_role(agent)
                own = (
                    thread.spending
                    if agent is first
                    else Spending(_limits(agent, math.inf, {}), thread.spending)
                )
                turns = Turns(thread, name, role, own, _delegate)
                if count or name != first.name:
                    with _time_limit(agent, math.inf if agent is first else agent.timeout):
                        part = partial(_take_turns, turns, transcript)
                        text = await plan.plan(part, count, **_plan_of(name))
                else:
                    text = await _take_turns(turns, transcript, plan, count)
                if turns.handoff is None:
                    usage = thread.spending.usage
                    return AgentResult(
                        output=turns.output, text=text, usage=usage, history=thread.history, agent=agent.name
                    )
                name, count = turns.handoff, count + 1
                log_of(thread.history).agent = name
                if thread.run.emit and any(action.started for action in turns.actions.values()):
                    thread.run.emit(HandedOff(name, agent=turns.path, within=thread.within))
        finally:
            thread.end()
            thread.take_steering(transcript)  # what the user said is kept, even if no model has read it


async def _take_turns(turns: Turns, transcript: Transcript, plan: Plan, handoffs: int) -> str:
    if turns.spending is not turns.thread.spending:
        turns.spending.keep_in(plan)
    try:
        return (await turns.run(plan, transcript)).text
    finally:
        turns.release()


async def _delegate(plan: Plan, caller: Turns, action: Action) -> str:
    """Run a sub-agent on the task of a call, and give its answer as text."""
    call, outer = action.call, caller.thread
    known = caller.role.kit.below.get(call.name)
    agent = known or Profile(name=call.name, retries=math.inf)
    thread = Thread(
        outer.run,
        Conversation(),
        Spending(_limits(agent, math.inf, {}), caller.spending),
        caller.depth - 1,
        above=caller.path,
        within=(*outer.within, call.id),
        approver=caller.caller.approver,
        gone=known is None,
    )

    async def converse(plan: Plan, turn: int, id: str) -> str:
        task = Message(role="user", content=well_formed(call.arguments["task"]))
        return (await _converse(plan, thread, agent, [task])).text

    with _time_limit(agent, agent.timeout):
        return await plan.plan(converse, caller.turn, call.id, **_plan_of(call.name))


@contextmanager
def _time_limit(agent: Profile, seconds: float) -> Iterator[None]:
    with anyio.move_on_after(seconds) as timer:
        yield
    if timer.cancelled_caught:
        problem = f"The agent {agent.name} did not finish in {seconds:g} s. Raise timeout=."
        raise AgentError(problem, code="TIMEOUT")


class _PlanOptions(TypedDict):
    name: str
    max_graphs: float
    strict: bool


def _plan_of(name: str) -> _PlanOptions:
    return {"name": f"agent {name}", "max_graphs": math.inf, "strict": False}


def _no_role(agent: Profile) -> Role:
    return Role(Kit(agent), None, None, {}, (), ())


def _limits(agent: Profile, steps: float, given: Any) -> Limits:
    def chosen(name: str, default: float) -> float:
        return next((each for each in (given.get(name), getattr(agent, name)) if each is not None), default)

    return Limits(
        agent.name,
        chosen("max_steps", steps),
        chosen("max_total_tokens", math.inf),
        chosen("max_cost", math.inf),
    )


def _spelled_out(prompt: Prompt) -> Prompt:
    """Put the two forms of a prompt that only an `Agent` takes into those that the flow takes too."""
    if isinstance(prompt, list | tuple) and prompt and all(isinstance(part, str) for part in prompt):
        return "\n".join(prompt)  # as in ["What is this?", *pictures], with no pictures
    return [prompt] if isinstance(prompt, Message) else prompt


def _runner_of(on: object) -> Runner | None:
    runner = on.step if isinstance(on, ToolContext) else on
    if not isinstance(runner, Runtime | Plan | WorkerContext | None):
        raise ConfigError(f"on= takes a Runtime, a Plan or a handler's context, not {type(on).__name__}.")
    return runner
