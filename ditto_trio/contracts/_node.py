"""What a node is called, what it takes and gives, and the result that most built-in nodes wrap it in."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, Literal, TypeVar, cast, overload

from ditto_trio._support.contract import Contract
from ditto_trio._support.ids import new_id

from ._common import ErrorInfo
from ._errors import DittoError, MisuseError

# Invariant on purpose: with any variance, a wrong bind makes the type checker widen instead of complain.
InputT = TypeVar("InputT")
OutputT = TypeVar("OutputT")

_NODE_NAME = re.compile(r"[^.]+\..+", re.DOTALL)


class NodeType(Generic[InputT, OutputT]):
    """The name of an operation, with the types of its input and output.

    Type checkers use the types to check graphs, and the runtime uses them to rebuild values that crossed a
    transport or a checkpoint. For a union, spell them twice: `NodeType[A | B, C]("X.Y", A | B, C)`.

    `idempotent` says that running the node again does no harm, for all inputs or as a function of the input.
    `decodes_input` says that the handler also takes its input in wire shape and validates it itself.
    """

    __slots__ = ("decodes_input", "idempotent", "input", "name", "output")

    @overload
    def __init__(
        self,
        name: str,
        input: type[InputT],
        output: type[OutputT],
        *,
        idempotent: bool | Callable[[Any], bool] = False,
        decodes_input: bool = False,
    ) -> None: ...
    @overload
    def __init__(
        self,
        name: str,
        input: object = Any,
        output: object = Any,
        *,
        idempotent: bool | Callable[[Any], bool] = False,
        decodes_input: bool = False,
    ) -> None: ...
    def __init__(
        self,
        name: str,
        input: object = Any,
        output: object = Any,
        *,
        idempotent: bool | Callable[[Any], bool] = False,
        decodes_input: bool = False,
    ) -> None:
        if not isinstance(name, str) or not _NODE_NAME.fullmatch(name):
            raise MisuseError(f"A node's name is a string with a dot in it, like 'TEXT.SHOUT', not {name!r}.")
        self.name = name
        self.input: Any = input
        self.output: Any = output
        self.idempotent = idempotent
        self.decodes_input = decodes_input

    def __eq__(self, other: object) -> bool:
        return self.name == (other.name if isinstance(other, NodeType) else other)

    def __hash__(self) -> int:
        return hash(self.name)

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"NodeType({self.name!r})"


# No slots: with them, a frozen dataclass cannot be called as `NodeResult[T](...)`.
@dataclass(frozen=True, kw_only=True)
class NodeResult(Contract, Generic[OutputT]):
    """The outcome of a node that reports failure as data. A graph goes on after a failed one."""

    # pydantic hands this to an output dataclass that has no config, whose JSON keeps its Python names.
    __pydantic_config__: ClassVar[dict[str, Any]] = {**Contract.__pydantic_config__, "validate_by_name": True}

    execution_id: str = field(default_factory=new_id)
    node: str
    status: Literal["success", "failed", "cancelled", "timeout"]
    output: OutputT | None = None
    error: ErrorInfo | None = None

    def unwrap(self) -> OutputT:
        """Give the output, or raise a `DittoError` with the failure's code and message."""
        if error := self.exception():
            raise error
        return cast(OutputT, self.output)

    def exception(self) -> DittoError | None:
        """Give the error that `unwrap` would raise, or `None` for a success."""
        if self.status == "success":
            return None
        error = self.error or ErrorInfo(code=self.status.upper(), message="no reason was given")
        return DittoError(f"{self.node} ended as {self.status}: {error.message}", code=error.code)
