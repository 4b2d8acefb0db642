"""What an agent gets from its models, on the wire."""

import json

import pytest

from ditto_trio import Agent, Media
from ditto_trio.agents import AgentError, Conversation
from tests.support.infer import anthropic_reply, responses_reply, text_reply, tool_block
from tests.support.model_server import json_reply, serve

pytestmark = pytest.mark.anyio

PNG = Media(data=b"\x89PNG picture", media_type="image/png")


async def chart() -> Media:
    """Draw a chart."""
    return PNG


def point(monkeypatch, vendor, server):
    monkeypatch.setenv(f"{vendor}_BASE_URL", server.url)
    monkeypatch.setenv(f"{vendor}_API_KEY", "a-key")


async def test_conversation_with_images_moves_from_one_vendor_to_the_next(monkeypatch):
    asks, broke = (
        anthropic_reply(tool_block("t1", "chart", "{}"), reason="tool_use"),
        json_reply({}, status=402),
    )
    async with serve(asks, broke) as claude, serve(responses_reply('{"value": [1, 2]}')) as gpt:
        point(monkeypatch, "ANTHROPIC", claude)
        point(monkeypatch, "OPENAI", gpt)
        agent = Agent(["anthropic:a", "openai:b"], tools=[chart], output_type=list[int])
        result = await agent.run(["Like this?", PNG])
        saved = Conversation.from_json(json.loads(json.dumps(result.history.to_json())))
        await agent.run("Again.", history=saved)
    assert (result.output, result.usage.total_tokens) == ([1, 2], 30)
    assert claude.requests[0].json["cache_control"] == {"type": "ephemeral"}
    assert [request.body.count(b'"input_image"') for request in gpt.requests] == [2, 2]


async def test_max_cost_stops_an_agent_by_the_price_list(monkeypatch):
    call = {"type": "function_call", "call_id": "c1", "name": "chart", "arguments": "{}"}
    usage = {"input_tokens": 400_000, "output_tokens": 0, "total_tokens": 400_000}
    async with serve(responses_reply(call, usage=usage), text_reply("openai-responses", "Done")) as server:
        point(monkeypatch, "OPENAI", server)
        with pytest.raises(AgentError) as caught:
            await Agent("openai:gpt-4o-2024-08-06", tools=[chart], max_cost=0.5).run("Draw.")
    assert (caught.value.usage.cost, len(server.requests)) == (1.0, 1)
