import json
from pathlib import Path

import pytest

from ditto_trio import ContractError, Message, Runtime, create_infer_worker
from ditto_trio.flows import Conversation, run_react_flow
from tests.support.flows import statuses
from tests.support.infer import KINDS, text_reply
from tests.support.model_server import serve


@pytest.fixture
def saved():
    return json.loads((Path(__file__).parent / "fixtures/conversation-v1.json").read_bytes())


def test_format_1_opens_whole_and_is_saved_unchanged(saved):
    history = Conversation.from_json(saved)
    assert history.messages[0] == Message(role="user", name="zoe", content="Réservez 寿司 🍣")
    assert statuses(history) == {"a": "success", "b": "cancelled"}
    assert history.to_json() == saved


@pytest.mark.anyio
@pytest.mark.parametrize("kind", KINDS)
async def test_a_saved_conversation_goes_on_with_any_vendor(saved, kind):
    history = Conversation.from_json(saved)
    async with (
        serve(text_reply(kind, "Four")) as server,
        Runtime(config=server.config(kind), workers=[create_infer_worker()]) as runtime,
    ):
        assert (await run_react_flow(runtime, "Go on", history=history)).unwrap().text == "Four"
    assert b"stopped while it ran" in server.requests[0].body
    assert history.to_json()["messages"][:-2] == saved["messages"]


def test_a_newer_format_is_refused(saved):
    with pytest.raises(ContractError, match=r"format 2.*Upgrade"):
        Conversation.from_json(saved | {"version": 2})


@pytest.mark.parametrize("data", [None, "{}", [], {"messages": []}, {"version": 1}, {"version": "1"}])
def test_other_data_is_refused(data):
    with pytest.raises(ContractError, match="to_json"):
        Conversation.from_json(data)


@pytest.mark.parametrize("runs", [{"k": [4, 7]}, {"k": [2, 6]}, {"k": [-1, 0]}, {"k": [0, 5], "l": [4, 6]}])
def test_durable_runs_that_do_not_fit_the_messages_are_refused(saved, runs):
    with pytest.raises(ContractError, match="durableRuns"):
        Conversation.from_json(saved | {"durableRuns": runs})


@pytest.mark.parametrize(
    ("places", "words"),
    [
        ([0, 1, 2], "'b' has no result"),
        ([0, 1, 2, 4, 3], "'b' has no result"),
        ([0, 2], "Message 1 is a tool's result"),
        ([0, 1, 2, 2, 3], "Message 3 is a tool's result"),
    ],
)
def test_messages_that_a_model_would_refuse_are_refused(saved, places, words):
    messages = Conversation.from_json(saved).messages
    with pytest.raises(ContractError, match=words):
        Conversation(messages[place] for place in places)


def test_saved_data_passed_as_messages_points_to_from_json(saved):
    with pytest.raises(ContractError, match="from_json"):
        Conversation(saved)


def test_it_shares_nothing_with_its_json_and_shows_nothing_in_its_repr(saved):
    history = Conversation.from_json(saved)
    saved["messages"][1]["metadata"].clear()
    history.to_json()["messages"][1]["metadata"].clear()
    assert len(statuses(history)) == 2
    assert repr(history) == "<Conversation of 6 messages>"
