import datetime
import itertools
import json
from collections import Counter
from dataclasses import dataclass

import numpy
import pytest
from pydantic import BaseModel

from ditto_trio._support.unknown_keys import without_unknown_keys
from ditto_trio.contracts import Media, NodeType, from_json, to_json
from ditto_trio.workers import interaction
from ditto_trio.workers.interaction import (
    ExternalResult,
    McpCapability,
    ToolResult,
    name_mcp_tools,
    observation_of,
)
from tests.support.tool_calls import runtime_with
from tests.workers.interaction.test_tools import returning

pytestmark = pytest.mark.anyio

PICTURE = Media(data=bytes(300_000), media_type="image/png")


@dataclass
class Row:
    score: object


class Report(BaseModel):
    mean: float = 0
    raw: bytes = b""


class Page(BaseModel):
    title: str
    shot: Media


class Unprintable:
    def __str__(self):
        raise RuntimeError("SECRET")


def text(value):
    return {"type": "text", "text": value}


async def result_of(value, **options):
    async with runtime_with(tools=[returning(value)]) as runtime:
        return await runtime.invoke(interaction.TOOL, {"call": {"id": "1", "name": "give"}, **options})


def told(**fields):
    return observation_of(ExternalResult(call_id="1", source="s", status="success", **fields)).message.content


async def test_everyday_values_are_a_success_that_a_model_can_read():
    circle = []
    circle.append(circle)
    for value, expected in [
        ({2024: 10, None: 1, (1, 2): 3}, {"2024": 10, "null": 1, "[1, 2]": 3}),
        ({1: "a", "1": "b"}, [[1, "a"], ["1", "b"]]),
        (Counter([7, 7]), {"7": 2}),
        ([float("nan"), float("-inf")], ["NaN", "-Infinity"]),
        (Row(numpy.int64(3)), {"score": 3}),
        (numpy.array([[1.5, numpy.nan]], dtype="float32"), [[1.5, "NaN"]]),
        ("é".encode(), "é"),
        (b"\xff\x00", "<2 bytes that are not text, in hexadecimal: ff00>"),
        (["a\ud83d"], ["a\ufffd"]),
        ({datetime.date(2030, 1, 2): {2, 1}}, {"2030-01-02": [1, 2]}),
        ({"a": 1}.keys(), ["a"]),
        (map(str, [1]), ["1"]),
        (10**5000, "1.000000000000000e+5000"),
        (
            Report(mean=float("nan"), raw=b"\xff"),
            {"mean": "NaN", "raw": "<1 bytes that are not text, in hexadecimal: ff>"},
        ),
        (circle, ["<contains itself, or is nested too deeply>"]),
        (object(), "<a value of type object>"),
        (Unprintable(), "<a value of type Unprintable that could not be read>"),
    ]:
        result = await result_of(value)
        assert (result.status, result.structured_content) == ("success", expected)
    assert (await result_of("a\udc00")).content == "a\ufffd"


async def test_a_long_result_is_cut_once_and_the_model_is_told():
    for value in [
        "é" * 5000,
        "é".encode() * 5000,
        itertools.count(),
        range(10**12),
        [[]] * 5000,
        {"a": "x" * 995},
    ]:
        result = await result_of(value, maxChars=1000)
        assert len(result.content) <= 1000
        assert result.content.endswith("longer than 1000 characters. Ask for less.]")
        assert observation_of(result, max_chars=1000).message.content == result.content
    assert (await result_of("x" * 1000, maxChars=1000)).content == "x" * 1000


async def test_a_graph_gets_a_long_result_whole_and_a_model_gets_its_start():
    result = await result_of("x" * 300_000)
    assert len(result.content) == 300_000
    assert len(observation_of(result).message.content) == interaction.MAX_RESULT_CHARS


async def test_media_become_parts_and_do_not_count_as_text():
    for value, parts in [
        (PICTURE, [PICTURE]),
        (["Look:", PICTURE], [text("Look:"), PICTURE]),
        (ToolResult(content=["Look:", PICTURE]), [text("Look:"), PICTURE]),
        (
            Page(title="A", shot=PICTURE),
            [{"type": "json", "data": {"title": "A", "shot": "[image/png]"}}, PICTURE],
        ),
    ]:
        assert observation_of(await result_of(value, maxChars=1000)).message.content == to_json(parts)
    words, picture = (await result_of([PICTURE, "x" * 5000], maxChars=1000)).content
    assert (len(words["text"]), picture) == (1000, PICTURE)


async def test_media_past_the_limit_are_left_out_and_data_is_never_taken_for_media():
    huge = Media(data=bytes(11 * 1024 * 1024), media_type="image/png")
    assert "left out" in str(observation_of(await result_of(huge)).message.content)
    fetched = [{"type": "media", "url": "https://example.com/a"}]
    assert observation_of(await result_of(fetched)).message.content == [{"type": "json", "data": fetched}]


def test_an_mcp_servers_images_and_files_reach_the_model_as_media():
    blocks = [
        {"type": "image", "mimeType": "image/png", "data": PICTURE["data"]},
        {"type": "resource", "resource": {"uri": "a:b", "mimeType": "application/pdf", "blob": "AA=="}},
        {"type": "audio", "mimeType": "audio/wav", "data": "not base64!"},
    ]
    document = Media(data=b"\0", media_type="application/pdf")
    expected = [PICTURE, document, text("[media that could not be read]")]
    assert told(content=[{"type": "json", "data": block} for block in blocks]) == to_json(expected)


def test_structured_content_that_the_text_repeats_is_sent_once():
    long = "x" * 150_000
    assert told(content=[text(long)], structured_content={"result": long}) == long
    assert told(content=[text("hi")], structured_content={"content": "hi"}) == "hi"
    assert told(content=[text(json.dumps({"a": 1}))], structured_content={"a": 1}) == '{"a": 1}'
    assert told(content=[text("1"), text("2")], structured_content={"result": [1, 2]}) == [
        text("1"),
        text("2"),
    ]
    assert told(content=[text("Found.")], structured_content={"a": 1})[1] == {
        "type": "json",
        "data": {"a": 1},
    }


@pytest.mark.parametrize("field", ["content", "structured_content"])
async def test_null_is_a_result_and_survives_the_wire(field):
    sent = to_json(await result_of(ToolResult(**{field: None})))
    assert sent == {"callId": "1", "source": "give", "status": "success", "content": None}
    assert to_json(from_json(ExternalResult, sent)) == sent
    async with runtime_with() as runtime:
        observation = await runtime.invoke(interaction.OBSERVE, {"result": sent})
    assert observation.message.content == [{"type": "json", "data": None}]


def test_only_a_built_in_node_loses_the_keys_that_it_does_not_know():
    call = {"id": "1", "name": "a", "arguments": {"extra": 1}}
    input = {"call": call | {"extra": 1}, "extra": 1}
    assert without_unknown_keys(interaction.TOOL, input) == {"call": call}
    assert without_unknown_keys(interaction.TOOL, {"extra": 1}) == {"extra": 1}
    assert without_unknown_keys(NodeType("MY.NODE", Row), {"score": 1, "x": 2}) == {"score": 1, "x": 2}


def test_mcp_tools_get_names_that_differ_and_that_every_vendor_takes():
    real = [("shop", "cart.add"), ("shop", "cart_add"), ("s", "天气"), ("s", "时间"), ("s", "mine")]
    real += [("7z", "a.b"), ("s", "-" + "x" * 63), ("s", "plain")]
    tools = [McpCapability(server=server, name=name) for server, name in real]
    names = name_mcp_tools(tools, taken=["s_mine"])
    assert len({*names, "s_mine"}) == len(tools) + 1
    assert names[-3:] == ["_7z_a_b", "_" + "x" * 63, "s_plain"]
    assert name_mcp_tools(tools[::-1], taken=["s_mine"]) == names[::-1]
