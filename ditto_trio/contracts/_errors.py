"""The error tree. Every error has a stable `code`; messages may change.

DittoError
├── ConfigError
├── ContractError
├── GraphError
│   └── MisuseError
├── LoopLimitError
├── MissingExtraError
├── NoWorkerAvailableError
├── PermissionDeniedError
├── RunStoppedError
├── RuntimeClosedError
├── StepTimeoutError
├── TransportError
└── the errors of the sandbox, of each worker and of checkpoints, in their own packages
"""

from typing import Any, Literal


class DittoError(Exception):
    """The root of every error that this package raises on purpose."""

    code: str = "DITTO_ERROR"

    def __init__(self, message: str, *, code: str | None = None) -> None:
        super().__init__(message)
        if code is not None:
            self.code = code

    @property
    def outcome_unknown(self) -> bool:
        """Whether the work may have had its effect, so that doing it again may do it twice.

        Ask this, and do not compare codes: a store, a transport and a durable run each have their own.
        """
        return self.code in ("OUTCOME_UNKNOWN", "UNKNOWN_OUTCOME")


class ConfigError(DittoError):
    """A configuration file, an environment variable or an option is wrong."""

    code = "INVALID_CONFIG"


class ContractError(DittoError):
    """A value does not have the shape that its type declares."""

    code = "INVALID_INPUT"


class GraphError(DittoError):
    """A graph is wrong, or so are the workers that its steps are pinned to."""

    code = "INVALID_GRAPH"


class MisuseError(GraphError):
    """A function was called with the wrong kind of thing, or at the wrong time. No graph is at fault.

    It is a `GraphError`, and has its code, only so that programs that catch those keep working.
    """


class LoopLimitError(DittoError):
    """A loop used all its iterations, or a plan all its graphs. `state` is a loop's last state."""

    code = "LOOP_LIMIT"

    def __init__(self, message: str, *, state: Any = None) -> None:
        super().__init__(message)
        self.state = state


class MissingExtraError(DittoError, ImportError):
    """An optional dependency is not installed. The message gives the command that installs it."""

    code = "MISSING_EXTRA"


class NoWorkerAvailableError(DittoError):
    """No worker can take a call to `node` now. The call did not run."""

    code = "NO_WORKER_AVAILABLE"

    def __init__(self, message: str, *, node: str = "") -> None:
        super().__init__(message)
        self.node = node


class PermissionDeniedError(DittoError):
    """The sandbox does not allow this. The message names the setting that would."""

    code = "PERMISSION_DENIED"


class RunStoppedError(DittoError):
    """A `StopSignal` or a shutdown ended a call with work left undone. `reason` says which."""

    code = "RUN_STOPPED"

    def __init__(self, message: str, *, reason: str = "stopped") -> None:
        super().__init__(message)
        self.reason = reason


class RuntimeClosedError(DittoError):
    """The runtime takes no new work: it is closing, closed, or not yet open."""

    code = "RUNTIME_CLOSED"


class StepTimeoutError(DittoError, TimeoutError):
    """An attempt at a step ran past its `timeout=` and was cancelled."""

    code = "STEP_TIMEOUT"


class TransportError(DittoError):
    """A remote call gave no result.

    `status` is `"not_sent"` when the handler provably did not run, and `"outcome_unknown"` when it may have.
    """

    code = "COMMUNICATION_ERROR"

    def __init__(
        self,
        message: str,
        *,
        code: str | None = None,
        status: Literal["not_sent", "outcome_unknown"] = "outcome_unknown",
        invocation_id: str = "",
        worker_id: str = "",
    ) -> None:
        super().__init__(message, code=code)
        self.status = status
        self.invocation_id = invocation_id
        self.worker_id = worker_id

    @property
    def outcome_unknown(self) -> bool:
        """Whether the handler may have run."""
        return self.status == "outcome_unknown" or super().outcome_unknown
