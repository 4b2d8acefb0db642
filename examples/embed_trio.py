"""Inside a plain trio program: a cancel scope, calls from a nursery, and a drain on SIGTERM."""

import signal

import trio

from ditto_trio import RunRecord, Runtime, WorkerContext, define_worker


async def nap(seconds: float, ctx: WorkerContext) -> None:
    await trio.sleep(seconds)


async def main() -> None:
    async with Runtime(workers=[define_worker("JOB", nodes={"JOB.NAP": nap})], drain_timeout=10) as runtime:
        signal.signal(signal.SIGTERM, lambda *_: runtime.request_close())

        record = RunRecord()
        with trio.move_on_after(0.05):
            await runtime.invoke("JOB.NAP", 60, record=record)
        print("timeout:", record.stop_reason)

        async with trio.open_nursery() as nursery:
            for _ in range(100):
                nursery.start_soon(runtime.invoke, "JOB.NAP", 0.05)
        print("100 calls side by side")


if __name__ == "__main__":
    trio.run(main)
