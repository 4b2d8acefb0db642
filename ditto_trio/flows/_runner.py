"""What a flow runs on."""

from ditto_trio.contracts import GraphError
from ditto_trio.runtime import Plan, Runtime
from ditto_trio.runtime._core.lifecycle import Engine


def engine_of(runner: Runtime | Plan) -> Engine:
    """Give the runtime's state, or refuse a first argument that cannot run a flow."""
    if isinstance(runner, Runtime):
        return runner._engine
    if isinstance(runner, Plan):
        return runner._call.engine
    raise GraphError(f"A flow's first argument is a Runtime or a Plan, not {type(runner).__name__}.")
