"""Random programs under random trouble, in every placement: each record says what the handlers really did."""

from collections import Counter

import pytest

from ditto_trio import StepRecord
from tests.support.model_check import placements

pytestmark = pytest.mark.anyio

SEEDS = {"trio": range(60), "asyncio": range(60, 120)}


async def test_the_promise_holds(broker, anyio_backend):
    tally = Counter()
    async with placements(broker) as check:
        for seed in SEEDS[anyio_backend]:
            tally += await check(seed)
    assert {place for place, _ in tally} == {"NEAR", "IPC", "HTTP", "NATS", "HASTY", "DEEP"}
    assert {status for _, status in tally} >= {"succeeded", "failed", "cancelled", "unknown"}


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize(("truth", "lie"), [("failed", "succeeded"), ("succeeded", "cancelled")])
async def test_a_false_record_is_found(broker, anyio_backend, monkeypatch, truth, lie):
    def falsify(step, name, value):
        object.__setattr__(step, name, lie if name == "status" and value == truth else value)

    async with placements(broker) as check:
        monkeypatch.setattr(StepRecord, "__setattr__", falsify)
        with pytest.raises(AssertionError, match=f"recorded {lie}"):
            for seed in SEEDS[anyio_backend]:
                await check(seed)
