"""A token budget that concurrent calls share.

A call sets aside the most that it can cost, and starts beside others only if that fits in what they leave.
Otherwise it waits until it is alone, and goes with its reply capped at what is left. So running concurrently
never spends more, and never cuts a reply shorter, than running one by one would.
"""

from collections.abc import Awaitable, Callable
from dataclasses import replace

import anyio

from ditto_trio._support.canonical import dump_json
from ditto_trio._support.messages import MEDIA_TOKENS, lift_media
from ditto_trio._support.rules import whole
from ditto_trio._support.usage import cost_nothing, total_tokens
from ditto_trio._support.wakeup import Wakeup
from ditto_trio.contracts import to_json

from ._contracts import GenerationConfig, InferError, Report, SampleInput, SampleOutput


class TokenBudget:
    """A number of tokens for all the calls of the workers that are given it, in this process.

    `spent` is what ended calls used. One whose usage is unknown counts as the most that it can have used.
    A prompt's size is known only afterwards, so the last call can pass `limit` by that much.

    A call sets aside the most that it can cost: a token for each byte of its prompt, plus `max_tokens` (if
    unset, that of the provider's `options`, or 4096). Calls run together while that fits. Otherwise a call
    waits until it is alone, and its `max_tokens` is capped at what is left.
    """

    def __init__(self, limit: int) -> None:
        whole(1).check("A token budget", limit)
        self.limit = limit
        self.spent = 0
        self._set_aside = 0
        self._queue = anyio.Lock(fast_acquire=True)
        self._settled = Wakeup()

    @property
    def remaining(self) -> int:
        """The tokens that are not spent."""
        return max(self.limit - self.spent, 0)

    async def _pay_for(
        self,
        usual_reply: int,
        invoke: Callable[[SampleInput, Report], Awaitable[SampleOutput]],
        request: SampleInput,
        report: Report,
    ) -> SampleOutput:
        generation = request.generation or GenerationConfig()
        reply = generation.max_tokens or usual_reply
        text, media = lift_media(to_json([request.messages, request.actions, request.output_schema]))
        # No tokenizer makes more than one token of a byte.
        prompt = len(dump_json(text)) + len(media) * MEDIA_TOKENS
        async with self._queue:
            while self._set_aside and self._set_aside + prompt + reply > self.remaining:
                await self._settled.wait()
            if not self.remaining:
                raise InferError(f"The budget of {self.limit} tokens is used up.", code="BUDGET_EXHAUSTED")
            reply = min(reply, self.remaining)
            self._set_aside += prompt + reply
        used = None
        try:
            output = await invoke(replace(request, generation=replace(generation, max_tokens=reply)), report)
            used = total_tokens(output.usage)
            return output
        except Exception as error:
            spent = error.usage if isinstance(error, InferError) else None
            used = 0 if spent is None and cost_nothing(error) else total_tokens(spent)
            raise
        finally:
            self._set_aside -= prompt + reply
            self.spent += prompt + reply if used is None else used
            self._settled.notify()


pay_for = TokenBudget._pay_for  # noqa: SLF001 (for this package, but not for users)
