"""Text to search terms, done here so that every database splits and folds it in the same way.

Stored indexes hold what `index_terms` gave, so a change to it needs a new format version.
"""

import re
import unicodedata
from collections.abc import Iterator

from ditto_trio.contracts import JsonValue

MAX_QUERY_TERMS = 256
_MAX_TERM_LENGTH = 100

# The patterns stay strings until they are used: compiling such wide ranges would slow the import.
_ACCENTS = "[\u0300-\u036f\u0591-\u05bd\u05bf-\u05c2\u064b-\u065f\u00ad]"
_STROKES = str.maketrans({"ø": "o", "ł": "l", "đ": "d", "\u0131": "i", "æ": "ae", "œ": "oe"})
# Scripts that put no space around a word: Thai, Lao, Myanmar, Khmer, kana, Han and Hangul.
_UNSPACED = (
    "\u0e01-\u0edf\u1000-\u1049\u1780-\u17d3\u3005\u3041-\u3096\u30a1-\u30fa\u30fc"
    "\u3400-\u4dbf\u4e00-\u9fff\uac00-\ud7a3\U00020000-\U000323af"
)
# Indic vowel signs are part of a word, though they are not `\w`.
_RUNS = f"([{_UNSPACED}]+)|((?:[^\\W_{_UNSPACED}]|[\u0900-\u0963\u0966-\u0dff])+)"

# Words that frame a question. Many are rare in prose, so they would outweigh the words of its subject.
_FILLER = frozenset(
    re.findall(
        r"\w+",
        """a about am an and any are as at be been but by can could did do does for from had has have how i
        if in into is it its me my of on or our s should so t that the their them then there these they this
        those to us was we were what when where which who whom why will with would you your
        anyone anything describe explain happen happened happens one ones please someone something tell""",
    )
)


def text_of(content: JsonValue) -> str:
    """Give the strings and numbers in a JSON value, a line each."""
    if isinstance(content, dict):
        content = list(content.values())
    if isinstance(content, list):
        return "\n".join(filter(None, map(text_of, content)))
    return "" if content is None or isinstance(content, bool) else str(content)


def index_terms(text: str) -> str:
    """Give the terms that a text is found by, with spaces between them."""
    return " ".join(_terms(text, single_characters=True))


def query_terms(text: str) -> list[str]:
    """Give the distinct terms to look for. English filler words count only when there is nothing else."""
    terms = list(dict.fromkeys(_terms(text, single_characters=False)))
    return ([term for term in terms if term not in _FILLER] or terms)[:MAX_QUERY_TERMS]


def _terms(text: str, *, single_characters: bool) -> Iterator[str]:
    for unspaced, word in _runs(text):
        if word:
            yield word[:_MAX_TERM_LENGTH]
            continue
        # Without a dictionary, every pair of neighbours may be a word.
        yield from (unspaced[start : start + 2] for start in range(len(unspaced) - 1))
        if single_characters or len(unspaced) == 1:
            yield from unspaced


def _runs(text: str) -> list[tuple[str, str]]:
    if text.isascii():
        return re.findall("()([a-z0-9]+)", text.lower())
    plain = re.sub(_ACCENTS, "", unicodedata.normalize("NFKD", text).casefold()).translate(_STROKES)
    return re.findall(_RUNS, unicodedata.normalize("NFC", plain))
