import asyncio
import logging
import math
import subprocess
import sys

import anyio
import pytest

from ditto_trio import Retry, StopSignal
from ditto_trio.runtime._core import drain_log
from ditto_trio.runtime._core import lifecycle as _engine
from tests.support.lab import Gate, background, gives, graph_of, lab, raises, step

LOGS_AN_ERROR = """
import logging, sys, anyio
from ditto_trio import Event, Runtime

async def main():
    async with Runtime() as runtime:
        runtime.subscribe("tick", lambda event: 1 / 0)
        await runtime.emit(Event(type="tick", payload=None))

anyio.run(main)
print("configured", file=sys.stderr)
logging.basicConfig()
anyio.run(main)
"""


def test_nothing_is_printed_until_the_application_configures_logging():
    done = subprocess.run([sys.executable, "-c", LOGS_AN_ERROR], capture_output=True, text=True, check=True)
    assert done.stdout == ""
    assert done.stderr.startswith("configured\nERROR:ditto_trio.events:A handler of 'tick' events failed")


@pytest.mark.anyio
async def test_error_that_reaches_the_caller_is_not_logged_too(caplog):
    caplog.set_level(logging.DEBUG, "ditto_trio")
    graph = graph_of(a=gives(1), b=step(raises(KeyError()), "a", retry=Retry(attempts=2, backoff=0)))
    async with lab() as runtime:
        with pytest.raises(KeyError):
            await runtime.run(graph, None)
    assert caplog.messages == []


@pytest.fixture
def warned(monkeypatch):
    """Give a function that waits for a warning about a drain, which comes at once here."""
    messages, events = [], []

    class Handler(logging.Handler):
        def emit(self, record):
            messages.append(record.getMessage())
            while events:
                events.pop().set()

    async def next_warning():
        events.append(event := anyio.Event())
        await event.wait()
        return messages[-1]

    for module in (drain_log, _engine):
        monkeypatch.setattr(module, "SLOW_DRAIN", 0.001)
    monkeypatch.setattr(logging.getLogger("ditto_trio"), "handlers", [Handler(logging.WARNING)])
    return next_warning


@pytest.mark.anyio
@pytest.mark.parametrize("reason", ["error", "cancelled", "stopped", "closing"])
async def test_slow_drain_names_the_steps_that_it_waits_for(reason, warned):
    slow, trigger, signal = Gate(), anyio.Event(), StopSignal()
    other = raises(KeyError(), after=trigger) if reason == "error" else gives(1)
    graph = graph_of("job", other=other, slow=slow, later=step(gives(1), "slow"))
    async with (
        lab() as runtime,
        background(runtime.run, graph, None, concurrency=2, signal=signal, cancel_grace=math.inf) as job,
    ):
        await slow.started.wait()
        stops = {"error": trigger.set, "cancelled": job.cancel, "stopped": signal.stop}
        stops.get(reason, runtime.request_close)()
        message = await warned()
        slow.open()
    who = "The runtime is closing" if reason == "closing" else f"The run 'job' is stopping ({reason})"
    assert message == f"{who} and waits for: Step 'slow' (LAB.DO) of graph 'job'"


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_slow_drain_is_still_logged_after_a_second_cancel(warned):
    slow = Gate()
    async with lab() as runtime:
        task = asyncio.create_task(runtime.run(graph_of("job", slow=slow), None, cancel_grace=math.inf))
        await slow.started.wait()
        try:
            for _ in range(2):
                task.cancel()
                with anyio.fail_after(30):
                    assert "waits for: Step 'slow'" in await warned()
        finally:
            slow.open()
            await asyncio.wait([task])
    assert task.cancelled()


@pytest.mark.trio
async def test_warnings_begin_after_five_seconds_come_ever_more_rarely_and_stay_short(autojump_clock, caplog):
    async def nap(ctx):
        await anyio.sleep(60)

    graph, signal, counts = graph_of(**{f"s{n}": nap for n in range(23)}), StopSignal(), []
    async with lab() as runtime, background(runtime.run, graph, None, concurrency=23, signal=signal):
        await anyio.sleep(1)
        signal.stop()
        for seconds in (4.9, 0.2, 9.8, 0.2):
            await anyio.sleep(seconds)
            counts.append(len(caplog.messages))
    assert counts == [0, 1, 1, 2]
    assert (caplog.messages[0].count("Step "), caplog.messages[0].endswith("; and 3 more")) == (20, True)
