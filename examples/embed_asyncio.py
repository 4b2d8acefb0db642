"""Inside a plain asyncio program: `asyncio.timeout`, `task.cancel()`, and a drain on SIGTERM."""

import asyncio
import signal

from ditto_trio import RunRecord, Runtime, WorkerContext, define_worker


async def nap(seconds: float, ctx: WorkerContext) -> None:
    await asyncio.sleep(seconds)


async def main() -> None:
    async with Runtime(workers=[define_worker("JOB", nodes={"JOB.NAP": nap})], drain_timeout=10) as runtime:
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, runtime.request_close)

        record = RunRecord()
        try:
            async with asyncio.timeout(0.05):
                await runtime.invoke("JOB.NAP", 60, record=record)
        except TimeoutError:
            print("timeout:", record.stop_reason)

        record = RunRecord()
        async with asyncio.TaskGroup() as group:
            task = group.create_task(runtime.invoke("JOB.NAP", 60, record=record))
            await asyncio.sleep(0.05)
            task.cancel()
        print("cancel:", record.stop_reason)


if __name__ == "__main__":
    asyncio.run(main())
