"""Random ids."""

import os


def new_id() -> str:
    """Give what `str(uuid.uuid4())` gives. That module is slow, both to load and for each id."""
    text = os.urandom(16).hex()
    return f"{text[:8]}-{text[8:12]}-4{text[13:16]}-{'89ab'[int(text[16], 16) % 4]}{text[17:20]}-{text[20:]}"
