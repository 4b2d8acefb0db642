"""The choices of an `Agent` in the loop: its hooks, its answers, its sub-agents and its handoffs."""

import inspect
import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeAlias

from ditto_trio._support.messages import parse_answer
from ditto_trio._support.text import well_formed
from ditto_trio._support.usage import DEFAULT_MAX_TOKENS
from ditto_trio.contracts import (
    ConfigError,
    ContractError,
    DittoError,
    Message,
    NodeResult,
    RunStoppedError,
    from_json,
)
from ditto_trio.runtime import Graph, Plan, StepEvent, StepOptions, WorkerContext
from ditto_trio.workers.infer import SAMPLE, GenerationConfig, SampleInput, SampleOutput, cost_of
from ditto_trio.workers.interaction import TOOL, ExternalResult, ToolContext, ToolError, ToolInput

from ._action import Action
from ._calls import Caller, awaited
from ._conversation import log_of
from ._events import ReasoningDelta, TextDelta, ToolEnded, ToolStarted
from ._hooks import HookContext
from ._log import digest
from ._loop import AgentLoop, Route, delta_in, reply_in, waiting_status
from ._outcomes import AgentError
from ._spending import Spending
from ._stage import Role
from ._thread import Thread

MODEL_TIMEOUT = 600.0
_LONGEST_REPLY = 128_000  # tokens. With more than this left, a reply needs no cap
_HOOK_GRAPH = "agent.hook"


Delegate: TypeAlias = Callable[[Plan, "Turns", Action], Awaitable[str]]


class Gone(Exception):
    """A sub-agent that the code no longer has has come to the end of what was stored of it."""


@dataclass(slots=True)
class _Sampling:
    """A model call that is under way."""

    request: SampleInput
    pieces: list[str] = field(default_factory=list)


class Turns(AgentLoop):
    """One agent's part in a thread. It ends with `output`, or with the next agent's name in `handoff`."""

    graphs = "agent"
    slip_codes = ("INVALID_ARGUMENTS",)

    output: object = None
    handoff: str | None = None
    _system: list[Message] | None = None
    _reserved = False  # a step of the limit, for this turn's model call
    _restored = False  # this turn's reply

    def __init__(
        self,
        thread: Thread,
        name: str,
        role: Role,
        spending: Spending,
        delegate: Delegate,
    ) -> None:
        self.thread, self.role, self.agent = thread, role, role.kit.agent
        self.who = f"The model of {name}"
        self.path = (*thread.above, name)
        self.depth = min(thread.depth, math.inf if self.agent.max_depth is None else self.agent.max_depth)
        self._run, self.spending, self._delegate = thread.run, spending, delegate
        self._origin: dict[str, Any] = {"agent": self.path, "within": thread.within}
        self._emit = self._run.emit
        self._sampling: StepOptions = {"handler": role.models.sample} if role.models else {}
        self._written: list[str] = []  # of this turn's reply, with its reasoning
        self._hook_requests: dict[str, SampleInput] = {}  # by step id
        self._hook_calls: dict[str, _Sampling] = {}  # by the id of the graph's run
        approver = self._run.approver or self.agent.approver or thread.approver
        self.caller = Caller(
            role,
            self._run.deps,
            approver,
            self._run.stage.remote_tools,
            isinstance(self._run.stage.runner, WorkerContext),
            self._origin,
            self._emit,
        )
        super().__init__(self.agent.retries, self._sampling, {})

    # The request

    async def next_request(self) -> SampleInput:
        steered = self.plan.recall(f"reply {self.turn}")
        if steered is not None:  # the reply is stored, so this request is only for the record
            self.thread.take_steering(self.transcript, steered)
            return self._plain_request()
        if self.thread.gone:
            raise Gone
        self._check_going_on()
        if self._system is None:
            self._system = await self._instructions()
        self.thread.take_steering(self.transcript)
        request = self._plain_request()
        for hook in self.agent.before_model:
            request = await self._apply(hook, request)
        self.spending.check(going_on=True)  # hooks and other agents may have spent in the meantime
        self.spending.reserve(1)
        self._reserved = True
        return self._within_budget(request)

    def _check_going_on(self) -> None:
        if self._run.failure is not None:  # the run is lost, so no agent in it starts anything new
            raise self._run.failure
        self.spending.check(going_on=True)

    def release(self) -> None:
        """Give back the step that was set aside for this turn's model call."""
        if self._reserved:
            self._reserved = False
            self.spending.reserve(-1)

    def _plain_request(self) -> SampleInput:
        role = self.role
        offers = [*role.offers, *(role.below if self.depth > 0 else ())]
        return SampleInput(
            messages=[*(self._system or ()), *self.transcript.messages],
            model=role.model,
            generation=self.agent.generation,
            actions=offers or None,
            output_schema=role.kit.output_schema,
            timeout=MODEL_TIMEOUT,
            cache_prompt=True,
            keep_slips=True,
        )

    async def _instructions(self) -> list[Message]:
        text = self.agent.instructions
        if callable(text):
            text = await awaited(text(self._run.deps))
        if not isinstance(text, str | None):
            raise ConfigError(
                f"The instructions of {self.agent.name} gave a {type(text).__name__}, not a string."
            )
        return [Message(role="system", content=well_formed(text))] if text else []

    def _within_budget(self, request: SampleInput) -> SampleInput:
        if (left := self.spending.tokens_left) == math.inf:
            return request
        generation = request.generation or GenerationConfig()
        wanted = generation.max_tokens or self.plan.services.config.infer.generation.max_tokens
        if not wanted and left > _LONGEST_REPLY:
            return request
        wanted = wanted or (self.role.models.max_tokens if self.role.models else DEFAULT_MAX_TOKENS)
        return replace(request, generation=replace(generation, max_tokens=int(min(wanted, left))))

    async def _apply(self, hook: Any, request: SampleInput) -> SampleInput:
        name = getattr(hook, "__name__", type(hook).__name__)
        ctx = HookContext(
            deps=self._run.deps,
            agent=self.path,
            step=self.turn,
            usage=self._run.spending.usage,
            history=self.thread.history,
            sample=partial(self._sample_for_hook, name),
        )
        log = log_of(self.thread.history)
        summary = log.summary
        changed = await awaited(hook(request, ctx))
        if log.summary is not summary:
            self.thread.keep_summary()
        if not isinstance(changed, SampleInput):
            raise ConfigError(f"The hook {name} must return the request, not {type(changed).__name__}.")
        return changed if changed.keep_slips else replace(changed, keep_slips=True)

    async def _sample_for_hook(self, name: str, request: SampleInput) -> SampleOutput:
        self.spending.check(going_on=True)
        request = replace(
            request, model=request.model or self.role.model, timeout=request.timeout or MODEL_TIMEOUT
        )
        id = digest(request.messages)  # so that a resume never gives it the reply to another question
        sent = self._hook_requests[id] = self._within_budget(request)
        options: StepOptions = {"label": name, **self._sampling}
        graph = Graph[int](_HOOK_GRAPH).node(id, SAMPLE, [], lambda *_: sent, **options)
        unpriced = self.spending.unpriced
        reply = reply_in((await self.guarded(lambda: self.plan.run(graph, self.turn)))[id])
        if self.spending.unpriced > unpriced:
            await self._price(reply)
        return reply

    # The reply

    def hear(self, event: StepEvent) -> None:
        if event.graph_id != _HOOK_GRAPH:
            return super().hear(event)
        if event.kind == "started":
            self._hook_calls[event.run_id] = _Sampling(self._hook_requests[event.step_id])
        elif event.kind == "report":
            self._hook_calls[event.run_id].pieces.append(delta_in(event.payload)[1])
        elif call := self._hook_calls.pop(event.run_id, None):
            self.spending.charge(call.request, call.pieces, event.payload, is_step=False)

    def on_delta(self, kind: object, text: str) -> None:
        self._written.append(text)
        if self._emit is not None:
            event = TextDelta if kind == "text_delta" else ReasoningDelta
            self._emit(event(text, self.turn, agent=self.path, within=self.thread.within))

    def count(self, result: NodeResult[SampleOutput] | None, *, started: bool) -> None:
        self.release()
        written, self._written, self._restored = self._written, [], not started
        if started:
            self.spending.charge(self.request, written, result, is_step=True)
            if result is not None and result.status == "success":
                self.plan.remember(f"reply {self.turn}", self.thread.steered)

    async def check_reply(self, reply: SampleOutput) -> None:
        if self._restored:
            return
        await self._price(reply)
        self.spending.check(going_on=False)
        if reply.finish_reason == "length":
            problem = "The reply reached its token limit. Raise generation.max_tokens or max_total_tokens=."
            raise AgentError(problem, code="MAX_TOKENS")

    async def _price(self, reply: SampleOutput) -> None:
        if self.spending.needs_prices and (reply.usage is None or reply.usage.cost is None):
            if (cost := await cost_of(reply)) is None:
                problem = f"max_cost cannot be kept: {reply.model or reply.provider} has no known price."
                raise AgentError(problem, code="COST_UNAVAILABLE")
            self.spending.add_price(cost)

    async def fault_in(self, reply: SampleOutput, *, accepted: bool) -> str | None:
        if accepted and self.thread.within:  # its caller may have read it, so today's type has no say
            return None
        if self._restored and not accepted:
            self.spending.check(going_on=False)
        if reply.finish_reason == "length":  # only on a resume, which may have a higher limit
            return "Your reply was cut off. Give the whole answer again."
        if not reply.text.strip():
            return "Your reply was empty. Answer, or call a tool."
        output: object = reply.text
        if self.agent.output_type is not str:
            try:
                output = from_json(self.agent.output_type, parse_answer(reply.text), lenient=True)
            except ContractError as error:
                return f"Your answer does not fit its schema. Correct it: {error}"
            except ValueError:
                return "Your answer is not JSON. Reply with nothing but JSON that fits the schema."
        self.output = output
        return None if accepted else await self._check_output(output)

    async def _check_output(self, output: object) -> str | None:
        if (check := self.agent.check_output) is None:
            return None
        parameters = inspect.signature(check).parameters.values()
        wants_context = (
            sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters) > 1
        )
        try:
            verdict = await awaited(
                check(output, ToolContext(self._run.deps)) if wants_context else check(output)
            )
        except (ValueError, ToolError) as error:
            verdict = str(error) or False
        if verdict is False or (isinstance(verdict, str) and verdict and verdict is not output):
            return f"Your answer was refused. {well_formed(verdict or 'Correct it.')}"
        return None

    def is_over(self, *, answered: bool) -> bool:
        return self.handoff is not None or (answered and self.thread.end_unless_steered())

    # The calls

    def route(self, waiting: Sequence[Action]) -> dict[str, Route]:
        self._check_going_on()  # no call runs whose result the model could not be shown
        kit, routes = self.role.kit, dict[str, Route]()
        for action in waiting:
            name, task = action.call.name, action.call.arguments.get("task")
            if action.slip or name not in (*kit.below, *kit.handoffs):
                routes[action.call.id] = {}
            elif name in kit.below and isinstance(task, str) and task.strip():
                routes[action.call.id] = {"agent": name}
            elif name in kit.below:
                routes[action.call.id] = {"slip": f"{name} did not run. It needs a task, as a string."}
        if routes:
            return routes
        # Only handoffs are left, and every other call has ended.
        return {action.call.id: {"handoff": kit.handoffs[action.call.name].name} for action in waiting}

    def add_step(self, graph: Graph[Any], action: Action, route: Route) -> Graph[Any]:
        call = action.call
        action.slip = route.get("slip", action.slip)
        to = route.get("handoff")
        if to is not None and self.handoff is None:
            self.handoff, result = to, action.result(content=f"{to} has the conversation from here on.")
        elif to is not None:
            result = action.failure("ALREADY_HANDED_OFF", f"The conversation went to {self.handoff} instead.")

        async def answer(input: ToolInput, ctx: WorkerContext) -> ExternalResult:
            return await self.caller.answer(action, ctx) if to is None else result

        tool = self.role.kit.tools.get(call.name)
        harmless = bool(route or action.slip or (tool and tool.idempotent))
        return graph.node(
            call.id,
            TOOL,
            [],
            lambda *_: ToolInput(call=call),
            label=call.name,
            handler=answer,
            idempotent=harmless,
        )

    async def run_calls(self, plan: Plan, routes: Mapping[str, Route]) -> None:
        steps = {id: route for id, route in routes.items() if "agent" not in route}
        branches = [
            partial(self._consult, action)
            for id, action in self.actions.items()
            if "agent" in routes.get(id, ())
        ]
        if not branches:
            return await super().run_calls(plan, steps)
        if steps:
            branches.append(partial(super().run_calls, routes=steps))
        await plan.gather(*(partial(self._branch, branch) for branch in branches))

    async def _branch(self, branch: Callable[[Plan], Awaitable[None]], plan: Plan) -> None:
        try:
            await branch(plan)
        except Exception as error:
            if _status_after(error) == "failed":
                self._run.failure = self._run.failure or error
            raise

    async def _consult(self, action: Action, plan: Plan) -> None:
        note = f"consulted {self.turn} {action.call.id}"
        if plan.recall(note):
            action.say("unknown")
        else:
            self.on_start(action)
        try:
            action.observe(action.result(content=await self._delegate(plan, self, action)))
            plan.remember(note, True)
        except Gone:
            action.observe(action.turned_down())
        except BaseException as error:
            action.say(_status_after(error))
            raise
        finally:
            self.on_end(action)

    def on_start(self, action: Action) -> None:
        super().on_start(action)
        if self._emit is not None:
            self._emit(ToolStarted(action.call, **self._origin))

    def on_end(self, action: Action) -> None:
        if action.status == "paused":
            self._run.paused.append(action.call)
        elif action.undecided and action.observation is None:
            action.say("not_started")
        super().on_end(action)
        if self._emit is not None and action.started and action.status != "paused":
            self._emit(
                ToolEnded(action.call, action.status, action.message.content, action.code, **self._origin)
            )

    def explain(self, error: Exception) -> AgentError:
        if culprit := self.culprit(error):
            who = f"The {'approver of' if culprit.undecided else 'tool'} {culprit.call.name}"
            return AgentError(f"{who} raised {type(error).__name__}.", code="TOOL_FAILED")
        if isinstance(error, DittoError):
            return AgentError(str(error), code=error.code)
        return AgentError(
            f"A step of {self.agent.name} raised {type(error).__name__}.", code="EXECUTION_FAILED"
        )


def _status_after(error: BaseException) -> str:
    failed = isinstance(error, Exception) and not isinstance(error, RunStoppedError)
    return waiting_status(error) or ("failed" if failed else "cancelled")
