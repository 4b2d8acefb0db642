"""Server-sent events, from bytes.

Events are found before anything is decoded, so neither U+2028 nor a chunk's end inside a character matters.
"""

from .._contracts import InferError

# One event may hold a whole generated image, in base64.
MAX_EVENT_BYTES = 32 * 1024 * 1024

_CR = ord("\r")


class EventParser:
    """Gives the `data` of each complete event. Every vendor repeats an event's name inside its data."""

    def __init__(self) -> None:
        self._unfinished = bytearray()
        self._after_cr = False

    def feed(self, chunk: bytes) -> list[str]:
        """Take the next bytes, and give the events that they complete."""
        held = self._unfinished
        # Nearly always, a chunk is one event of one line.
        if not held and chunk[:6] == b"data: " and chunk[chunk.find(b"\n") :] == b"\n\n" and _CR not in chunk:
            self._after_cr = False
            return [chunk[6:-2].decode("utf-8", "replace")]
        # The line ended at the CR, so that an event does not wait for a LF that may never come.
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        if b"\r" in chunk:
            chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        searched = max(len(held) - 1, 0)
        held += chunk
        if len(held) > MAX_EVENT_BYTES:
            raise InferError(
                f"One event of the reply is over {MAX_EVENT_BYTES} bytes.", code="RESPONSE_TOO_LARGE"
            )
        if (end := held.rfind(b"\n\n", searched)) < 0:
            return []
        text = held[:end].decode(errors="replace").removeprefix("\ufeff")
        del held[: end + 2]
        events = []
        for event in text.split("\n\n"):
            if event.startswith("data: ") and "\n" not in event:
                events.append(event[6:])
            elif data := [line[5:].removeprefix(" ") for line in event.split("\n") if line[:5] == "data:"]:
                events.append("\n".join(data))
        return events
