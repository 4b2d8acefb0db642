"""A runtime for agents with a scripted model, and ways to read a history."""

from ditto_trio import Runtime, ToolCall, create_infer_worker, create_interaction_worker
from ditto_trio.sandbox import SandboxPolicy

EVERYTHING = SandboxPolicy(tools=["*"], mcp=["*"])


def agent_runtime(model, tools=(), *, workers=(), config=None, sandbox=EVERYTHING, **interaction):
    workers = [create_infer_worker(), create_interaction_worker(tools=tools, **interaction), *workers]
    return Runtime(config=config, providers={"script": model}, sandbox=sandbox, workers=workers)


def call(id, name, /, **arguments):
    return ToolCall(id=id, name=name, arguments=arguments)


def statuses(history):
    """Give each call's status, having checked that results follow their calls, one each and in order."""
    found, expected = {}, []
    for message in history.messages:
        if message.role == "tool":
            assert message.metadata["actionRequestId"] == expected.pop(0)
            found[message.metadata["actionRequestId"]] = message.metadata["status"]
        else:
            assert not expected
            expected = [request["id"] for request in (message.metadata or {}).get("actionRequests", [])]
    assert not expected
    return found


def contents(history):
    return [message.content for message in history.messages]
