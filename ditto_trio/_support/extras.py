"""The error for an optional dependency that is not installed."""

from collections.abc import Iterator
from contextlib import contextmanager

from ditto_trio.contracts import MissingExtraError


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wrap the imports of an optional dependency, so that a failure says how to install it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"This feature needs the module {error.name!r}. Install it with: "
            f'pip install "ditto-trio[{extra}]" (in a checkout: pip install ".[{extra}]")'
        ) from error
