"""The agent loop: ask a model, run the calls that it asks for, and go round again until it answers.

Invariants:

1. The plan only decides what runs next. All that is learned comes in through `hear`, which the runtime calls
   in the step's own task at the moment that it happens. So no stop comes between a result and its entry in
   the history.
2. A stored reply is a fact. A graph is known by its turn's number and by its calls, never by the request.
3. What is decided about a stored reply is stored too: where each call goes, and whether an answer will do.
   So other tools, limits or checks cannot lead a resume past a step that has run or that waits.
4. The loop ends with an answer or raises, which leaves a durable run open.
"""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, ClassVar, TypeAlias

from ditto_trio._support.failures import ScriptAssertionError
from ditto_trio.contracts import ContractError, DittoError, JsonObject, Message, NodeResult, RunStoppedError
from ditto_trio.runtime import Graph, Plan, RunOptions, StepEvent, StepOptions
from ditto_trio.workers.infer import SAMPLE, SampleInput, SampleOutput
from ditto_trio.workers.interaction import ExternalResult

from ._action import Action
from ._outcomes import AgentError
from ._transcript import Transcript

Route: TypeAlias = JsonObject
"""Where a call goes, in the words of the loop's subclass. It is stored."""


class AgentLoop(ABC):
    """The turns of one agent in one plan. A subclass says what to ask, where calls go, and when to stop."""

    graphs: ClassVar[str]
    """The ids of its graphs are this, with ".sample" and ".actions"."""
    slip_codes: ClassVar[tuple[str, ...]] = ()
    """Answers to calls that count as the model's slips, besides those that the model call itself found."""

    plan: Plan
    transcript: Transcript
    request: SampleInput
    who = "The model"
    turn = 0
    latest = Message(role="assistant", content="")
    """The model's latest reply, whole or not."""
    acting = False
    """Whether it is the calls that run, and not the model."""

    def __init__(self, retries: float, sample_options: StepOptions, waiting: RunOptions) -> None:
        self.actions: dict[str, Action] = {}  # those of this turn, by call id
        self._retries = retries
        self._waiting = waiting
        self._pieces: list[str] | None = None  # of the reply that is being written
        self._refusal: AgentError | None = None
        self._sample_options: StepOptions = {"label": "model", **sample_options}
        self._sample_id, self._actions_id = f"{self.graphs}.sample", f"{self.graphs}.actions"

    async def run(self, plan: Plan, transcript: Transcript) -> SampleOutput:
        """Take turns until `is_over`, and give the last reply."""
        self.plan, self.transcript = plan, transcript
        plan.listen(self.hear)
        sample: Graph[int] = Graph(self._sample_id)
        sample = sample.node("sample", SAMPLE, [], lambda *_: self.request, **self._sample_options)
        slips = 0
        while True:
            self.turn += 1
            reply = await self._ask(sample)
            slip = await (self._act() if self.actions else self._judge_answer(reply))
            slips = slips + 1 if slip else 0
            went_on = any(plan.recall(f"{note} {self.turn + 1}") is not None for note in ("calls", "answer"))
            if slips > self._retries and not went_on:
                problem = f"{self.who} slipped {slips} times in a row. Raise retries=. The last time: {slip}"
                raise AgentError(problem, code="TOO_MANY_RETRIES")
            if slip and not self.actions:
                transcript.add([Message(role="user", content=slip, metadata={"retry": True})])
            if self.is_over(answered=not (slip or self.actions)):
                return reply

    # What a subclass decides

    @abstractmethod
    async def next_request(self) -> SampleInput:
        """Give this turn's request."""

    @abstractmethod
    def count(self, result: NodeResult[SampleOutput] | None, *, started: bool) -> None:
        """Take in the end of a model call. It has no result if it was cut short, and no start if restored."""

    @abstractmethod
    async def check_reply(self, reply: SampleOutput) -> None:
        """Raise if the loop must not go on from this reply."""

    @abstractmethod
    async def fault_in(self, reply: SampleOutput, *, accepted: bool) -> str | None:
        """Tell the model what is wrong with an answer. `accepted` says that an earlier attempt took it."""

    @abstractmethod
    def route(self, waiting: Sequence[Action]) -> dict[str, Route]:
        """Choose the calls that run next, side by side, and give their routes by call id. Or raise."""

    @abstractmethod
    def add_step(self, graph: Graph[Any], action: Action, route: Route) -> Graph[Any]:
        """Give the graph with a step for this call, under the call's id."""

    @abstractmethod
    def explain(self, error: Exception) -> AgentError:
        """Give the error that ends the run because a step has raised."""

    def is_over(self, *, answered: bool) -> bool:
        """Say whether this turn was the last."""
        return answered

    def result_of(self, action: Action, output: Any) -> ExternalResult:
        """Give the answer in a step's output, or raise `ContractError`."""
        if not isinstance(output, ExternalResult) or output.call_id != action.call.id:
            raise ContractError("It is not the result of this call.")
        return output

    def refuse(self, reply: SampleOutput) -> str | None:
        """Say why a reply's calls cannot even enter the history."""
        blank = any(not call.id.strip() for call in reply.action_requests or ())
        return "gave a call a blank id" if blank else None

    def on_reply(self, reply: SampleOutput) -> None:  # noqa: B027 (optional)
        """Take in a reply that has entered the history, with its `actions`."""

    def on_delta(self, kind: object, text: str) -> None:  # noqa: B027 (optional)
        """Take in a piece of the reply."""

    def on_start(self, action: Action) -> None:
        """Enter in the history that a call has started."""
        action.started = True
        action.say("unknown")  # what a copy that is saved now must say if the process dies
        self.transcript.replace(action.place, action.message)

    def on_end(self, action: Action) -> None:
        """Enter in the history what became of a call."""
        self.transcript.replace(action.place, action.message)

    async def run_calls(self, plan: Plan, routes: Mapping[str, Route]) -> None:
        """Run some of this turn's calls as one graph."""
        chosen = [action for id, action in self.actions.items() if id in routes]
        graph: Graph[Any] = Graph(self._actions_id)
        for action in chosen:
            graph = self.add_step(graph, action, routes[action.call.id])
        calls = [self.turn, [action.call for action in chosen]]
        await self.guarded(lambda: plan.run(graph, calls, **self._waiting))

    # Deciding

    async def _ask(self, sample: Graph[int]) -> SampleOutput:
        self.acting, self.actions = False, {}
        self.request = await self.next_request()
        results = await self.guarded(lambda: self.plan.run(sample, self.turn))
        reply = reply_in(results["sample"])
        if self._refusal is not None:
            raise self._refusal
        await self.check_reply(reply)
        return reply

    async def _judge_answer(self, reply: SampleOutput) -> str | None:
        note = f"answer {self.turn}"
        stored = self.plan.recall(note)
        fault: str | None = stored or await self.fault_in(reply, accepted=stored is not None)
        if stored != (fault or ""):
            self.plan.remember(note, fault or "")
        return fault

    async def _act(self) -> str | None:
        self.acting = True
        note = f"calls {self.turn}"
        stored, waiting = self.plan.recall(note, []), list(self.actions.values())
        done: list[Mapping[str, Route]] = []
        while waiting:
            done.append(routes := stored[len(done)] if len(done) < len(stored) else self.route(waiting))
            if len(done) > len(stored):
                self.plan.remember(note, done)
            await self.run_calls(self.plan, routes)
            for action in waiting:
                if action.halts and action.observation and (error := action.observation.error):
                    raise AgentError(f"{action.call.name}: {error.message}", code=error.code)
            waiting = [action for action in waiting if action.call.id not in routes]
        slipped = (
            action for action in self.actions.values() if action.slip or action.code in self.slip_codes
        )
        return next((str(action.message.content) for action in slipped), None)

    async def guarded(self, work: Callable[[], Awaitable[Any]]) -> Any:
        """Run a graph. A stop, a pause and a test's failed assertion pass, and other errors are explained."""
        try:
            return await work()
        except ScriptAssertionError:
            raise
        except Exception as error:
            from_tool = any(action.error is error for action in self.actions.values())
            if (waiting_status(error) or isinstance(error, RunStoppedError)) and not from_tool:
                raise
            raise self.explain(error) from error

    def culprit(self, error: Exception) -> Action | None:
        """Give the call whose step raised this. On a replay the error is a copy, so the status tells."""
        unanswered = [action for action in self.actions.values() if action.observation is None]
        replayed = [
            each for each in unanswered if each.error is None and each.status in ("failed", "unknown")
        ]
        return next((action for action in unanswered if action.error is error), next(iter(replayed), None))

    # Learning

    def hear(self, event: StepEvent) -> None:
        """Take in an event of one of the plan's graphs."""
        if event.graph_id == self._sample_id:
            if event.kind == "report":
                kind, text = delta_in(event.payload)
                if text and self._pieces is not None:
                    if kind == "text_delta":
                        self._pieces.append(text)
                    self.on_delta(kind, text)
            elif event.kind == "started":
                self._pieces = []
            else:
                self._reply_ended(event.payload)
        elif event.graph_id == self._actions_id and event.kind != "report":
            self._follow(self.actions[event.step_id], event)

    def _reply_ended(self, result: NodeResult[SampleOutput] | None) -> None:
        pieces, self._pieces = self._pieces, None
        self.count(result, started=pieces is not None)
        reply = result.output if result is not None and result.status == "success" else None
        if reply is None:
            return self._cut_short("".join(pieces or ()))
        self.latest = reply.message
        if fault := self.refuse(reply):
            self._refusal = AgentError(f"The model {fault}.", code="INVALID_MODEL_OUTPUT")
            return self._cut_short(reply.text)
        first, slips = len(self.transcript.messages) + 1, reply.slips or {}
        for place, call in enumerate(reply.action_requests or (), first):
            action = self.actions[call.id] = Action(call, place, slips.get(call.id))
            if action.slip:
                action.unoffered = all(tool.name != call.name for tool in self.request.actions or ())
        # A blank reply that will be asked for again is left out, since some vendors refuse to read one.
        if self.actions or reply.text.strip() or not self._retries:
            self.transcript.add([reply.message], [action.message for action in self.actions.values()])
        self.on_reply(reply)

    def _cut_short(self, text: str) -> None:
        if text.strip():
            self.latest = Message(role="assistant", content=text, metadata={"interrupted": True})
            self.transcript.add([self.latest])

    def _follow(self, action: Action, event: StepEvent) -> None:
        if event.kind == "started":
            return self.on_start(action)
        if event.status == "succeeded" or event.payload is not None:
            try:
                action.observe(self.result_of(action, event.payload))
            except ContractError:
                problem = f"{action.call.name} ran, but its result cannot be read."
                action.observe(action.failure("INVALID_RESULT", problem, "unknown"))
        else:
            action.error = event.error
            # A failure that a resume replays has neither a start nor an error.
            never_ran = event.status == "failed" and not action.started and event.error is not None
            action.say("not_started" if never_ran else event.status)
        self.on_end(action)


def waiting_status(error: BaseException) -> str | None:
    """Give "paused" or "unknown" for the errors of a durable run that waits, and `None` for others."""
    # By the code of the class, since checkpoints may not be loaded and any error may be given such a code.
    code = type(error).code if isinstance(error, DittoError) else None
    return "paused" if code == "RUN_PAUSED" else "unknown" if code == "UNKNOWN_OUTCOME" else None


def reply_in(result: NodeResult[SampleOutput]) -> SampleOutput:
    """Give the reply of a model call, or raise its failure as an `AgentError`."""
    try:
        return result.unwrap()
    except DittoError as error:
        failure = AgentError(str(error), code=error.code)
        failure.retryable = bool(result.error and result.error.retryable)
        raise failure from error


def delta_in(payload: object) -> tuple[object, str]:
    """Give the kind and the text of what a model call reported."""
    if (type(payload) is dict or isinstance(payload, Mapping)) and type(text := payload.get("delta")) is str:
        return payload.get("type"), text
    return None, ""
