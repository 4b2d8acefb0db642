"""Files from the Hugging Face hub, which keeps them in its own cache."""

import os
from pathlib import Path

import pytest


def download(model, *names):
    """Give the folder that holds these files of a model. Only the hub's refusal skips the test."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import hf_hub_download

    try:
        paths = [hf_hub_download(model, name) for name in names]
    except Exception as error:
        if (status := _refusal(error)) is None:
            raise
        pytest.skip(f"NOT TESTED ON A REAL MODEL: the hub refused {model} with HTTP {status}")
    return Path(paths[0].removesuffix(names[0]))


def _refusal(error):
    while error is not None:
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403, 404, 429):
            return status
        error = error.__cause__
    return None
