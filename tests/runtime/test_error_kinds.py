import pytest

from ditto_trio import (
    DittoError,
    Graph,
    GraphError,
    MisuseError,
    NodeType,
    Runtime,
    TransportError,
    define_node,
    define_worker,
    extend_worker,
)
from ditto_trio.checkpoints import RunPausedError, UnknownOutcomeError

COUNT = NodeType("TEXT.COUNT", str, int)


async def length(text, ctx):
    return len(text)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: define_worker("TEXT", nodes={}),
        lambda: define_worker("TEXT", nodes=[length]),
        lambda: define_worker("TEXT", nodes=[define_node("OTHER", COUNT, length)]),
        lambda: define_worker("TEXT", nodes=[define_node("TEXT", COUNT, length)] * 2),
    ],
)
def test_misuse_has_its_own_class_and_is_still_caught_as_a_graph_error(mistake):
    with pytest.raises(GraphError) as caught:
        mistake()
    assert (type(caught.value), caught.value.code) == (MisuseError, "INVALID_GRAPH")


def test_a_wrong_graph_is_no_misuse():
    with pytest.raises(GraphError) as caught:
        Graph("g").node("a", COUNT, ["later"], print)
    assert type(caught.value) is GraphError


@pytest.mark.anyio
async def test_a_worker_takes_its_nodes_as_a_list():
    worker = define_worker("TEXT", nodes=[define_node("TEXT", COUNT, length)])
    longer = extend_worker(worker, nodes=[define_node("TEXT", "TEXT.SIZE", length)])
    async with Runtime(workers=[longer]) as runtime:
        assert (await runtime.invoke(COUNT, "four"), await runtime.invoke("TEXT.SIZE", "to")) == (4, 2)


@pytest.mark.parametrize(
    ("error", "unknown"),
    [
        (DittoError("The commit was cut off.", code="OUTCOME_UNKNOWN"), True),
        (UnknownOutcomeError("A step was running at the crash."), True),
        (TransportError("The reply was lost.", status="outcome_unknown"), True),
        (TransportError("Nobody listens.", status="not_sent"), False),
        (RunPausedError("A question is open."), False),
        (DittoError("It failed."), False),
    ],
)
def test_one_question_tells_whether_the_work_may_have_had_its_effect(error, unknown):
    assert error.outcome_unknown is unknown
