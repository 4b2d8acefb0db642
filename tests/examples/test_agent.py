import os
import sys
from datetime import date

import anyio
import pytest

from tests.support.docs import ROOT
from tests.support.model_server import openai_reply, serve

pytestmark = pytest.mark.trio


async def run_agent(env):
    env = {name: value for name, value in os.environ.items() if not name.startswith("DITTO_")} | env
    return await anyio.run_process([sys.executable, ROOT / "examples/agent.py"], env=env, check=False)


async def test_the_agent_runs_its_tool_and_prints_the_answer():
    def answer(request):
        return openai_reply(request.json["messages"][-1]["content"], " days")

    async with serve(openai_reply(calls=[("1", "days_until", {"day": "2030-01-01"})]), answer) as model:
        done = await run_agent(model.env())
    days = int(done.stdout.removesuffix(b" days\n"))
    assert abs(days - (date(2030, 1, 1) - date.today()).days) <= 1


async def test_without_a_model_it_says_how_to_set_one_up():
    done = await run_agent({})
    assert done.returncode == 1
    assert b"DITTO_SHARED_PROVIDERS" in done.stderr
