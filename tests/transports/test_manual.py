"""The placement pages and the example work as written."""

import sys

import pytest

from tests.support.docs import BLOCK, ROOT, run_example, run_page
from tests.support.placements import TOKEN, Server


@pytest.mark.anyio
async def test_the_pages_code_runs(broker, tmp_path, monkeypatch):
    (tmp_path / "app.py").write_text(BLOCK.search((ROOT / "docs/placement.md").read_text("utf-8"))["code"])
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("DITTO_TRANSPORT_HTTP_WORKER_TOKEN", TOKEN)
    servers = [Server(kind, nats=broker, prefix="ditto", target="app:workers") for kind in ("http", "nats")]
    with servers[0] as web, servers[1]:
        addresses = {"http://127.0.0.1:8080": web.url, "nats://127.0.0.1:4222": broker.url}
        page = await run_page("docs/placement.md", needs=["child", "http", "nats"], replace=addresses)
        assert {"open_worker_process", "create_http_transport", "create_nats_transport"} <= page.keys()
    del sys.modules["app"]


def test_the_example_runs_one_graph_in_every_placement(broker):
    remote = [f"{name}: HELLO from another process" for name in ("IPC", "HTTP", "NATS")]
    assert run_example("placement", broker.url) == ["direct: HELLO from this process", *remote]
