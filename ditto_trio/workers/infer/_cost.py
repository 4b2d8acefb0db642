"""What a call cost, by the list prices in the `genai-prices` package. Nothing is fetched."""

import functools
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from ditto_trio._support.extras import needs_extra
from ditto_trio._support.waiting import in_thread
from ditto_trio.contracts import Usage

from ._contracts import SampleOutput


async def cost_of(reply: SampleOutput) -> float | None:
    """Give what a reply cost in US dollars, or None if its usage or its model's price is not known.

    That is `usage.cost`, which the providers of known vendors fill in, or else the list price of a model of
    that name. It needs the extra `cost`.
    """
    if reply.usage is None or reply.usage.cost is not None:
        return reply.usage.cost if reply.usage else None
    if not await load_prices():
        with needs_extra("cost"):
            raise ModuleNotFoundError(name="genai_prices")
    return with_cost(reply.usage, [reply.model, reply.requested_model], None).cost


async def load_prices() -> bool:
    """Say whether there are prices. Loading them takes a third of a second, once, in a thread."""
    return _load() if _load.cache_info().currsize else await in_thread(_load)


@functools.cache
def _load() -> bool:
    try:
        from genai_prices import data_snapshot
    except ModuleNotFoundError:
        return False
    data_snapshot.get_snapshot()
    return True


def with_cost(usage: Usage, models: Iterable[str | None], price_id: str | None) -> Usage:
    """Give `usage` with the cost of the first of `models` that has a price. Call `load_prices` first."""
    if usage.cost is not None or usage.input_tokens is None or usage.output_tokens is None or not _load():
        return usage
    import genai_prices

    for model in [name for name in models if isinstance(name, str)]:  # the reply is not yet checked
        with suppress(LookupError, ValueError, TypeError):  # no such model, or counts that make no sense
            counts = genai_prices.Usage(
                input_tokens=usage.input_tokens,
                output_tokens=usage.output_tokens,
                cache_read_tokens=usage.cached_input_tokens,
                cache_write_tokens=usage.cache_write_tokens,
            )
            price = genai_prices.calc_price(counts, model, provider_id=price_id)
            return replace(usage, cost=float(price.total_price))
    return usage
