"""The agent that users hold."""

import dataclasses
import math
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from functools import cached_property
from types import TracebackType
from typing import TYPE_CHECKING, Any, Generic, Self, TypeAlias, Unpack

from ditto_trio.contracts import MisuseError
from ditto_trio.workers.infer import GenerationConfig, ModelProvider
from ditto_trio.workers.interaction import Approver, McpClient, ToolContext, ToolLike

from ._conversation import Prompt
from ._hooks import Hook
from ._outcomes import AgentResult
from ._profile import Kit, Profile, Tree
from ._run import AgentOptions, Run
from ._stage import Stage, own_stage
from ._stream import AgentStream

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    Deps_contra = TypeVar("Deps_contra", contravariant=True, default=object)
    Output_co = TypeVar("Output_co", covariant=True, default=str)
else:
    from typing import TypeVar

    Deps_contra = TypeVar("Deps_contra", contravariant=True)
    Output_co = TypeVar("Output_co", covariant=True)

_Model: TypeAlias = str | ModelProvider


class Agent(Profile, Generic[Deps_contra, Output_co]):
    """A model with instructions and tools. It holds no state of a run, so any number may use it at once.

    - `model`: `"vendor:model"`, a provider, or a list of them to try in order. `None` is the configured one.
    - `instructions`: a string, or a function of the deps.
    - `tools`: functions, methods, partials, what `@tool` makes, open MCP connections, and other agents.
    - `handoffs`: the agents that it may give the conversation to. Here and in `tools`, `lambda: agent` names
      one that does not exist yet.
    - `output_type`: what the answer is read as. `check_output(answer)` or `check_output(answer, ctx)` refuses
      one by returning a message or `False`, or by raising `ValueError`.
    - `before_model`: hooks that may change each request.
    - `approver`: decides on calls that require approval. Without one, a durable run pauses to ask.
    - `retries`: how many slips in a row the model may correct.
    - `max_steps` (model calls, 50 by default), `max_total_tokens` and `max_cost` (US dollars) count
      sub-agents too. `max_depth` is how many levels of those there may be. `timeout` is for one `run`,
      for one call as a sub-agent, or from a handoff to this agent until its answer or its own handoff.
    """

    def __init__(
        self,
        model: _Model | Sequence[_Model] | None = None,
        *,
        name: str = "agent",
        description: str | None = None,
        instructions: str | Callable[[Deps_contra], str | Awaitable[str]] | None = None,
        tools: "Sequence[ToolLike[Deps_contra] | McpClient | Agent[Deps_contra, Any]]" = (),
        handoffs: "Sequence[Agent[Deps_contra, Any] | Callable[[], Agent[Deps_contra, Any]]]" = (),
        deps_type: type[Deps_contra] | None = None,
        output_type: type[Output_co] = str,  # type: ignore[assignment]
        check_output: Callable[[Output_co], object]
        | Callable[[Output_co, ToolContext[Deps_contra]], object]
        | None = None,
        before_model: Sequence[Hook[Deps_contra]] = (),
        approver: Approver | None = None,
        generation: GenerationConfig | None = None,
        retries: int = 2,
        max_steps: float | None = None,
        max_total_tokens: float | None = None,
        max_cost: float | None = None,
        max_depth: int | None = None,
        timeout: float = math.inf,
    ) -> None:
        given = locals()
        super().__init__(**{field.name: given[field.name] for field in dataclasses.fields(Profile)})
        self._kit = Kit(self)
        self._exits: AsyncExitStack | None = None
        self._kept: Stage | None = None

    def __repr__(self) -> str:
        return f"<Agent {self.name!r}>"

    def replace(self, **changes: Any) -> Self:
        """Give a copy with other settings, such as another `model` for a test."""
        return dataclasses.replace(self, **changes)

    async def run(
        self, prompt: Prompt = None, *, deps: Deps_contra | None = None, **options: Unpack[AgentOptions]
    ) -> AgentResult[Output_co]:
        """Answer `prompt`, or go on from `history=` if there is none. Without an answer, raise `AgentError`.

        A durable run that waits raises `RunPausedError` or `UnknownOutcomeError`. To resume, call this again.
        """
        return await Run(self._tree, self._kept, prompt, deps, options).finish()

    def stream(
        self, prompt: Prompt = None, *, deps: Deps_contra | None = None, **options: Unpack[AgentOptions]
    ) -> AgentStream[Output_co]:
        """As `run`, for `async with`: it gives the run's events as they happen."""
        return AgentStream(Run(self._tree, self._kept, prompt, deps, options))

    async def __aenter__(self) -> Self:
        """Keep a runtime, the connections to models and the lists of MCP tools, for many runs."""
        if self._exits is not None:
            raise MisuseError(f"The agent {self.name} is open already. Enter it once, around all its runs.")
        self._exits = AsyncExitStack()
        try:
            self._kept = await self._exits.enter_async_context(own_stage(self._tree))
        except BaseException:
            self._exits = None
            raise
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        exits, self._exits, self._kept = self._exits, None, None
        assert exits is not None
        await exits.__aexit__(kind, error, traceback)

    @cached_property
    def _tree(self) -> Tree:
        return Tree(self._kit)
