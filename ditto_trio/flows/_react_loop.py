"""The choices of a ReAct flow in the agent loop: its calls go to workers, and it keeps every reply."""

import logging
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ditto_trio._support.messages import parse_answer
from ditto_trio._support.schema import schema_validator
from ditto_trio._support.usage import DEFAULT_MAX_TOKENS, cost_nothing, total_tokens
from ditto_trio.agents import AgentError
from ditto_trio.agents.lowlevel import Action, AgentLoop, Route
from ditto_trio.contracts import ContractError, DittoError, NodeResult, Usage, from_json, to_json
from ditto_trio.runtime import Graph, RunOptions, StepOptions
from ditto_trio.workers.infer import ActionTarget, GenerationConfig, SampleInput, SampleOutput
from ditto_trio.workers.interaction import (
    MAX_RESULT_CHARS,
    MCP,
    TOOL,
    ExternalResult,
    McpInput,
    McpOutput,
    ToolInput,
)

logger = logging.getLogger("ditto_trio.flows")

_A_TOOL = ActionTarget(kind="tool")


class Limits(NamedTuple):
    """What one flow may spend."""

    steps: float
    calls: float
    tokens: float
    retries: float


class ReactLoop(AgentLoop):
    """The state of one call of the flow. It outlives the plan, so that a timeout can still give a result."""

    graphs = "react"
    failed_call: NodeResult[SampleOutput] | None = None

    def __init__(
        self, given: SampleInput, limits: Limits, idempotent: Collection[str], waiting: RunOptions
    ) -> None:
        super().__init__(limits.retries, {}, waiting)
        self.samples: list[SampleOutput] = []
        self.usages: list[Usage | None] = []
        self.all_actions: list[Action] = []
        self._given = given  # all but the history
        self._descriptors = {action.name: action for action in given.actions or ()}
        self._limits = limits
        self._idempotent = idempotent  # names of tools
        self._tokens_left = limits.tokens
        self._calls_left = limits.calls
        self._ids: set[str] = set()
        self._kinds: dict[str, str] = {}  # by call id

    # The model

    async def next_request(self) -> SampleInput:
        if self.samples:
            self._check_room()
        given, generation = self._given, self._given.generation
        if self._tokens_left < math.inf:
            generation = generation or GenerationConfig()
            configured = self.plan.services.config.infer.generation.max_tokens
            wanted = generation.max_tokens or configured or DEFAULT_MAX_TOKENS
            generation = replace(generation, max_tokens=int(min(wanted, self._tokens_left)))
        return replace(given, messages=[*given.messages, *self.transcript.messages], generation=generation)

    def count(self, result: NodeResult[SampleOutput] | None, *, started: bool) -> None:
        if result is not None and result.status == "success" and result.output is not None:
            self.samples.append(result.output)
            return self.usages.append(result.output.usage)
        self.failed_call = result
        error = None if result is None else result.exception()
        if started and not (error and cost_nothing(error)):
            self.usages.append(result.error.usage if result and result.error else None)

    def refuse(self, reply: SampleOutput) -> str | None:
        ids = {call.id for call in reply.action_requests or ()}
        if repeated := ids & self._ids:
            return f"gave a call the id {min(repeated)[:64]!r}, which an earlier call of this run has"
        self._ids |= ids
        return super().refuse(reply)

    def on_reply(self, reply: SampleOutput) -> None:
        self.all_actions += self.actions.values()

    async def check_reply(self, reply: SampleOutput) -> None:
        """Stop before any call runs whose result the model could not be shown."""
        limits, used = self._limits, total_tokens(reply.usage)
        self._tokens_left -= used or 0
        if used is None and limits.tokens < math.inf:
            problem = "The model did not say how many tokens it used, so max_total_tokens cannot be kept."
            raise AgentError(problem, code="USAGE_UNAVAILABLE")
        if self._tokens_left < 0:
            self._check_room()
        if reply.finish_reason == "length":
            problem = "The reply reached its token limit. Raise generation.max_tokens or max_total_tokens=."
            raise AgentError(problem, code="MAX_TOKENS")
        if reply.action_requests:
            self._check_room()

    def _check_room(self) -> None:
        if self._tokens_left <= 0:
            problem = f"The agent has used its {self._limits.tokens} tokens. Raise max_total_tokens=."
            raise AgentError(problem, code="MAX_TOKENS")
        if len(self.samples) >= self._limits.steps:
            problem = f"The model gave no answer in {self._limits.steps} calls. Raise max_steps=."
            raise AgentError(problem, code="MAX_STEPS")

    async def fault_in(self, reply: SampleOutput, *, accepted: bool) -> str | None:
        if not self._limits.retries:  # the worker has checked the answer
            return None
        if not reply.text.strip():
            return "Your reply was empty. Answer, or call a tool."
        if (schema := self._given.output_schema) is not None:
            try:
                schema_validator(schema)(value := parse_answer(reply.text))
            except ContractError as error:
                return f"Your answer does not fit its schema. Correct it: {error}"
            except ValueError:
                return "Your answer is not JSON. Reply with nothing but JSON that fits the schema."
            self.samples[-1] = replace(reply, value=value)
        return None

    # The calls

    def route(self, waiting: Sequence[Action]) -> dict[str, Route]:
        if self._calls_left < 1:
            problem = f"The model asked for more than {self._limits.calls} calls. Raise max_action_calls=."
            raise AgentError(problem, code="MAX_ACTION_CALLS")
        allowed = waiting[: int(min(self._calls_left, len(waiting)))]
        return {action.call.id: self._route_of(action) for action in allowed}

    def _route_of(self, action: Action) -> Route:
        descriptor = self._descriptors.get(action.call.name)
        if descriptor is None or action.slip:
            return {"kind": "tool"}
        target = descriptor.target or _A_TOOL
        if target.kind != "node":
            return {"kind": target.kind}
        try:
            schema_validator(descriptor.input_schema)(action.call.arguments)
            self._node_input(str(target.node), action)
        except ContractError as error:
            return {
                "kind": "refused",
                "why": f"{action.call.name} did not run. Correct its arguments: {error}",
            }
        return {"kind": "node", "node": target.node}

    def _node_input(self, name: str, action: Action) -> object:
        node = self.plan.node_type(name)
        return from_json(Any if node.decodes_input else node.input, action.call.arguments)

    def add_step(self, graph: Graph[Any], action: Action, route: Route) -> Graph[Any]:
        call, kind = action.call, route["kind"]
        self._calls_left -= 1
        self._kinds[call.id] = kind
        if kind == "refused":
            action.observe(action.failure("INVALID_ARGUMENTS", route["why"]))
            self.on_end(action)
            return graph
        options: StepOptions = {"label": call.name}
        if call.name in self._idempotent:
            options["idempotent"] = True
        descriptor = self._descriptors.get(call.name)
        target = (descriptor and descriptor.target) or _A_TOOL
        if descriptor is None or target.kind != kind or action.slip:
            options["handler"] = lambda *_: _turn_down(action, kind)
        if kind == "node":
            node = route["node"]
            return graph.node(
                call.id, self.plan.node_type(node), [], lambda *_: self._node_input(node, action), **options
            )
        sent = replace(call, name=target.tool_name) if target.tool_name else call
        if kind == "mcp":
            asked = McpInput(operation="invoke", server=target.server, call=sent, max_chars=MAX_RESULT_CHARS)
            return graph.node(call.id, MCP, [], lambda *_: asked, **options)
        return graph.node(
            call.id, TOOL, [], lambda *_: ToolInput(call=sent, max_chars=MAX_RESULT_CHARS), **options
        )

    def result_of(self, action: Action, output: Any) -> ExternalResult:
        kind = self._kinds[action.call.id]
        if kind != "node":
            return super().result_of(action, getattr(output, "result", None) if kind == "mcp" else output)
        if isinstance(output, Mapping) and output.keys() >= {"executionId", "node", "status"}:
            output = from_json(NodeResult[Any], output)  # from a remote node that has no declared types
        if isinstance(output, NodeResult) and output.status != "success":
            action.halts = True
            why = output.error.code if output.error else output.status
            return action.failure(
                "DEPENDENCY_FAILED", f"{output.node} gave no result ({why}).", output.status
            )
        value = to_json(output.output if isinstance(output, NodeResult) else output)
        if value is None or isinstance(value, str):
            return action.result(content="Done." if value is None else value)
        return action.result(structured_content=value)

    def explain(self, error: Exception) -> AgentError:
        if isinstance(error, DittoError):
            return AgentError(str(error), code=error.code)
        names = ", ".join(a.call.name for a in self.actions.values() if a.error) or "The model call"
        logger.error("%s raised, which ends the agent's run", names, exc_info=error)
        return AgentError(
            f"{names} raised {type(error).__name__}. The log has more.", code="EXECUTION_FAILED"
        )


async def _turn_down(action: Action, kind: str) -> object:
    """Answer a call that was a slip, or whose tool has gone since its reply was stored."""
    if kind == "node":  # whose output has a type of its own, so that no answer of ours could be stored
        raise DittoError(
            f"The run has to call {action.call.name}, which it no longer has.", code="UNKNOWN_TOOL"
        )
    result = action.turned_down()
    return McpOutput(operation="invoke", result=result) if kind == "mcp" else result
