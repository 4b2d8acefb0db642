"""Server-sent events, from bytes.

Lines are found before anything is decoded, so neither U+2028 nor a chunk's end inside a character matters.
"""

from .._contracts import InferError

MAX_EVENT_BYTES = 1024 * 1024


class EventParser:
    """Gives the `data` of each complete event. Every vendor repeats an event's name inside its data."""

    def __init__(self) -> None:
        self._line = bytearray()
        self._data: list[bytes] = []
        self._size = 0
        self._after_cr = False

    def feed(self, chunk: bytes) -> list[str]:
        """Take the next bytes, and give the events that they complete."""
        # The line ended at the CR, so that an event does not wait for a LF that may never come.
        lines = (chunk.removeprefix(b"\n") if self._after_cr else chunk).splitlines(keepends=True)
        self._after_cr = chunk.endswith(b"\r")
        events = []
        for piece in lines:
            self._line += piece.rstrip(b"\r\n")
            if self._size + len(self._line) > MAX_EVENT_BYTES:
                raise InferError(
                    f"One event of the reply is over {MAX_EVENT_BYTES} bytes.", code="RESPONSE_TOO_LARGE"
                )
            if not piece.endswith((b"\n", b"\r")):
                continue
            line = bytes(self._line).removeprefix(b"\xef\xbb\xbf")
            self._line.clear()
            if line.startswith(b"data:"):
                self._data.append(line[5:].removeprefix(b" "))
                self._size += len(line)
            elif not line and self._data:
                events.append(b"\n".join(self._data).decode(errors="replace"))
                self._data, self._size = [], 0
        return events
