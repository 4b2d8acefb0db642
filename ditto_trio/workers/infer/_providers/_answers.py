"""Asking for an answer that fits a schema, in the way that a server allows, and reading it back."""

from contextlib import suppress
from dataclasses import replace

from ditto_trio._support.messages import json_text, parse_answer
from ditto_trio.contracts import JsonValue, Message

from .._contracts import ActionDescriptor, SampleOutput
from ._request import Call
from ._schemas import WRAPPER_KEY, with_plain_root, wrapped

_ANSWER_TOOL = "give_answer"


def ask_for(call: Call, schema: JsonValue, mode: str, kind: str) -> tuple[Call, bool]:
    """Give the call with `schema` asked for, and whether the answer will come wrapped in an object."""
    model = call.model.removeprefix("models/")
    if mode == "native" and call.actions and model.startswith(call.dialect.no_schema_beside_tools):
        mode = "prompt"
    wraps = False
    # A tool's arguments are an object, and OpenAI takes nothing else as an answer.
    if mode == "tool" or (mode == "native" and kind.startswith("openai")):
        schema = with_plain_root(schema)
        if wraps := schema.get("type") != "object":
            schema = wrapped(schema)
    if mode == "tool":
        tool = ActionDescriptor(name=_ANSWER_TOOL, description="Give the final answer.", input_schema=schema)
        return call._replace(actions=[*call.actions, tool], must_act=True), wraps
    # Also said in words, since many servers enforce a schema without showing it to the model.
    instruction = f"Answer with JSON only, following this JSON Schema: {json_text(schema)}"
    first, *rest = call.messages
    if first.role == "system" and isinstance(first.content, str):
        messages = [replace(first, content=f"{first.content}\n\n{instruction}"), *rest]
    else:
        messages = [Message(role="system", content=instruction), first, *rest]
    return call._replace(messages=messages, schema=schema if mode == "native" else None), wraps


def answer_from_tool(output: SampleOutput) -> SampleOutput:
    """Give a reply whose answer came as a call with that answer as its text."""
    calls = output.action_requests or ()
    # An answer that comes with other calls was written without their results.
    if others := tuple(call for call in calls if call.name != _ANSWER_TOOL):
        return replace(output, action_requests=others)
    if not calls:
        return output
    text = "" if calls[0].id in (output.slips or ()) else json_text(calls[0].arguments)
    message = Message(role="assistant", content=text)
    return replace(output, message=message, finish_reason="stop", action_requests=None, slips=None)


def unwrapped(output: SampleOutput) -> SampleOutput:
    """Give a reply with the wrapper taken off its answer. A server that ignores schemas may write none."""
    with suppress(ValueError):
        answer = parse_answer(output.text)
        if not output.action_requests and isinstance(answer, dict) and answer.keys() == {WRAPPER_KEY}:
            return replace(output, message=replace(output.message, content=json_text(answer[WRAPPER_KEY])))
    return output
