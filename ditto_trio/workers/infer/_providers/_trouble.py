"""A vendor's own account of a failure, from the many shapes that error bodies have."""

from contextlib import suppress

from ditto_trio.contracts import JsonValue

_PASSING_TYPES = ("overloaded_error", "api_error", "rate_limit_error", "timeout_error", "server_error")
_PASSING_CODES = (429, 500, 502, 503, 504, "server_error", "rate_limit_exceeded")
_LONGEST_REASON = 500


def error_in(event: JsonValue) -> JsonValue:
    """Give the error that an event or a whole reply reports, if it does."""
    if error := event.get("error"):
        return error
    if "type" not in event:
        return None
    if event["type"] == "response.failed":
        return event["response"].get("error")
    return event if event["type"] == "error" else None


def is_passing_error(error: JsonValue) -> bool:
    """Say whether an error in a stream is of a kind that goes away by itself."""
    return isinstance(error, dict) and (
        error.get("type") in _PASSING_TYPES or error.get("code") in _PASSING_CODES
    )


def reason_in(body: JsonValue, key: str | None) -> str:
    """Give the vendor's words, without the key, as the end of a sentence."""
    words = ""
    with suppress(RecursionError):
        words = _words(body)
    words = " ".join((words.replace(key, "[key]") if key else words).split())
    return f": {words[:_LONGEST_REASON]}" if words else "."


def _words(body: JsonValue) -> str:
    if isinstance(body, list):
        return "; ".join(filter(None, map(_words, body)))
    if not isinstance(body, dict):
        return body if isinstance(body, str) else ""
    if "msg" in body:  # one problem of a 422, as Mistral and vLLM list them. Its "input" is the user's data.
        place = body.get("loc")
        return f"{'.'.join(map(str, place))}: {body['msg']}" if isinstance(place, list) else str(body["msg"])
    # OpenRouter says only that the provider failed, and puts the provider's words beside that.
    raw = body["metadata"].get("raw") if isinstance(body.get("metadata"), dict) else None
    return _words([body.get("error") or body.get("message"), body.get("detail"), raw])


def retry_delay(body: JsonValue) -> float | None:
    """Give the seconds in Google's `RetryInfo`, which stands in for a Retry-After header."""
    body = body[0] if isinstance(body, list) and body else body
    with suppress(AttributeError, LookupError, TypeError, ValueError):
        for detail in body.get("error", body)["details"]:
            if "retryDelay" in detail and (seconds := float(detail["retryDelay"].removesuffix("s"))) >= 0:
                return seconds
    return None
