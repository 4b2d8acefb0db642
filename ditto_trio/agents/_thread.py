"""What agents share: all of a run's, and those who answer in turn in one conversation."""

from collections.abc import Callable
from dataclasses import dataclass, field

from ditto_trio.contracts import Message, MisuseError, ToolCall, from_json
from ditto_trio.runtime import Plan
from ditto_trio.workers.interaction import Approver

from ._conversation import Conversation, log_of
from ._events import AgentEvent
from ._log import Summary
from ._profile import Tree
from ._spending import Spending
from ._stage import Stage
from ._transcript import Transcript


@dataclass(eq=False, repr=False)
class Shared:
    """One call of `run` or `stream`, as every agent in it sees it."""

    tree: Tree
    deps: object
    approver: Approver | None
    spending: Spending
    emit: Callable[[AgentEvent], None] | None = None
    failure: Exception | None = None  # the first that ended a branch
    paused: list[ToolCall] = field(default_factory=list)
    stage: Stage = field(init=False)


@dataclass(eq=False, repr=False)
class Thread:
    """A conversation within a run: the user's, or that of one call of a sub-agent. Handoffs pass it on."""

    run: Shared
    history: Conversation
    spending: Spending
    depth: float  # how many levels of sub-agents may yet be below
    above: tuple[str, ...] = ()
    within: tuple[str, ...] = ()
    approver: Approver | None = None  # of the agent above, or of the one that handed off
    gone: bool = False  # the code no longer has this sub-agent, so only what is stored of it can run
    steered: int = 0  # how many of `_steering` are in the history
    _steering: list[str] = field(default_factory=list)
    _plan: Plan | None = None
    _ended: bool = False

    def keep_in(self, plan: Plan) -> None:
        """Go on from what earlier attempts at this plan have stored."""
        self.spending.keep_in(plan)
        self._plan, unstored = plan, self._steering
        self._steering = [*plan.recall("steering", []), *unstored]
        if unstored:
            plan.remember("steering", self._steering)
        log = log_of(self.history)
        stored = from_json(Summary, noted) if (noted := plan.recall("summary")) else None
        if stored and (log.summary is None or log.summary.covers < stored.covers):
            log.summary = stored

    def keep_summary(self) -> None:
        assert self._plan is not None
        self._plan.remember("summary", log_of(self.history).summary)

    def steer(self, text: str) -> None:
        if self._ended:
            raise MisuseError("The run has ended, so it cannot be steered. Start another.", code="RUN_ENDED")
        self._steering.append(text)
        if self._plan is not None:
            self._plan.remember("steering", self._steering)

    def take_steering(self, transcript: Transcript, count: int | None = None) -> None:
        """Add to the history what the user has said in the meantime, up to `count` messages in all."""
        for text in self._steering[self.steered : count]:
            transcript.add([Message(role="user", content=text, metadata={"steering": True})])
            self.steered += 1

    def end_unless_steered(self) -> bool:
        """Decide both at once, so that no `steer` can be accepted and then go unanswered."""
        self._ended = self.steered == len(self._steering)
        return self._ended

    def end(self) -> None:
        self._ended = True
