"""A real model: SmolLM2-135M-Instruct on llama.cpp. Both are set up once, in ~/.cache/ditto-trio.

`llama` is the server's origin. `live_config` makes it the default provider, once through each of its three
endpoints. The model tests the protocol, not judgement.
"""

import fcntl
import os
import re
import shutil
import subprocess
import time
from dataclasses import replace
from pathlib import Path

import httpx
import pytest

from ditto_trio.config import load_config
from tests.live.hub import download
from tests.support.model_server import provider_env
from tests.support.programs import free_port, missing

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ditto-trio"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    cases = {}
    for item in items:
        if item.get_closest_marker("live"):
            # The first test's fixtures may have a download to wait for.
            item.add_marker(pytest.mark.timeout(300, func_only=True))
            # A case runs on one backend right after the other, while its server still has the prompts cached.
            case = cases.setdefault(re.sub("trio|asyncio", "", item.nodeid), len(cases))
            item.add_marker(pytest.mark.xdist_group(str(case)))


def find_server():
    prefix = CACHE / "llama.cpp"
    if found := shutil.which("llama-server") or shutil.which("llama-server", path=prefix / "bin"):
        return found
    if not shutil.which("micromamba"):
        missing("neither llama-server nor micromamba, which could install it, is on PATH")
    install = ["micromamba", "create", "--quiet", "--yes", "--prefix", prefix, "--override-channels"]
    subprocess.run([*install, "--channel", "conda-forge", "llama.cpp=*=cpu*"], check=True, timeout=600)
    return prefix / "bin" / "llama-server"


def find_model():
    target = CACHE / "smollm2-135m-instruct-q8.gguf"
    if target.exists():
        return target
    from tests.live.convert import FILES, convert

    source, draft = download(MODEL, *FILES), target.with_suffix(".part")
    convert(source, draft)
    return draft.replace(target)


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        model, program = find_model(), find_server()
    port, log = free_port(), tmp_path_factory.mktemp("llama") / "server.log"
    # Each test process has a server with one thread, since two threads stall whenever either loses its core.
    options = f"--host 127.0.0.1 --port {port} --offline --no-ui -c 8192 -np 2 -t 1 --cache-ram 512 --slots"
    # Builds for any x86 CPU have no fast half-precision arithmetic, and are twice as quick without it.
    options += " --flash-attn off -ctk f32 -ctv f32"
    template = Path(__file__).with_name("tools.jinja")
    command = [program, "-m", model, "--chat-template-file", template, *options.split()]
    with (
        log.open("wb") as output,
        subprocess.Popen(
            [*command, "--embeddings", "--pooling", "mean"], stdout=output, stderr=output
        ) as server,
    ):
        try:
            origin, deadline = f"http://127.0.0.1:{port}", time.monotonic() + 120
            while not is_ready(origin):
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()[-3000:]
                time.sleep(0.1)
            yield origin
        finally:
            server.kill()


def is_ready(origin):
    try:
        return httpx.get(f"{origin}/health", verify=False, trust_env=False).is_success
    except httpx.TransportError:
        return False


@pytest.fixture(params=["openai-compatible", "openai-responses", "anthropic"])
def live_config(request, llama):
    config = load_config(
        env=provider_env(llama, request.param) | {"DITTO_SHARED_SANDBOX_ALLOW_TOOLS": "weather"}
    )
    # llama.cpp's other two endpoints ignore `output_config` and `text.format`, but enforce a tool's schema.
    options = {} if request.param == "openai-compatible" else {"structuredOutput": "tool"}
    provider = replace(config.providers["fake"], options=options, idle_timeout=240)
    return replace(config, providers={"fake": provider}, timeout=240)
