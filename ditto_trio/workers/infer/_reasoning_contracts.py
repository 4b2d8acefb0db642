"""What TRAJECTORY, REFLECT and DELIBERATE take and give.

In their inputs, `context` and `memory` are reference data for the model: any JSON values or contracts, such
as a Context's items. In their outputs, `provider` and `model` say who answered.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from ditto_trio._support.contract import Contract, Seconds
from ditto_trio.contracts import JsonObject, JsonValue, Message, NodeResult, NodeType, ToolCall, Usage

from ._contracts import GenerationConfig, ModelConfig

StepType: TypeAlias = Literal[
    "plan", "model", "decision", "action_request", "observation", "reflection", "final"
]
StopReason: TypeAlias = Literal["completed", "max_steps", "max_tokens", "timeout", "cancelled", "error"]
DeliberateMode: TypeAlias = Literal["select", "merge", "consensus", "debate"]


@dataclass(frozen=True, slots=True, kw_only=True)
class ReasoningStep(Contract):
    """One step of a trajectory. `parent_ids` name the earlier steps that it builds on."""

    id: str
    index: int
    type: StepType
    parent_ids: tuple[str, ...] | None = None
    summary: str | None = None
    message: Message | None = None
    action_request: ToolCall | None = None
    observation: JsonValue = None
    usage: Usage | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Strategy(Contract):
    """A built-in or registered strategy, and its options."""

    name: str
    options: JsonObject | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Constraints(Contract):
    """A trajectory's limits: model calls (judging included), tokens, and seconds."""

    max_steps: int | None = None
    max_total_tokens: int | None = None
    timeout: Seconds | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class TrajectoryInput(Contract):
    """A question to reason about over several model calls.

    The prompt is the `objective`, then `context` and `memory` as JSON reference data, then `messages`.

    Independent calls run concurrently, and their steps keep a fixed order. With a `seed`, each branch adds
    its number to it. A stream gets `{"type": "step", "step": ...}` for each step, and every delta has the
    number of its `call`, since branches interleave. Deltas include drafts and the judge's JSON.

    A failed call cancels the other branches, and the failed result keeps its `output` too. Under
    `max_total_tokens`, a provider that reports no usage fails as `USAGE_UNAVAILABLE`. `output.usage` is
    `None` if any call's is unknown; each step has its own.
    """

    messages: Sequence[Message]
    strategy: Strategy
    objective: str | None = None
    context: Sequence[JsonValue] | None = None
    memory: Sequence[JsonValue] | None = None
    constraints: Constraints | None = None
    model: ModelConfig | None = None
    generation: GenerationConfig | None = None
    metadata: JsonObject | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class TrajectoryOutput(Contract):
    """The latest answer and the steps to it. A stop at a budget is a success, so look at `status` too."""

    result: Message
    steps: tuple[ReasoningStep, ...]
    status: Literal["completed", "partial", "failed"]
    stop_reason: StopReason
    usage: Usage | None = None
    provider: str | None = None
    model: str | None = None
    vendor: str | None = None
    requested_model: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class ReflectTarget(Contract):
    """What to review: at least one of a result, the steps to it, and any other JSON."""

    result: Message | None = None
    trajectory: Sequence[ReasoningStep] | None = None
    artifact: JsonValue = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Criterion(Contract):
    """One thing to judge a target by."""

    id: str
    description: str
    weight: float | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class ReflectInput(Contract):
    """A request to find faults, to give a verdict, or to give a better version."""

    mode: Literal["critique", "verify", "revise"]
    target: ReflectTarget
    criteria: Sequence[Criterion] | None = None
    messages: Sequence[Message] | None = None
    context: Sequence[JsonValue] | None = None
    memory: Sequence[JsonValue] | None = None
    model: ModelConfig | None = None
    generation: GenerationConfig | None = None
    metadata: JsonObject | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Assessment(Contract):
    """A review's conclusion. `passed` is always set in verify mode."""

    summary: str
    passed: bool | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Issue(Contract):
    """A fault that a review found."""

    severity: Literal["info", "warning", "error"]
    description: str
    suggested_fix: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class ReflectOutput(Contract):
    """A review. `revised_result` is always set in revise mode."""

    assessment: Assessment
    issues: tuple[Issue, ...]
    revised_result: Message | None = None
    usage: Usage | None = None
    provider: str | None = None
    model: str | None = None
    vendor: str | None = None
    requested_model: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Candidate(Contract):
    """One of the answers to weigh."""

    id: str
    result: Message
    trajectory: Sequence[ReasoningStep] | None = None
    score: float | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class DeliberateInput(Contract):
    """Answers to choose among or to combine. `select_count` is for select mode only."""

    candidates: Sequence[Candidate]
    mode: DeliberateMode | None = None
    select_count: int | None = None
    objective: str | None = None
    messages: Sequence[Message] | None = None
    context: Sequence[JsonValue] | None = None
    model: ModelConfig | None = None
    generation: GenerationConfig | None = None
    metadata: JsonObject | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class CandidateAssessment(Contract):
    """What the model made of one candidate."""

    candidate_id: str
    score: float | None = None
    accepted: bool | None = None
    summary: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class DeliberateOutput(Contract):
    """A decision. In select mode `result` is the winner's own message, and the ids come best first."""

    result: Message
    selected_candidate_ids: tuple[str, ...] | None = None
    assessments: tuple[CandidateAssessment, ...] | None = None
    decision_summary: str | None = None
    usage: Usage | None = None
    provider: str | None = None
    model: str | None = None
    vendor: str | None = None
    requested_model: str | None = None


TRAJECTORY: NodeType[TrajectoryInput, NodeResult[TrajectoryOutput]] = NodeType(
    "INFER.REASONING.TRAJECTORY",
    TrajectoryInput,
    NodeResult[TrajectoryOutput],
    idempotent=True,
    decodes_input=True,
)
"""Reason over several model calls, by a strategy and within budgets."""

REFLECT: NodeType[ReflectInput, NodeResult[ReflectOutput]] = NodeType(
    "INFER.REASONING.REFLECT", ReflectInput, NodeResult[ReflectOutput], idempotent=True, decodes_input=True
)
"""Critique, verify or revise a result, in one model call."""

DELIBERATE: NodeType[DeliberateInput, NodeResult[DeliberateOutput]] = NodeType(
    "INFER.REASONING.DELIBERATE",
    DeliberateInput,
    NodeResult[DeliberateOutput],
    idempotent=True,
    decodes_input=True,
)
"""Choose among candidate answers or combine them, in one model call."""
