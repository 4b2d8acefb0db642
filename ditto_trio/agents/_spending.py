"""What a tree of agents has spent, against its limits.

The totals are stored with each reply, and a restored reply adds nothing. So a resume starts from the whole
sum, with the calls that failed or were cut short, whichever branch it happens to replay first.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ditto_trio._support.messages import estimate_tokens, json_text
from ditto_trio._support.usage import cost_nothing, sum_usage, total_tokens
from ditto_trio.contracts import Message, NodeResult, Usage, from_json
from ditto_trio.runtime import Plan
from ditto_trio.workers.infer import SampleInput, SampleOutput

from ._outcomes import AgentError

_NOTHING = Usage(input_tokens=0, output_tokens=0, total_tokens=0)


class Limits(NamedTuple):
    agent: str
    steps: float
    tokens: float
    cost: float


class Spending:
    """The account of one agent and of all below it. It also charges the `outer` one, its caller's."""

    def __init__(self, limits: Limits, outer: "Spending | None" = None) -> None:
        self.limits = limits
        self._above = outer.accounts if outer else ()
        self.steps = 0
        self.under_way = 0  # model calls, which count as steps once they have a reply
        self.cost = 0.0
        self.unpriced = 0
        self.counted: Usage | None = None
        self.plan: Plan | None = None

    @property
    def accounts(self) -> "tuple[Spending, ...]":
        return (self, *self._above)

    @property
    def usage(self) -> Usage:
        if self.counted is None:
            return _NOTHING
        return replace(self.counted, cost=None if self.unpriced else self.cost)

    @property
    def tokens_left(self) -> float:
        return min(each.limits.tokens - (total_tokens(each.counted) or 0) for each in self.accounts)

    @property
    def needs_prices(self) -> bool:
        return any(each.limits.cost < math.inf for each in self.accounts)

    def keep_in(self, plan: Plan) -> None:
        """Go on from what earlier attempts at this plan have spent."""
        if plan.key is not None:
            self.plan = plan
        if stored := plan.recall("spent"):
            self.steps, self.cost, self.unpriced = stored["steps"], stored["cost"], stored["unpriced"]
            self.counted = from_json(Usage, stored["usage"])

    def reserve(self, calls: int) -> None:
        for each in self.accounts:
            each.under_way += calls

    def charge(
        self,
        request: SampleInput,
        written: Sequence[str],
        result: NodeResult[SampleOutput] | None,
        *,
        is_step: bool,
    ) -> None:
        """Count a model call that has ended. If it did not say what it used, count an estimate."""
        reply = result.output if result is not None and result.status == "success" else None
        usage = reply.usage if reply else result.error.usage if result and result.error else None
        if usage is None and (error := result and result.exception()) and cost_nothing(error):
            return
        if usage is None or total_tokens(usage) is None:
            said = reply.message if reply else Message(role="assistant", content="".join(written))
            usage = replace(_estimate(request, said), cost=usage.cost if usage else None)
        for each in self.accounts:
            each.steps += is_step and reply is not None
            each.cost += usage.cost or 0
            each.unpriced += usage.cost is None
            each.counted = sum_usage([each.counted or _NOTHING, usage])
            each.store()

    def add_price(self, cost: float) -> None:
        """Give a price to a call that was added without one."""
        for each in self.accounts:
            each.cost += cost
            each.unpriced -= 1
            each.store()

    def store(self) -> None:
        if self.plan is not None:
            totals = {"steps": self.steps, "cost": self.cost, "unpriced": self.unpriced}
            self.plan.remember("spent", totals | {"usage": self.counted})

    def check(self, *, going_on: bool) -> None:
        """Raise if a limit is passed, or if it leaves nothing for the model call that `going_on` needs."""
        for each in self.accounts:
            limits = each.limits
            tokens_left, cost_left = (
                limits.tokens - (total_tokens(each.counted) or 0),
                limits.cost - each.cost,
            )
            if tokens_left < 0 or (going_on and not tokens_left):
                problem = (
                    f"The agent {limits.agent} has used its {limits.tokens} tokens. Raise max_total_tokens=."
                )
                raise AgentError(problem, code="MAX_TOKENS")
            if cost_left < 0 or (going_on and not cost_left):
                raise AgentError(
                    f"The agent {limits.agent} has spent its ${limits.cost:g}. Raise max_cost=.",
                    code="MAX_COST",
                )
            if going_on and each.steps + each.under_way >= limits.steps:
                problem = (
                    f"The agent {limits.agent} has no answer after {limits.steps} steps. Raise max_steps=."
                )
                raise AgentError(problem, code="MAX_STEPS")


def _estimate(request: SampleInput, reply: Message) -> Usage:
    offered = [[tool.name, tool.description, dict(tool.input_schema)] for tool in request.actions or ()]
    prompt = sum(map(estimate_tokens, request.messages)) + (len(json_text(offered)) // 4 if offered else 0)
    said = estimate_tokens(reply)
    return Usage(input_tokens=prompt, output_tokens=said, total_tokens=prompt + said, estimated=True)
