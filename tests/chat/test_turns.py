from dataclasses import replace

import anyio
import pytest

from ditto_trio import Agent, ToolCall
from ditto_trio._support.messages import media_in
from ditto_trio.chat import ConversationStore
from ditto_trio.jobs import JobQueue
from ditto_trio.testing import ScriptedProvider
from ditto_trio.workers.infer import InferError
from ditto_trio.workers.interaction import tool
from tests.support.chats import calls_in, decides, eventually, texts_in, user_says
from tests.support.shop import authenticate, effects

pytestmark = pytest.mark.anyio


async def test_a_chat_goes_on_from_either_replica_and_keeps_only_its_latest_run(replica):
    async with replica() as one, replica() as other:
        assert (await one.say("call look_up")).text == "One moment.Result: Order 7 has shipped."
        assert (await other.say("history")).text == "user assistant success assistant user"
        (listed,) = (await one.get("/conversations")).json()["conversations"]
        assert (listed["id"], listed["title"]) == ("one", "call look_up")
        assert len(await one.store.list_runs()) == 1

        assert (await other.delete("/conversations/one")).status_code == 200
        assert (await one.get("/conversations/one")).status_code == 404
        assert await one.store.list_runs() == []


async def test_stop_on_the_other_replica_returns_once_the_tool_has_ended(replica, tmp_path):
    async with replica() as one, replica() as other, one.turn("call look_up wait") as stream:
        await stream.until(type="tool-output-available")
        await eventually(lambda: effects(tmp_path))
        while calls_in(await other.shown()) != [("look_up", "success"), ("wait", "running")]:
            pass
        assert (await other.post("/conversations/one/stop")).json() == {"stopped": True}
        assert effects(tmp_path) == ["waiting", "ended"]
        assert calls_in(await other.shown()) == [("look_up", "success"), ("wait", "cancelled")]
        assert (await stream.until()).status == "stopped"
        assert stream.of("tool-output-error", "toolMetadata")[0]["status"] == "cancelled"


async def test_a_stop_that_overtakes_its_message_stops_that_turn_and_no_other(replica, model):
    async with replica() as client:
        await client.post("/conversations/one/stop", json={"messageId": "m1"})
        assert (await client.say(user_says("hang", id="m1"))).status == "stopped"
        assert model.requests == []
        assert (await client.say("history")).text == "user user"


async def test_a_new_message_cuts_in_and_the_model_sees_what_had_been_said(replica, model):
    async with replica() as one, replica() as other, one.turn("hang") as first:
        await first.until(delta="Once upon")
        assert (await other.say("say Hello")).text == "Hello"
        assert (await first.until()).status == "stopped"
        assert [each.content for each in model.requests[-1].messages] == ["hang", "Once upon", "say Hello"]


async def test_of_many_messages_at_once_one_runs_at_a_time_and_none_is_lost(replica, model):
    async def watched(request, report, invoke=model.invoke):
        at_once.append(model.writing)
        return await invoke(request, report)

    async def say(client, text):
        endings.append((await client.say(text)).status)

    at_once, endings, model.invoke = [], [], watched
    async with replica() as one, replica() as other, anyio.create_task_group() as group:
        for number in range(4):
            group.start_soon(say, [one, other][number % 2], f"ponder {number}")
        await eventually(lambda: len(endings) == 3 and model.writing)
        await one.post("/conversations/one/stop")
        assert sorted(texts_in(await one.shown())) == [f"ponder {number}" for number in range(4)]
    assert (set(at_once), endings) == ({0}, ["stopped"] * 4)


async def test_a_client_that_leaves_stops_the_turn_and_its_text_is_kept(replica, model):
    async with replica() as client:
        async with client.turn("hang") as stream:
            await stream.until(delta="Once upon")
        assert texts_in(await client.when("stopped")) == ["hang", "Once upon"]
        assert model.writing == 0


async def test_a_failed_turn_says_so_without_the_errors_text_and_can_be_tried_again(replica, caplog):
    async with replica() as client:
        message = user_says("flaky now whole")
        failed = await client.say(message)
        assert "MODEL_DOWN" in failed.of("error", "errorText")[0]
        assert "sk-secret" not in str([failed.chunks, await client.when("failed")])
        assert "sk-secret" in caplog.text
        assert (await client.say(message, trigger="regenerate-message")).text == "now whole"
        assert texts_in(await client.shown()) == ["flaky now whole", "now whole"]


async def test_a_message_that_is_sent_twice_is_answered_once_unless_the_user_asks_again(replica, model):
    async with replica() as client:
        message = user_says("say Hello")
        assert [(await client.say(message)).text for _ in range(2)] == ["Hello", "Hello"]
        assert len(model.requests) == 1
        await client.say(message, trigger="regenerate-message")
        await client.say(user_says("say Edited", id=message["id"]))
        shown = await client.shown()
        assert texts_in(shown)[1::2] == ["Hello", "Hello", "Edited"]
        assert len({message["id"] for message in shown["messages"]}) == 6


async def test_an_approval_is_answered_after_a_restart_and_allows_one_execution(replica, tmp_path):
    async with replica() as client:
        (approval,) = (await client.say("call refund")).approvals
    async with replica() as client:
        assert (await client.shown())["messages"][-1]["parts"][-1]["approval"] == {"id": approval}
        assert (await client.say(decides(approval, True))).text == "Result: Order 7 was refunded."
        assert (await client.refusal(decides(approval, True)))[0] == 409
    assert effects(tmp_path) == ["refunded by the owner"]


async def test_two_approvals_are_decided_one_by_one_and_the_model_hears_the_reason(replica, tmp_path):
    async with replica() as client:
        first, second = (await client.say("call refund refund")).approvals
        assert (await client.say(decides(first, True))).approvals == [second]
        assert "too late" in (await client.say(decides(second, False, reason="too late"))).text
        assert calls_in(await client.shown()) == [("refund", "success"), ("refund", "denied")]
    assert len(effects(tmp_path)) == 1


@pytest.mark.parametrize(("message", "status"), [("call refund", "denied"), ("ask call refund", "cancelled")])
async def test_a_new_message_denies_the_open_approvals(replica, tmp_path, message, status):
    async with replica() as client:
        (approval,) = (await client.say(message)).approvals
        assert (await client.say("history")).text == f"user assistant {status} user"
        assert (await client.refusal(decides(approval, True)))[0] == 409
        assert calls_in(await client.shown())[-1] == ("refund", "denied")
    assert effects(tmp_path) == []


async def test_only_whom_may_approve_allows_can_approve_and_anyone_can_deny(replica, tmp_path):
    def may_approve(caller, call):
        return caller.id == "boss" and call.arguments == {"order": 7}

    async with replica(authenticate=authenticate, may_approve=may_approve) as client:
        client.headers["x-user"] = "ann"
        (anns,) = (await client.say("call refund")).approvals
        assert (await client.refusal(decides(anns, True)))[0] == 403
        assert (await client.say(decides(anns, False))).status == "finished"
        client.headers["x-user"] = "boss"
        (own,) = (await client.say("call refund")).approvals
        assert (await client.refusal(decides(own, True, arguments={"order": 8})))[0] == 400
        await client.say(decides(own, True))
    assert effects(tmp_path) == ["refunded by boss"]


async def test_with_a_login_nobody_approves_by_default_and_staff_answer_through_the_store(replica, tmp_path):
    async with replica(authenticate=authenticate) as client:
        client.headers["x-user"] = "ann"
        (approval,) = (await client.say(message := user_says("call refund"))).approvals
        assert (await client.refusal(decides(approval, True)))[0] == 403
        assert (await client.say(message)).approvals == [approval]

        (conversation,) = await ConversationStore(client.store).list_conversations(owner="ann")
        await JobQueue(client.store).answer(conversation.run_id, approval, True)
        assert (await client.shown())["status"] == "paused"
        assert (await client.say(message)).status == "finished"
    assert effects(tmp_path) == ["refunded by ann"]


async def test_a_reader_who_has_the_latest_version_is_not_sent_it_again(replica):
    async with replica() as client:
        await client.say("say Hello")
        known = {"if-none-match": (await client.get("/conversations/one")).headers["etag"]}
        assert (await client.get("/conversations/one", headers=known)).status_code == 304
        await client.say("say More")
        assert (await client.get("/conversations/one", headers=known)).status_code == 200


async def test_a_turn_whose_run_is_gone_is_asked_anew_and_not_resumed(replica):
    async with replica() as client:
        await client.say(message := user_says("flaky Whole"))
        async with ConversationStore(client.store).open("one"):
            pass
        await client.say(message)
        assert texts_in(await client.shown()) == ["flaky Whole", "Half an ans", "flaky Whole", "Whole"]


async def test_a_call_id_that_the_model_uses_again_is_shown_and_approved_as_a_new_call(replica):
    @tool(requires_approval=True)
    async def pay(amount: int) -> int:
        """Pay."""
        return amount

    async def forget(request, ctx):
        return replace(request, messages=request.messages[:1])

    def may_approve(caller, call):
        return call.arguments["amount"] < 10

    model = ScriptedProvider(*(ToolCall(id="c", name="pay", arguments={"amount": each}) for each in (1, 999)))
    agent = Agent(model, tools=[pay], before_model=[forget])
    async with replica(agent, authenticate=authenticate, may_approve=may_approve) as client:
        client.headers["x-user"] = "ann"
        (small,) = (await client.say("Pay")).approvals
        asked = await client.say(decides(small, True))
        assert asked.of("tool-input-available", "input") == [{"amount": 999}]
        assert (await client.refusal(decides(asked.approvals[0], True)))[0] == 403
        assert calls_in(await client.shown()) == [("pay", "success"), ("pay", "paused")]


async def test_after_a_handoff_the_other_agent_answers_the_next_message_too(replica):
    billing = Agent(ScriptedProvider("Billing here.", "Still billing."), name="billing")
    desk = Agent(ScriptedProvider(ToolCall(id="c", name="transfer_to_billing")), handoffs=[billing])
    async with replica(desk) as client:
        assert [(await client.say("Hi")).text for _ in range(2)] == ["Billing here.", "Still billing."]
        assert calls_in(await client.shown()) == [("transfer_to_billing", "success")]


async def test_an_attachment_that_the_model_refuses_does_not_spoil_the_turns_after_it(replica):
    def picky(request):
        if any(media_in(message.content) for message in request.messages):
            raise InferError("This provider cannot take application/zip.", code="INVALID_INPUT")
        return request.messages[0].content

    archive = {"type": "file", "mediaType": "application/zip", "url": "data:application/zip;base64,UEs="}
    async with replica(Agent(ScriptedProvider(picky, repeat=True))) as client:
        refused = await client.say(user_says("My receipt", archive))
        assert "without its attachments" in refused.of("error", "errorText")[0]
        for _ in range(2):
            assert "My receipt\n\n[The attachments are left out" in (await client.say("Hello?")).text
        assert archive in (await client.shown())["messages"][0]["parts"]


async def test_an_attachment_outlasts_an_outage_of_the_model(replica):
    outage = InferError("It answered HTTP 503.", code="PROVIDER_HTTP_ERROR", retryable=True)
    model = ScriptedProvider(outage, "A receipt.")
    photo = {"type": "file", "mediaType": "image/png", "url": "data:image/png;base64,UEs="}
    async with replica(Agent(model)) as client:
        failed = await client.say(user_says("What is this?", photo))
        assert "could not finish" in failed.of("error", "errorText")[0]
        assert (await client.say("Try again")).text == "A receipt."
    assert len(media_in(model.requests[1].messages[0].content)) == 1


async def test_a_typed_answer_reaches_both_protocols_as_data(replica):
    agent = Agent(ScriptedProvider({"days": 3}, repeat=True), output_type=dict[str, int])
    async with replica(agent) as client:
        assert (await client.say("When?")).of("finish", "messageMetadata")[0]["output"] == {"days": 3}
        ask = {"threadId": "two", "runId": "r", "messages": [{"id": "m", "role": "user", "content": "When?"}]}
        assert '"result":{"days":3}' in (await client.post("/ag-ui", json=ask)).text


async def test_a_sub_agent_that_finished_before_an_approval_is_shown_once(replica):
    @tool(requires_approval=True)
    async def pay() -> str:
        """Pay."""
        return "Paid."

    clerk = Agent(ScriptedProvider("It cost 40.", repeat=True), name="clerk", description="Reads invoices.")
    ask = ToolCall(id="a", name="clerk", arguments={"task": "How much?"})
    agent = Agent(ScriptedProvider(ask, ToolCall(id="b", name="pay"), "Done."), tools=[clerk, pay])
    async with replica(agent) as client:
        (approval,) = (await client.say("Pay")).approvals
        await client.say(decides(approval, True))
        assert calls_in(await client.shown()) == [("clerk", "success"), ("pay", "success")]
