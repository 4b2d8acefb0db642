"""The words of a content, for matching a query."""

import re
import unicodedata
from collections.abc import Mapping
from itertools import pairwise

from ditto_trio._support.canonical import canonical_json
from ditto_trio._support.messages import without_media
from ditto_trio.contracts import JsonValue

# Thai and Lao, kana, Han and Hangul: scripts in which spaces do not set words apart.
_UNSPACED = "\u0e00-\u0eff\u3005\u3041-\u30fa\u30fc-\u30ff\u3400-\u9fff\uac00-\ud7af\U00020000-\U0003ffff"
_UNSPACED_RUN = f"([{_UNSPACED}]+)"


def text_of(content: JsonValue) -> str:
    """Give a content as text: a string as it is, parts joined by spaces, anything else as JSON."""
    content, _ = without_media(content)  # base64 has no words
    if isinstance(content, str):
        return content
    if isinstance(content, list | tuple):
        return " ".join(part["text"] if _is_text(part) else canonical_json(part) for part in content)
    return canonical_json(content)


def _is_text(part: JsonValue) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)


def terms_of(content: JsonValue, *, is_query: bool = False) -> set[str]:
    """Give the words, and for unspaced scripts the pairs of neighbouring characters."""
    pieces = re.split(_UNSPACED_RUN, unicodedata.normalize("NFKC", text_of(content)).casefold())
    terms = set(re.findall(r"[\w-]+", " ".join(pieces[::2])))
    for run in pieces[1::2]:
        terms.update(map("".join, pairwise(run)))
        if len(run) == 1 or not is_query:  # so that a query of one character finds it inside a run
            terms.update(run)
    return terms
