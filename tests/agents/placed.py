"""Workers that another process serves."""

import os

from ditto_trio import create_infer_worker, create_interaction_worker
from ditto_trio.agents import tool


@tool
async def there() -> int:
    return os.getpid()


workers = {"infer": create_infer_worker(), "tools": create_interaction_worker(tools=[there])}
