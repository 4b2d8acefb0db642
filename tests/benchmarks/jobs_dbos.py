"""The DBOS side of `jobs.py`, as a script, so that it can run under another interpreter."""

import sys

from dbos import DBOS, DBOSClient


@DBOS.step()
def add(count):
    return count + 1


@DBOS.workflow(name="threads")
def in_threads(count):
    return add(add(add(count)))


@DBOS.step()
async def add_async(count):
    return count + 1


@DBOS.workflow(name="async")
async def on_asyncio(count):
    return await add_async(await add_async(await add_async(count)))


role, dsn, style, number = sys.argv[1:]
DBOS(config={"name": "bench", "system_database_url": dsn, "application_version": "1", "log_level": "ERROR"})
if role == "enqueue":
    DBOS.launch()
    DBOS.destroy()
    client = DBOSClient(system_database_url=dsn)
    for count in range(int(number)):
        client.enqueue({"queue_name": "bench", "workflow_name": style}, count)
    client.destroy()
else:
    print("ready", flush=True)
    sys.stdin.readline()
    DBOS.launch()
    # Its default of one look a second would be all that this measures.
    DBOS.register_queue("bench", worker_concurrency=int(number), polling_interval_sec=0.01)
    sys.stdin.readline()
