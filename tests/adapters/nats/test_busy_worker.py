"""A NATS worker with a long queue, and an account with private inboxes."""

import anyio
import pytest

from ditto_trio import NoWorkerAvailableError, Runtime, define_worker
from ditto_trio.adapters.nats import _link, create_nats_transport, serve_worker_nats
from ditto_trio.adapters.nats._link import HEARTBEAT, Msg, open_link
from tests.support.nats import PASSWORD, NatsServer
from tests.support.remote import echo

pytestmark = pytest.mark.anyio


async def test_requests_that_wait_for_a_blocked_worker_all_have_heartbeats(broker, monkeypatch):
    monkeypatch.setattr(_link, "TICK", 0.02)
    beating, count = set(), _link._BACKLOG + 200
    async with open_link(broker.url, None) as worker, open_link(broker.url, None) as caller:
        worker.bounces = "bounces"
        worker.join("busy.work", "queue", requests=True)
        await flush(worker)  # and from here on, it reads nothing
        caller.join("busy.inbox.*")
        for number in range(count):
            caller.publish("busy.work", b"{}", f"busy.inbox.{number}")
        with anyio.fail_after(60):
            while len(beating) < count:
                if isinstance(news := await caller.receive(), Msg):
                    assert news.data == HEARTBEAT
                    beating.add(news.subject)


async def flush(link):
    async def listen():
        while True:
            await link.receive()

    async with anyio.create_task_group() as group:
        group.start_soon(listen)
        await link.flush()
        group.cancel_scope.cancel()


async def test_a_request_that_finds_the_queue_full_is_refused(broker, monkeypatch):
    monkeypatch.setattr(_link, "_REQUEST_BACKLOG", 0)
    async with (
        anyio.create_task_group() as group,
        Runtime(workers=[define_worker("W", nodes={"FULL.DO": echo})]) as far,
        create_nats_transport(id="nats", url=broker.url) as transport,
        Runtime() as near,
    ):
        await group.start(serve_worker_nats, far, broker.url)
        await transport.register_workers(near, ["FULL.DO"])
        with pytest.raises(NoWorkerAvailableError):
            await near.invoke("FULL.DO", None)


@pytest.mark.parametrize("prefix", ["_MINE", b"_MINE.deeper"])
async def test_replies_come_under_the_inbox_prefix(tmp_path, prefix):
    user = f'user: ditto, password: {PASSWORD}, permissions: {{subscribe: ["ditto.>", "_MINE.>"]}}'
    (tmp_path / "nats.conf").write_text(f"authorization {{users: [{{{user}}}]}}")
    with NatsServer(tmp_path / "nats.conf") as server:
        async with (
            anyio.create_task_group() as group,
            Runtime(workers=[define_worker("W", nodes={"W.DO": echo})]) as far,
            create_nats_transport(
                id="n", url=server.url, connect_options={"inbox_prefix": prefix}
            ) as transport,
            Runtime() as near,
        ):
            await group.start(serve_worker_nats, far, server.url)
            await transport.register_workers(near, ["W.DO"])
            assert await near.invoke("W.DO", "heard") == "heard"
