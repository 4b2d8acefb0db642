"""An agent with one tool. It needs a model: docs/agents.md says how to name one in the environment."""

from dataclasses import replace
from datetime import date

import trio

from ditto_trio import Runtime, create_infer_worker, create_interaction_worker, load_config
from ditto_trio.flows import run_react_flow
from ditto_trio.workers.interaction import tool


@tool
def days_until(day: date) -> int:
    """Count the days from today to a date."""
    return (day - date.today()).days


async def main() -> None:
    config = load_config()
    sandbox = replace(config.sandbox, tools=["days_until"])
    workers = [create_infer_worker(), create_interaction_worker(tools=[days_until])]
    async with Runtime(config=config, sandbox=sandbox, workers=workers) as runtime:
        result = await run_react_flow(runtime, "How many days until 2030-01-01?", tools=[days_until])
    print(result.unwrap().text)


trio.run(main)
