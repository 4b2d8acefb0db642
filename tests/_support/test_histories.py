import copy
import gc
import pickle
import weakref
from dataclasses import replace

import pytest

from ditto_trio import Message
from ditto_trio._support.histories import for_each_message


class Reader:
    def __init__(self):
        self.read = 0

    def __call__(self, messages, job="read"):
        self.read = 0
        return for_each_message(messages, job, self.work)

    def work(self, message):
        self.read += 1
        return copy.deepcopy(message.content), copy.deepcopy(message.metadata), repr(message)


def history(count):
    return [Message(role="user", content=[str(n)], metadata={"n": n}) for n in range(count)]


def test_turn_reads_only_what_is_new_however_long_the_history():
    reader, messages = Reader(), history(1000)
    reader(messages[:990])
    for end in (993, 996, 999):
        assert reader(messages[:end]) == list(map(repr, messages[:end]))
        assert reader.read == 4


@pytest.mark.parametrize(
    "change",
    [
        lambda messages: messages[5].content.append("more"),
        lambda messages: messages[5].metadata.update(n=-1),
        lambda messages: messages[-1].content.append("more"),
        lambda messages: messages.__setitem__(5, replace(messages[5], role="assistant")),
        lambda messages: messages.pop(5),
        lambda messages: messages.insert(5, messages[7]),
        lambda messages: messages.reverse(),
    ],
)
def test_any_change_to_the_history_is_seen(change):
    reader, messages = Reader(), history(50)
    reader(messages)
    change(messages)
    assert reader(messages) == list(map(repr, messages))


def test_other_work_shares_nothing():
    reader, messages = Reader(), history(50)
    reader(messages)
    reader(messages, "other")
    assert reader.read == 50


def test_nothing_is_copied_with_a_message_or_outlives_it():
    messages = history(2) * 25
    size = len(pickle.dumps(messages[-1]))
    Reader()(messages)
    assert len(pickle.dumps(messages[-1])) == size
    first = weakref.ref(messages[0])
    del messages
    gc.collect()
    assert first() is None
