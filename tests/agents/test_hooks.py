import json
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest

from ditto_trio import Agent, ConfigError, Message, Usage
from ditto_trio._support.messages import estimate_tokens
from ditto_trio.agents import AgentError, Conversation, keep_recent, summarise_old
from ditto_trio.testing import ScriptedProvider
from ditto_trio.workers.infer import ModelConfig, SampleInput
from tests.support.flows import call, contents, statuses

pytestmark = pytest.mark.anyio


def user(text):
    return Message(role="user", content=text)


def round_of(*results):
    calls = [{"id": f"c{n}", "name": "read"} for n in range(len(results))]
    return [
        Message(role="assistant", content="", metadata={"actionRequests": calls}),
        *(
            Message(role="tool", content=text, metadata={"actionRequestId": f"c{n}"})
            for n, text in enumerate(results)
        ),
    ]


def chat(turns):
    pairs = (
        [user(f"Question {n} " * 4), Message(role="assistant", content=f"Answer {n}")] for n in range(turns)
    )
    return Conversation(message for pair in pairs for message in pair)


async def test_a_hook_changes_the_request_and_not_the_history_and_a_withheld_tool_cannot_run():
    ran = []

    async def erase() -> None:
        ran.append(1)

    async def redact(request, ctx):
        messages = [user(f"[{ctx.deps} {ctx.step}]"), *request.messages[1:]]
        return replace(request, messages=messages, actions=None, model=ModelConfig(model="small"))

    model = ScriptedProvider(call("a", "erase"), "Done")
    result = await Agent(model, tools=[erase], before_model=[redact]).run("secret", deps="hidden")
    assert [(sent.messages[0].content, sent.model.model) for sent in model.requests] == [
        ("[hidden 1]", "small"),
        ("[hidden 2]", "small"),
    ]
    assert (ran, contents(result.history)[0], statuses(result.history)) == ([], "secret", {"a": "failed"})


async def test_a_hooks_own_model_calls_are_counted_and_limited_but_are_no_reply():
    async def think(request, ctx):
        await ctx.sample(SampleInput(messages=[user("Aside")]))
        return request

    agent = Agent(
        ScriptedProvider("Thought", "Done", usage=Usage(total_tokens=10), repeat=True), before_model=[think]
    )
    async with agent.stream("Go") as run:
        assert [event.text async for event in run] == ["Done"]
    assert (contents(run.history), run.usage.total_tokens) == (["Go", "Done"], 20)
    with pytest.raises(AgentError, match="used its 10 tokens"):
        await agent.run("Go", max_total_tokens=10)


async def test_a_hook_may_raise_and_must_otherwise_return_the_request():
    async def guard(request, ctx):
        if ctx.deps:
            raise PermissionError

    agent = Agent(ScriptedProvider(), before_model=[guard])
    with pytest.raises(PermissionError):
        await agent.run("Go", deps=True)
    with pytest.raises(ConfigError, match="guard must return the request"):
        await agent.run("Go")


async def test_keep_recent_gives_a_valid_history_with_the_question_at_every_budget():
    rng = random.Random(7)
    for _ in range(300):
        messages = [Message(role="system", content="Be brief")]
        for turn in range(rng.randint(1, 5)):
            messages.append(question := user(f"Question {turn}"))
            for _ in range(rng.randint(0, 3)):
                messages += round_of(
                    *(rng.choice("xé") * rng.choice([5, 300, 9000]) for _ in range(rng.randint(1, 3)))
                )
        budget = rng.randint(1, 5000)
        ctx = SimpleNamespace(history=Conversation([question]))
        sent = (await keep_recent(max_tokens=budget)(SampleInput(messages=messages), ctx)).messages
        assert (sent[0].role, sent[1].role) == ("system", "user")
        assert question in Conversation(sent).messages
        assert sent[-1].metadata == messages[-1].metadata
        assert sum(map(estimate_tokens, sent)) <= max(budget, 90)
        assert sent == messages or sum(map(estimate_tokens, messages)) > budget


async def test_keep_recent_works_on_a_long_history_and_a_huge_result():
    async def read() -> str:
        return "x" * 150_000

    model, history = ScriptedProvider(call("a", "read"), "Done"), chat(500)
    hook = keep_recent(max_tokens=2000, max_messages=5)
    await Agent(model, tools=[read], before_model=[hook]).run("Read", history=history)
    assert list(model.requests[0].messages) == list(history.messages[996:1001])
    question, _, result = model.requests[1].messages
    assert (question.content, "was cut" in result.content, len(result.content) < 8000) == ("Read", True, True)
    assert len(history.messages[-2].content) == 150_000


async def test_a_summary_is_paid_for_once_and_is_saved_with_the_conversation():
    def reply(request):
        if "Summarise" in request.messages[0].content:
            summarised.append(request.messages[1].content)
            return f"Summary {len(summarised)}"
        assert sum(map(estimate_tokens, request.messages)) <= 400
        return request.messages[0].content

    summarised, history = [], chat(60)
    agent = Agent(ScriptedProvider(reply, repeat=True), before_model=[summarise_old(max_tokens=400)])
    first = await agent.run("Go", history=history)
    parts = len(summarised)
    assert first.output.endswith(f"Summary {parts}")
    assert ("Question 0" in summarised[0], "Summary 1" in summarised[1]) == (True, True)
    assert max(map(len, summarised)) < 1700

    history = Conversation.from_json(json.loads(json.dumps(history.to_json())))
    assert ((await agent.run("More", history=history)).output, len(summarised)) == (first.output, parts)
    for _ in range(20):
        await agent.run("Tell me more about it", history=history)
    assert (len(summarised), len(history.messages)) == (parts + 1, 164)


async def test_a_summary_is_not_used_for_a_history_that_it_does_not_stand_for():
    saved = chat(3).to_json() | {"summary": {"text": "Of another chat", "covers": 2, "last": "0"}}
    model = ScriptedProvider("Done")
    await Agent(model, before_model=[summarise_old(max_tokens=400)]).run(
        "Go", history=Conversation.from_json(saved)
    )
    assert len(model.requests[0].messages) == 7


@pytest.mark.parametrize("make", [keep_recent, lambda: summarise_old(max_tokens=10, keep_tokens=10)])
def test_a_built_in_hook_without_a_usable_budget_is_refused(make):
    with pytest.raises(ConfigError):
        make()


async def test_many_large_results_of_one_turn_fit_one_request_for_a_summary():
    history = Conversation([user("Read"), *round_of(*["x" * 9000] * 30)])
    model = ScriptedProvider("Summary", repeat=True)
    await Agent(model, before_model=[summarise_old(max_tokens=2000)]).run("Go", history=history)
    assert max(sum(map(estimate_tokens, sent.messages)) for sent in model.requests) < 2000


@pytest.mark.parametrize("trim", [keep_recent(max_messages=1), summarise_old(max_tokens=20)])
async def test_the_question_is_sent_even_if_an_earlier_hook_has_added_a_user_message_after_it(trim):
    async def add_notes(request, ctx):
        return replace(request, messages=[*request.messages, user("Notes. " * 20)])

    model = ScriptedProvider("Said.", repeat=True)
    await Agent(model, before_model=[add_notes, trim]).run("Why?", history=chat(3))
    assert [message.content for message in model.requests[-1].messages[-2:]] == ["Why?", "Notes. " * 20]


async def test_a_rewritten_question_is_not_taken_for_an_earlier_one_in_the_same_words():
    async def rewrite(request, ctx):
        return replace(request, messages=[*request.messages[:-1], user("Yes, says Ann")])

    model = ScriptedProvider("Good.")
    history = Conversation([user("Yes"), Message(role="assistant", content="Sure?")])
    await Agent(model, before_model=[rewrite, keep_recent(max_messages=1)]).run("Yes", history=history)
    assert [message.content for message in model.requests[0].messages] == ["Yes, says Ann"]
