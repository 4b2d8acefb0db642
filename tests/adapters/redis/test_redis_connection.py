import asyncio
import subprocess
import traceback
from functools import partial

import anyio
import pytest

from ditto_trio.adapters.redis import RedisArtifactStore, RedisCacheStore, RedisContextStore
from ditto_trio.contracts import ConfigError, DittoError
from ditto_trio.runtime import Graph, Retry, RunRecord, Runtime
from ditto_trio.testing._conformance import cancel_after
from ditto_trio.workers.context import UPDATE, ContextScope, create_context_worker
from ditto_trio.workers.infer import CacheKey, CacheSelector
from tests.support.contexts import context_of, ids, refused
from tests.support.programs import free_port, require_program
from tests.support.redis import RedisServer

pytestmark = pytest.mark.anyio

scope = ContextScope(turn_id="t")


def shown(error):
    return "".join(traceback.format_exception(error))


async def test_a_restart_gives_a_clear_error_and_then_recovery(server):
    url, key = server.url, CacheKey(scope="s", key="k")
    async with (
        RedisContextStore(url) as contexts,
        RedisCacheStore(url) as cache,
        RedisArtifactStore(url) as files,
    ):
        stored = await contexts.compare_and_set(scope, None, context_of("a"))
        await cache.write(key, "cached", ttl=None, tags=())
        reference = await files.put("kept")
        server.run("SAVE")
        server.stop()
        for read, what in [(contexts.get, scope), (cache.lookup, key), (files.get, reference)] * 2:
            with pytest.raises(
                DittoError, match=f"Redis at 127.0.0.1:{server.port}.*refused or lost"
            ) as caught:
                await read(what)
            assert caught.value.code == ("STATE_" if what is scope else "") + "STORE_UNAVAILABLE"
        server.start()
        assert ids(await contexts.compare_and_set(scope, stored.version, context_of("b"))) == ["b"]
        assert ((await cache.lookup(key)).value, await files.get(reference)) == ("cached", "kept")


async def test_callers_cancelled_while_it_reconnects_leave_the_store_usable(server):
    async with RedisContextStore(server.url, timeout=60) as store:
        for waits in range(20):
            store._link.close()
            await cancel_after(waits, partial(store.get, scope))
            assert await store.get(scope) is None
        assert len(server.run("CLIENT", "LIST").splitlines()) == 2  # ours and the one that asks


async def test_a_stalled_server_times_out_and_a_lost_write_says_that_it_is_in_doubt(server, monkeypatch):
    async with RedisContextStore(server.url, timeout=60) as store:
        with server.stalled(), monkeypatch.context() as patch:
            patch.setattr(store, "_timeout", 0.1)  # only while no answer can come, so that load does no harm
            with refused("OUTCOME_UNKNOWN", "in time. The write may or may not"):
                await store.compare_and_set(ContextScope(turn_id="lost"), None, context_of())
            with refused("STATE_STORE_UNAVAILABLE", "Could not connect.*in time"):
                await store.get(scope)
        assert await store.get(scope) is None


async def test_cancelled_reads_do_not_pile_up_behind_a_stalled_server(server, monkeypatch):
    monkeypatch.setattr("ditto_trio.adapters.redis._store._MOST_ABANDONED", 3)
    async with RedisContextStore(server.url, timeout=60) as store:
        with server.stalled():
            first = store._link
            for _ in range(20):
                await cancel_after(0, partial(store.get, scope))
            assert first.abandoned == 4 and store._link is not first
        assert await store.get(scope) is None


async def test_a_cancel_ends_a_read_at_once_and_waits_for_a_write(server):
    ended = []

    async def note(name, call):
        try:
            await call()
        finally:
            ended.append(name)

    async with RedisContextStore(server.url, timeout=60) as store:
        async with anyio.create_task_group() as outer:
            with server.stalled():
                scopes = [anyio.CancelScope(), anyio.CancelScope()]

                async def within(cancel_scope, *args):
                    with cancel_scope:
                        await note(*args)

                outer.start_soon(within, scopes[0], "read", partial(store.get, scope))
                write = partial(store.compare_and_set, scope, None, context_of("a"))
                outer.start_soon(within, scopes[1], "write", write)
                await anyio.wait_all_tasks_blocked()
                for cancel_scope in scopes:
                    cancel_scope.cancel()
                await anyio.sleep(0.01)
                await anyio.wait_all_tasks_blocked()
                assert ended == ["read"]
        assert ids(await store.get(scope)) == ["a"]


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_native_cancel_also_waits_for_a_write(server):
    async with RedisContextStore(server.url, timeout=60) as store:
        with server.stalled():
            task = asyncio.create_task(store.compare_and_set(scope, None, context_of("a")))
            for _ in range(2):
                await anyio.sleep(0.02)
                task.cancel()
            await anyio.sleep(0.02)
            assert not task.done()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert ids(await store.get(scope)) == ["a"]


async def test_the_connection_outlives_a_cancelled_body_and_then_closes(server):
    with anyio.CancelScope() as body:
        async with RedisContextStore(server.url) as store:
            body.cancel()
            with anyio.CancelScope(shield=True):
                await anyio.sleep(0.01)
                await store.compare_and_set(scope, None, context_of())
            await anyio.sleep_forever()
    assert body.cancelled_caught and server.run("DBSIZE") == "1"
    assert len(server.run("CLIENT", "LIST").splitlines()) == 1
    with refused("STATE_STORE_UNAVAILABLE", "not open"):
        await store.get(scope)
    with pytest.raises(ZeroDivisionError):
        async with store:
            raise ZeroDivisionError


async def test_a_full_server_refuses_a_write_and_still_reads(server):
    key = CacheKey(scope="s", key="k")
    async with RedisContextStore(server.url) as store, RedisCacheStore(server.url) as cache:
        await cache.write(key, "old", ttl=None, tags=())
        server.run("CONFIG", "SET", "maxmemory", "1")
        with refused("STATE_STORE_UNAVAILABLE", "OOM"):
            await store.compare_and_set(scope, None, context_of())
        assert await store.get(scope) is None
        for written in (key, CacheKey(scope="s", key="new")):
            with pytest.raises(DittoError, match="OOM"):
                await cache.write(written, "new", ttl=None, tags=())
        assert (await cache.lookup(key)).value == "old"
        assert await cache.invalidate(CacheSelector(type="key", key=key)) == 1


async def test_a_primary_that_became_a_replica_is_left_for_a_new_connection(server, tmp_path):
    (tmp_path / "primary").mkdir()
    with RedisServer(tmp_path / "primary") as primary:
        async with RedisContextStore(server.url) as store:
            first = store._link
            server.run("REPLICAOF", "127.0.0.1", str(primary.port))
            with refused("STATE_STORE_UNAVAILABLE", "read-only replica"):
                await store.compare_and_set(scope, None, context_of())
            server.run("REPLICAOF", "NO", "ONE")
            await store.compare_and_set(scope, None, context_of())
            assert store._link is not first


async def test_a_step_whose_write_is_in_doubt_is_unknown_and_not_retried(server, monkeypatch):
    graph = Graph("add").node("add", UPDATE, [], lambda input, _: input, retry=Retry(attempts=3, backoff=0))
    async with (
        RedisContextStore(server.url, timeout=60) as store,
        Runtime(workers=[create_context_worker(store=store)]) as runtime,
    ):
        await store.compare_and_set(scope, None, context_of())
        write = store.compare_and_set

        async def write_unheard(*args):
            with server.stalled(), monkeypatch.context() as patch:
                patch.setattr(store, "_timeout", 0.1)
                await write(*args)

        monkeypatch.setattr(store, "compare_and_set", write_unheard)
        record = RunRecord()
        with refused("OUTCOME_UNKNOWN"):
            await runtime.run(
                graph, {"scope": scope, "add": [{"role": "user", "content": "Hi"}]}, record=record
            )
    assert (record.steps["add"].status, record.steps["add"].attempts) == ("unknown", 1)


async def test_the_password_stays_out_of_reprs_errors_and_logs(server, caplog):
    caplog.set_level("DEBUG")
    wrong = server.url.replace("%3A", "")
    for url, says in [(wrong, "password"), (wrong.replace(str(server.port), str(free_port())), "refused")]:
        store = RedisCacheStore(url)
        with pytest.raises(DittoError, match=says) as caught:
            async with store:
                pass
        assert "hunter2" not in repr(store) + shown(caught.value) + caplog.text


@pytest.mark.parametrize(
    "url",
    ["redis://ann:hunter2/x@host", "redis://ann:1/hunter2@host", "redis://:hunter2@host/db", "hunter2", None],
)
def test_a_url_that_would_be_misread_is_refused_without_quoting_it(url):
    with pytest.raises(ConfigError, match="looks like") as caught:
        RedisCacheStore(url)
    assert "hunter2" not in shown(caught.value)


@pytest.fixture
def tls_url(tmp_path):
    cert, key, port = str(tmp_path / "cert.pem"), str(tmp_path / "key.pem"), free_port()
    make = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -addext"
    command = [require_program("openssl"), *make.split(), "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*command, "-out", cert, "-keyout", key], check=True, capture_output=True)
    options = ["--tls-port", str(port), "--tls-cert-file", cert, "--tls-key-file", key]
    with RedisServer(tmp_path, *options, "--tls-auth-clients", "no") as server:
        yield (
            server.url.replace("redis:", "rediss:").replace(f":{server.port}", f":{port}")
            + f"?ssl_ca_certs={cert}"
        )


async def test_tls_checks_the_certificate_and_its_host_name(tls_url):
    async with RedisContextStore(tls_url, timeout=60) as store:
        assert await store.get(scope) is None
    for url in (tls_url.replace("127.0.0.1", "localhost"), tls_url.partition("?")[0]):
        with refused("STATE_STORE_UNAVAILABLE", "TLS failed"):
            async with RedisContextStore(url, timeout=60):
                pass
