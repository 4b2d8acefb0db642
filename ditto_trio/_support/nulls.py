"""Contracts in which an optional field's null can be the whole message."""

from .contract import Contract


class MayBeNull(Contract):
    """The base of a contract that may need one optional field written as null, and not left out."""

    __slots__ = ()

    def _null_field(self) -> str | None:
        """Give the wire name of the field that JSON must show as null, if any."""
        raise NotImplementedError


def null_field(value: MayBeNull) -> str | None:
    """Ask a contract for its null field. The method is private, so that the contracts do not publish it."""
    return value._null_field()  # noqa: SLF001 (this module's own)
