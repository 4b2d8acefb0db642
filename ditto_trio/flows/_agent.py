"""The plan of one ReAct flow.

The plan only decides what runs next. All that is learned comes in through `_hear`, which the runtime calls
in the step's own task at the moment that it happens, so a stop cannot come between a result and its entry in
the history. Nothing that the plan decides depends on a clock or on which call ended first, so a checkpoint
can replay it.
"""

import logging
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple, TypeAlias

from ditto_trio._support.usage import total_tokens
from ditto_trio.contracts import DittoError, ErrorInfo, Message, NodeResult, ToolCall, Usage
from ditto_trio.runtime import Graph, Plan, RunOptions, StepEvent, StepOptions
from ditto_trio.runtime._describe.options import WhileBusy
from ditto_trio.workers.infer import SAMPLE, GenerationConfig, SampleInput, SampleOutput
from ditto_trio.workers.infer._budget import DEFAULT_MAX_TOKENS
from ditto_trio.workers.infer._usage import cost_nothing

from ._actions import Action
from ._conversation import Conversation

logger = logging.getLogger("ditto_trio.flows")

StopReason: TypeAlias = Literal[
    "completed",
    "max_steps",
    "max_action_calls",
    "max_tokens",
    "timeout",
    "cancelled",
    "dependency_failed",
    "error",
]

_SAMPLE_GRAPH = "react.sample"
_ACTIONS_GRAPH = "react.actions"


class Limits(NamedTuple):
    """What one flow may spend."""

    steps: float
    calls: float
    tokens: float
    seconds: float


class Agent:
    """The state of one call of the flow. It outlives the plan, so that a timeout can still give a result."""

    stop_reason: StopReason | None = None
    error: ErrorInfo | None = None
    latest = Message(role="assistant", content="")

    def __init__(
        self, history: Conversation, limits: Limits, idempotent: Collection[str], options: RunOptions
    ) -> None:
        self.samples: list[SampleOutput] = []
        self.usages: list[Usage | None] = []
        self.actions: dict[str, Action] = {}  # by call id, of every turn
        self._history = history
        self._limits = limits
        self._idempotent = idempotent  # names of tools
        self._options = options
        self._tokens_left = limits.tokens
        self._calls_left = limits.calls
        self._turn: list[Action] = []
        self._pieces: list[str] | None = None  # of the reply that is being written

    def stop(self, reason: StopReason, code: str, message: str) -> None:
        """End without an answer. The first reason stands."""
        if self.stop_reason is None:
            self.stop_reason, self.error = reason, ErrorInfo(code=code, message=message)

    async def react(self, plan: Plan, request: SampleInput, prompt: Sequence[Message]) -> None:
        """Be the plan. `request` holds all but the history, which changes between the attempts at a run."""
        self._plan, self._request = plan, request
        self._descriptors = {action.name: action for action in request.actions or ()}
        journal = plan._call.journal
        with self._history._write(None if journal is None else journal.key) as self._transcript:
            self._transcript.add(prompt)
            plan._listen(self._hear)
            sent = 0
            while self.stop_reason is None:
                news, sent = self._transcript.messages[sent:], len(self._transcript.messages)
                await self._sample(news)
                if self.stop_reason is None:
                    self._judge(self.samples[-1])
                if self.stop_reason is None:
                    await self._act()
        if journal is not None and self.error is not None:
            journal.leave_open()

    # Deciding

    async def _sample(self, news: Sequence[Message]) -> None:
        request = replace(
            self._request,
            messages=[*self._request.messages, *self._transcript.messages],
            generation=self._generation(),
        )
        # The graph's input is only what is new, so that a checkpoint's work stays linear in the history.
        graph = Graph[Any](_SAMPLE_GRAPH).node("sample", SAMPLE, [], lambda *_: request)
        await self._run(graph, news, "error", {})

    def _generation(self) -> GenerationConfig | None:
        if self._tokens_left == math.inf:
            return self._request.generation
        asked = self._request.generation or GenerationConfig()
        configured = self._plan._call.engine.services.config.infer.generation.max_tokens
        wanted = asked.max_tokens or configured or DEFAULT_MAX_TOKENS
        return replace(asked, max_tokens=int(min(wanted, self._tokens_left)))

    def _judge(self, reply: SampleOutput) -> None:
        """Stop before any call runs whose result the model could not be shown."""
        limits, used = self._limits, total_tokens(reply.usage)
        self._tokens_left -= used or 0
        if used is None and limits.tokens < math.inf:
            problem = "The model did not say how many tokens it used, so max_total_tokens cannot be kept."
            self.stop("error", "USAGE_UNAVAILABLE", problem)
        elif self._tokens_left < 0 or (self._tokens_left == 0 and reply.finish_reason != "stop"):
            problem = f"The agent has used its {limits.tokens} tokens. Raise max_total_tokens=."
            self.stop("max_tokens", "MAX_TOKENS", problem)
        elif reply.finish_reason == "length":
            problem = "The reply reached its token limit. Raise generation.max_tokens or max_total_tokens=."
            self.stop("max_tokens", "MAX_TOKENS", problem)
        elif not reply.action_requests:
            self.stop_reason = "completed"
        elif len(self.samples) >= limits.steps:
            problem = f"The model gave no answer in {limits.steps} calls. Raise max_steps=."
            self.stop("max_steps", "MAX_STEPS", problem)

    async def _act(self) -> None:
        allowed = self._turn[: int(min(self._calls_left, len(self._turn)))]
        self._calls_left -= len(allowed)
        router, graph = self._plan._call.engine.router, Graph[Any](_ACTIONS_GRAPH)
        for action in allowed:
            action.route(router)
            if action.observation is None:
                marks: StepOptions = {"idempotent": True} if action.call.name in self._idempotent else {}
                graph = graph.node(action.call.id, action.node, [], action.bind, **marks)
            else:
                self._transcript.replace(action.place, action.message)
        chosen = "wait_for_worker" in self._options or self._plan._call.options.wait_for_worker
        options: RunOptions = {} if chosen else {"wait_for_worker": WhileBusy(self._limits.seconds)}
        await self._run(graph, [action.call for action in allowed], "dependency_failed", options)
        for action in allowed:
            if action.halts and action.observation and (error := action.observation.error):
                self.stop("dependency_failed", error.code, f"{action.call.name}: {error.message}")
        if len(allowed) < len(self._turn):
            problem = f"The model asked for more than {self._limits.calls} calls. Raise max_action_calls=."
            self.stop("max_action_calls", "MAX_ACTION_CALLS", problem)

    async def _run(self, graph: Graph[Any], input: object, blame: StopReason, options: RunOptions) -> None:
        try:
            await self._plan.run(graph, input, **options)
        except DittoError as error:
            # A stop or a pause still reaches the caller, because the plan raises it again at its end.
            self.stop(blame, error.code, str(error))
        except Exception as error:
            names = ", ".join(action.call.name for action in self._turn if action.raised) or "The model call"
            logger.error("%s raised, which ends the agent's run", names, exc_info=error)
            self.stop(blame, "EXECUTION_FAILED", f"{names} raised {type(error).__name__}. The log has more.")

    # Learning

    def _hear(self, event: StepEvent) -> None:
        if event.graph_id == _ACTIONS_GRAPH:
            if event.kind != "report":
                action = self.actions[event.step_id]
                action.follow(event)
                self._transcript.replace(action.place, action.message)
        elif event.kind == "started":
            self._pieces = []
        elif event.kind == "ended":
            self._reply_ended(event.payload)
        elif self._pieces is not None and (delta := _text_in(event.payload)):
            self._pieces.append(delta)

    def _reply_ended(self, result: NodeResult[SampleOutput] | None) -> None:
        pieces, self._pieces, self._turn = self._pieces, None, []
        if result is not None and result.status == "success" and result.output is not None:
            return self._accept(result.output)
        error = None if result is None else result.exception()
        if pieces is not None and not (error and cost_nothing(error)):
            self.usages.append(None)
        self._cut_short("".join(pieces or ()))
        if result is not None and error is not None:
            self.stop(
                "error" if result.status in ("failed", "success") else result.status, error.code, str(error)
            )

    def _accept(self, reply: SampleOutput) -> None:
        self.samples.append(reply)
        self.usages.append(reply.usage)
        self.latest = reply.message
        calls = reply.action_requests or ()
        if fault := next(filter(None, map(self._fault_of, calls)), None):
            self._cut_short(reply.text)
            return self.stop("error", "INVALID_MODEL_OUTPUT", f"The model {fault}.")
        first = len(self._transcript.messages) + 1
        self._turn = [Action(call, self._descriptors[call.name], first + n) for n, call in enumerate(calls)]
        self.actions |= {action.call.id: action for action in self._turn}
        self._transcript.add([reply.message], [action.message for action in self._turn])

    def _fault_of(self, call: ToolCall) -> str | None:
        if call.name not in self._descriptors:
            return f"asked for the tool {call.name[:64]!r}, which it does not have"
        if call.id in self.actions:
            return f"gave a call the id {call.id[:64]!r}, which an earlier call of this run has"
        return None if call.id.strip() else "gave a call a blank id"

    def _cut_short(self, text: str) -> None:
        if text.strip():
            self.latest = Message(role="assistant", content=text, metadata={"interrupted": True})
            self._transcript.add([self.latest])


def _text_in(payload: object) -> str | None:
    if isinstance(payload, Mapping) and payload.get("type") == "text_delta":
        return delta if isinstance(delta := payload.get("delta"), str) else None
    return None
