import math

import anyio
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ditto_trio._support.usage import sum_usage
from ditto_trio.contracts import Usage
from ditto_trio.testing import ScriptedProvider
from ditto_trio.workers import infer
from tests.support.infer import sample, scripted

pytestmark = pytest.mark.anyio


def up_to(tokens):
    return infer.GenerationConfig(max_tokens=tokens)


def use_it_all(request):
    return Usage(input_tokens=5, output_tokens=request.generation.max_tokens)


@settings(max_examples=25)
@given(limit=st.integers(1, 1500), sizes=st.lists(st.integers(1, 300), min_size=1, max_size=12))
async def test_concurrent_calls_pass_the_limit_by_at_most_one_prompt(limit, sizes):
    budget, results = infer.TokenBudget(limit), []

    async def ask(size):
        results.append(await sample(runtime, generation=up_to(size)))

    provider = ScriptedProvider(["a", "b", use_it_all], repeat=True)
    async with scripted(provider, budget=budget) as runtime, anyio.create_task_group() as group:
        for size in sizes:
            group.start_soon(ask, size)
    assert (
        budget.spent == sum(5 + request.generation.max_tokens for request in provider.requests) <= limit + 5
    )
    refused = [result.error.code for result in results if result.error]
    assert refused == ["BUDGET_EXHAUSTED"] * (len(sizes) - len(provider.requests))
    assert not (refused and budget.remaining)


async def test_calls_that_fit_run_together():
    all_started = anyio.Event()
    provider = ScriptedProvider(
        all_started, all_started, lambda _: all_started.set(), usage=Usage(total_tokens=7)
    )
    budget = infer.TokenBudget(100_000)
    async with scripted(provider, budget=budget) as runtime, anyio.create_task_group() as group:
        for _ in range(3):
            group.start_soon(sample, runtime)
    assert (budget.spent, provider.requests[0].generation.max_tokens) == (21, 4096)


@pytest.mark.parametrize("reply", ["No usage", Usage(input_tokens=3), RuntimeError(), math.inf])
async def test_unknown_usage_is_charged_as_the_most_it_can_be(reply):
    budget = infer.TokenBudget(1000)
    async with scripted(ScriptedProvider(reply), budget=budget, timeout=0.05) as runtime:
        await sample(runtime, generation=up_to(100))
    assert 100 < budget.spent < 200


async def test_refused_request_costs_nothing():
    budget = infer.TokenBudget(1000)
    async with scripted(
        ScriptedProvider(infer.InferError("429", code="PROVIDER_HTTP_ERROR")), budget=budget
    ) as runtime:
        await sample(runtime)
    assert budget.remaining == 1000


def test_sum_is_known_only_where_every_call_is():
    whole, total_only = Usage(input_tokens=1, output_tokens=2, reasoning_tokens=1), Usage(total_tokens=10)
    assert sum_usage([whole, whole]) == Usage(
        input_tokens=2, output_tokens=4, total_tokens=6, reasoning_tokens=2
    )
    assert sum_usage([whole, total_only]) == Usage(total_tokens=13, reasoning_tokens=1)
    assert sum_usage([whole, None]) is None
