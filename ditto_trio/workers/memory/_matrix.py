"""The vectors of a SQLite store, kept in memory so that a search is one matrix product.

The file is the truth. A search first loads the vectors whose serial is new, whichever process wrote them.
Nothing announces a removed vector: it is passed over when it comes up, and dropped when room runs out.
"""

import json

import numpy as np
from numpy.typing import NDArray

from ._embedding import Vector
from ._fields import SqlFilter
from ._sql import Ranking, SqlSession

_FLOAT = np.dtype("<f4")
_OVERSAMPLING = 20


def pack(vector: Vector) -> bytes:
    """Give a vector as the file holds it."""
    return np.asarray(vector, _FLOAT).tobytes()


class Matrix:
    """A copy of `ditto_memory_vectors`, in order of serial. It is only used inside a transaction."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        """Let go of the copy."""
        self._count = 0
        self._serials = np.empty(0, np.int64)
        self._rows = np.empty((0, 0), _FLOAT)

    def rank(self, db: SqlSession, vector: Vector, filter: SqlFilter, limit: int) -> Ranking:
        """Give the memories whose vectors are nearest, by cosine similarity."""
        self._load_new(db, len(vector))
        serials = self._serials[: self._count]
        # Not `@`: BLAS would spin up a thread on every core for a product that memory speed limits.
        scores = np.einsum("ij,j->i", self._rows[: self._count], np.asarray(vector, _FLOAT))
        # The best few usually hold enough that still exist and pass the filter, and are quick to look up.
        ranking = _look_up(db, serials, scores, filter, limit * _OVERSAMPLING)
        if len(ranking) < limit and len(serials) > limit * _OVERSAMPLING:
            allowed = np.isin(serials, _stored_serials(db, filter))
            ranking = _look_up(db, serials[allowed], scores[allowed], filter, limit)
        return ranking[:limit]

    def _load_new(self, db: SqlSession, dimensions: int) -> None:
        newest = int(self._serials[self._count - 1]) if self._count else 0
        ((new,),) = db.execute("SELECT count(*) FROM ditto_memory_vectors WHERE serial > ?", [newest])
        if self._count + new > len(self._serials) or not self._count:
            self._drop_removed(db)
            self._resize((self._count + new) * 5 // 4, dimensions)
        select = "SELECT serial, vector FROM ditto_memory_vectors WHERE serial > ? ORDER BY serial"
        for serial, packed in db.execute(select, [newest]):
            self._serials[self._count] = serial
            self._rows[self._count] = np.frombuffer(packed, _FLOAT)
            self._count += 1

    def _drop_removed(self, db: SqlSession) -> None:
        kept = np.isin(self._serials[: self._count], _stored_serials(db, SqlFilter(None)))
        count = 0
        # Run by run, in place: a mask would copy the whole matrix.
        for start, end in np.flatnonzero(np.diff(kept, prepend=False, append=False)).reshape(-1, 2).tolist():
            if start != count:
                self._serials[count : count + end - start] = self._serials[start:end]
                self._rows[count : count + end - start] = self._rows[start:end]
            count += end - start
        self._count = count

    def _resize(self, capacity: int, dimensions: int) -> None:
        serials, rows = np.empty(capacity, np.int64), np.empty((capacity, dimensions), _FLOAT)
        if self._count:
            serials[: self._count] = self._serials[: self._count]
            rows[: self._count] = self._rows[: self._count]
        self._serials, self._rows = serials, rows


def _look_up(
    db: SqlSession, serials: NDArray[np.int64], scores: NDArray[np.float32], filter: SqlFilter, count: int
) -> Ranking:
    """Of the `count` highest scores, give those whose memory exists and passes the filter."""
    best = _best(scores, count)
    scored = dict(zip(serials[best].tolist(), scores[best].tolist(), strict=True))
    select = f"""
        SELECT v.serial, v.seq FROM json_each(?) wanted CROSS JOIN ditto_memory_vectors v
        WHERE v.serial = wanted.value AND {filter.sql("v.seq", row_by_row=True)}"""
    seqs = dict(db.execute(select, [json.dumps(list(scored)), *filter.parameters]))
    return [(seqs[serial], score) for serial, score in scored.items() if serial in seqs]


def _stored_serials(db: SqlSession, filter: SqlFilter) -> NDArray[np.int64]:
    # As one value, because a Python row for each serial costs more than the search.
    select = f"SELECT group_concat(v.serial) FROM ditto_memory_vectors v WHERE {filter.sql('v.seq')}"
    ((serials,),) = db.execute(select, filter.parameters)
    return np.fromstring(serials or "", np.int64, sep=",")


def _best(scores: NDArray[np.float32], limit: int) -> NDArray[np.intp]:
    """Give the places of the highest scores, highest first, and earlier first among equals."""
    lowest = np.partition(scores, -limit)[-limit] if len(scores) > limit else -np.inf
    places = np.flatnonzero(scores >= lowest)
    return places[np.argsort(-scores[places], kind="stable")[:limit]]
