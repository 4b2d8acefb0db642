"""Filters, orders and cursors, as SQL that SQLite and PostgreSQL both run.

A memory's key and each of its metadata values is a row of `ditto_memory_fields`, encoded as bytes that sort
as the values do. So both databases compare alike, one index serves every field, and names and values are
always parameters, never SQL. The encoding is part of the stored format.
"""

import base64
import hashlib
import json
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Any

from ditto_trio._support.canonical import digest
from ditto_trio.contracts import ContractError, JsonObject, JsonValue, to_json

from ._contracts import OrderBy

MAX_CONDITIONS = 100
MAX_VALUES = 10_000
MAX_ORDER_FIELDS = 8

_MISSING, _BOOLEAN, _NUMBER, _STRING, _STRUCTURE = (bytes([tag]) for tag in range(5))
_ELEMENT = b"[]"
_KEPT_BYTES = 256
_ROWS = "ditto_memory_fields f WHERE f.name = ?"
_COMPARISONS = {"gt": ">", "gte": ">=", "lt": "<", "lte": "<="}


def field_rows(key: str | None, metadata: JsonObject | None) -> set[tuple[bytes, bytes]]:
    """Give the name and the value of each row that makes a memory's fields findable."""
    fields = {"key": key} | {f"metadata.{name}": value for name, value in (metadata or {}).items()}
    rows = {(_text(name), _encode(value)) for name, value in fields.items() if value is not None}
    for name, value in fields.items():
        if isinstance(value, list):
            rows.update((_ELEMENT + _text(name), _encode(element)) for element in value)
    return rows


class SqlFilter:
    """A checked filter. `sql(seq)` is its condition on the memory numbered `seq`, and takes `parameters`."""

    def __init__(self, filter: JsonObject | None) -> None:
        self._tests: list[tuple[bool, str]] = []
        self.parameters: list[bytes] = []
        for field, wanted in to_json(filter or {}).items():
            name = _text(field if _is_field(field) else f"metadata.{field}")
            operations = wanted if isinstance(wanted, dict) and wanted else {"eq": wanted}
            for operator, operand in operations.items():
                self._add(f"filter[{field!r}]", name, operator, operand)
            if len(self._tests) > MAX_CONDITIONS or len(self.parameters) > MAX_VALUES + MAX_CONDITIONS:
                raise ContractError(
                    f"A filter takes up to {MAX_CONDITIONS} conditions and {MAX_VALUES} values. Split it up."
                )

    def sql(self, seq: str, *, row_by_row: bool = False) -> str:
        """Give the condition. `row_by_row` suits a statement that has few memories left to test."""
        conditions = (
            f"{'' if holds else 'NOT '}EXISTS (SELECT 1 FROM {_ROWS}{test} AND f.seq = {seq})"
            if row_by_row or not holds
            else f"{seq} IN (SELECT f.seq FROM {_ROWS}{test})"
            for holds, test in self._tests
        )
        return " AND ".join(conditions) or "1 = 1"

    def _add(self, where: str, name: bytes, operator: str, operand: JsonValue) -> None:
        holds, test, values = operator != "ne", " AND f.value = ?", []
        if operator in ("eq", "ne") and operand is None:
            holds, test = not holds, ""
        elif operator in ("eq", "ne"):
            values = [_scalar(where, operand)]
        elif operator == "contains":
            name, values = _ELEMENT + name, [_scalar(where, operand)]
        elif operator == "in":
            if not isinstance(operand, list):
                raise ContractError(f"{where}: 'in' takes a list of values.")
            values = [_scalar(where, element) for element in operand]
            test = f" AND f.value IN ({placeholders(values) or 'NULL'})"
        elif operator in _COMPARISONS:
            bound = _scalar(where, operand)
            # Only values of the bound's own type: no string is greater than 5.
            values = [bound, bound[:1], bytes([bound[0] + 1])]
            test = f" AND f.value {_COMPARISONS[operator]} ? AND f.value >= ? AND f.value < ?"
        else:
            raise ContractError(
                f"{where}: {operator!r} is not an operator. Use eq, ne, in, gt, gte, lt, lte or contains."
            )
        self._tests.append((holds, test))
        self.parameters += [name, *values]


class Pages:
    """The statement for a page of a query, and the cursors between pages.

    A cursor holds the sort values of a page's last memory, not a count, so writes cannot shift the next page.
    """

    def __init__(self, filter: JsonObject | None, order_by: Sequence[OrderBy]) -> None:
        if len(order_by) > MAX_ORDER_FIELDS:
            raise ContractError(f"orderBy takes up to {MAX_ORDER_FIELDS} fields, not {len(order_by)}.")
        self._filter = SqlFilter(filter)
        self._names: list[bytes] = []
        self._descending: list[bool] = []
        # Every order ends with "created", which no two memories share, so that no later field matters.
        for order in [*order_by, OrderBy(field="created")]:
            self._descending.append(order.direction == "desc")
            if order.field == "created":
                break
            self._names.append(_order_name(order.field))
        self._columns = [*(f"sort{index}" for index in range(len(self._names))), "seq"]
        self._query = digest([filter or {}, [name.hex() for name in self._names], self._descending])[:16]

    def statement(self, cursor: str | None, limit: int) -> tuple[str, list[object]]:
        """Give SQL whose rows are a memory's id, key, content and metadata, then its place in the order."""
        value = "COALESCE((SELECT f.value FROM ditto_memory_fields f WHERE f.seq = m.seq AND f.name = ?), ?)"
        sorts = "".join(f", {value} AS {column}" for column in self._columns[:-1])
        parameters: list[object] = [part for name in self._names for part in (name, _MISSING)]
        parameters += self._filter.parameters
        later = []
        for condition, values in self._after(self._place(cursor)) if cursor is not None else ():
            later.append(condition)
            parameters += values
        order = (c + (" DESC" if d else "") for c, d in zip(self._columns, self._descending, strict=True))
        return (
            f"SELECT id, key, content, metadata, {', '.join(self._columns)} "
            f"FROM (SELECT m.*{sorts} FROM ditto_memories m WHERE {self._filter.sql('m.seq')}) AS matches "
            f"WHERE {' OR '.join(later) or '1 = 1'} ORDER BY {', '.join(order)} LIMIT ?"
        ), [*parameters, limit]

    def cursor(self, place: Sequence[Any]) -> str:
        """Give the cursor for what follows the memory at `place`."""
        state = [self._query, *(value.hex() for value in place[:-1]), place[-1]]
        return base64.urlsafe_b64encode(json.dumps(state).encode()).decode()

    def _place(self, cursor: str) -> list[object]:
        try:
            query, *values, seq = json.loads(base64.urlsafe_b64decode(cursor))
            if query == self._query and len(values) == len(self._names) and 0 <= seq < 2**63:
                return [*map(bytes.fromhex, values), int(seq)]
        except (ValueError, TypeError, RecursionError):
            pass
        raise ContractError(
            "cursor is not from this query. Pass next_cursor unchanged, with the same filter and order."
        )

    def _after(self, place: list[object]) -> Iterator[tuple[str, list[object]]]:
        for index, column in enumerate(self._columns):
            ties = [f"{earlier} = ?" for earlier in self._columns[:index]]
            beyond = f"{column} {'<' if self._descending[index] else '>'} ?"
            yield " AND ".join([*ties, beyond]), place[: index + 1]


def placeholders(values: Sequence[object]) -> str:
    """Give the inside of an `IN (...)`."""
    return ", ".join("?" * len(values))


def _is_field(name: str) -> bool:
    return name == "key" or name.startswith("metadata.")


def _order_name(field: str) -> bytes:
    # No bare names here: a guess such as "createdAt" would sort by nothing, and nobody would notice.
    if not _is_field(field):
        raise ContractError(
            f"orderBy: {field!r} is not a field. Use {'metadata.' + field!r}, or 'key' or 'created'."
        )
    return _text(field)


def _scalar(where: str, value: JsonValue) -> bytes:
    if value is None or isinstance(value, list | dict):
        raise ContractError(
            f"{where} needs a string, a number or a boolean here. For one of several, use {{'in': [...]}}."
        )
    return _encode(value)


def _encode(value: JsonValue) -> bytes:
    if isinstance(value, bool):
        return _BOOLEAN + bytes([value])
    if isinstance(value, int | float):
        return _NUMBER + _number(Decimal(repr(value)))
    if isinstance(value, str):
        return _STRING + _text(value)
    return _STRUCTURE


def _number(number: Decimal) -> bytes:
    """Encode sign, exponent and digits, because a float would confuse two 64-bit ids."""
    if not number:
        return b"\x01"
    digits = _shorten(bytes(digit + 1 for digit in number.as_tuple().digits).rstrip(b"\x01"))
    magnitude = (number.adjusted() + 2**31).to_bytes(4) + digits + b"\x00"
    return b"\x02" + magnitude if number > 0 else b"\x00" + bytes(255 - byte for byte in magnitude)


def _text(text: str) -> bytes:
    return _shorten(text.encode(errors="surrogatepass"))


def _shorten(data: bytes) -> bytes:
    """Fit a long value into an index entry. Equality stays exact; order is by its start."""
    return data if len(data) <= _KEPT_BYTES else data[:_KEPT_BYTES] + hashlib.sha256(data).digest()
