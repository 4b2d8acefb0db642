"""Our own page, as one document whose policy lets it run its own script and reach only its own server."""

import base64
import hashlib
import html
import json
from importlib.resources import files
from string import Template

from ._asks import ChatLimits


def build_page(name: str, limits: ChatLimits, can_approve: bool) -> tuple[str, dict[str, str]]:
    """Give the page and the headers to send with it."""
    style, script = _read("page.css"), _read("markdown.js") + _read("draw.js") + _read("page.js")
    known = {
        "attachmentBytes": min(limits.attachment_bytes, 2**53),
        "bodyBytes": min(limits.body_bytes, 2**53),
        "canApprove": can_approve,
    }
    page = Template(_read("page.html")).substitute(
        name=html.escape(name), limits=html.escape(json.dumps(known)), style=style, script=script
    )
    policy = (
        f"default-src 'none'; script-src {_hash(script)}; style-src {_hash(style)}; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
    return page, {"content-security-policy": policy}


def _read(name: str) -> str:
    return (files("ditto_trio.chat") / "page" / name).read_text(encoding="utf-8")


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
