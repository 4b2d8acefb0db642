"""An agent with one tool. It needs a model: name one, as in Agent("ollama:MODEL"), or see docs/models.md."""

from datetime import date

import trio

from ditto_trio import Agent


def days_until(day: date) -> int:
    """Count the days from today to a date."""
    return (day - date.today()).days


agent = Agent(tools=[days_until])
print(trio.run(agent.run, "How many days until 2030-01-01?").output)
