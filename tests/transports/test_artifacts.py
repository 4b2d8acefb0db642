import socket

import anyio
import pytest

from ditto_trio import ContractError, DittoError, Runtime, TransportError
from ditto_trio.transports import InMemoryArtifactStore, PayloadCodec, create_ipc_transport, serve_worker_ipc
from tests.support import remote

pytestmark = pytest.mark.anyio


async def test_only_a_value_strictly_over_the_limit_goes_by_reference():
    codec = PayloadCodec(InMemoryArtifactStore(), inline_limit_bytes=6)
    assert await codec.encode("éé") == {"kind": "inline", "value": "éé"}
    payload = await codec.encode("ééa")
    assert payload["reference"]["uri"].startswith("ditto://artifact/")
    assert await codec.decode(payload) == "ééa"
    with pytest.raises(DittoError, match="no artifact store here"):
        await PayloadCodec().decode(payload)
    await codec.release(payload)
    with pytest.raises(DittoError, match="no such artifact"):
        await codec.decode(payload)


@pytest.mark.parametrize(
    "payload", [None, {"kind": "inline"}, {"kind": "reference", "reference": {"uri": 1}}]
)
async def test_what_is_not_a_payload_is_refused(payload):
    with pytest.raises(ContractError):
        await PayloadCodec().decode(payload)


async def test_the_store_is_bounded_and_deleting_makes_room():
    store = InMemoryArtifactStore(max_bytes=10)
    reference = await store.put("x" * 8)
    with pytest.raises(DittoError, match="room for 0 more"):
        await store.put(1)
    await store.delete(reference)
    assert await store.get(await store.put(1)) == 1


@pytest.mark.parametrize("holder", ["caller", "worker"])
async def test_a_store_at_one_end_only(holder):
    store, large, (ours, theirs) = InMemoryArtifactStore(), "x" * 100_000, socket.socketpair()
    with ours, theirs:
        async with (
            Runtime(workers=remote.workers, artifacts=store if holder == "worker" else None) as workers,
            anyio.create_task_group() as group,
            create_ipc_transport(id="far", channel=ours) as transport,
            Runtime(artifacts=store if holder == "caller" else None) as runtime,
        ):
            await group.start(serve_worker_ipc, workers, theirs)
            await transport.register_workers(runtime)
            assert await runtime.invoke("LAB.INFLATE", len(large)) == large
            if holder == "caller":
                with pytest.raises(TransportError, match=r"did not run.*has no artifact store"):
                    await runtime.invoke("LAB.ECHO", large)
            workers.request_close()
    assert store._texts == {}
