import subprocess
from pathlib import Path

import pytest

from tests.support.chats import shop_server
from tests.support.programs import missing, require_program
from tests.support.shop import effects


@pytest.fixture(scope="module")
def node():
    node = require_program("node")
    find = "require.resolve('ai'); require.resolve('@ag-ui/client')"
    if subprocess.run([node, "-e", find], capture_output=True).returncode:
        missing("npm's ai and @ag-ui/client are not under NODE_PATH")
    return node


@pytest.mark.parametrize("kind", ["uvicorn", "hypercorn", "fastapi"])
def test_the_ai_sdk_and_ag_ui_clients_hold_a_whole_conversation(node, kind, tmp_path):
    with shop_server(kind, tmp_path) as server:
        script = Path(__file__).with_name("clients.cjs")
        done = subprocess.run([node, script, server.url], capture_output=True, text=True)
    assert done.stdout == "done\n", done.stderr
    assert effects(tmp_path).count("refunded by the owner") == 2
    assert effects(tmp_path).count("waiting") == effects(tmp_path).count("ended")
