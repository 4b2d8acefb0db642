import gc
import weakref

import pytest

from ditto_trio._support.messages import checked_message
from ditto_trio.contracts import ContractError, Message


def test_message_is_checked_once_until_it_or_its_copy_is_changed():
    message = Message(role="user", content="¿Qué?", metadata={"tags": ["a"]})
    copy = checked_message(message)
    assert (copy == message, checked_message(message) is copy) == (True, True)
    copy.metadata["tags"].append("by a provider")
    assert checked_message(message).metadata == {"tags": ["a"]}
    message.metadata["tags"].append(float("nan"))
    with pytest.raises(ContractError):
        checked_message(message)


def test_what_is_remembered_goes_with_the_message():
    message = Message(role="user", content=["a"])
    copy = weakref.ref(checked_message(message))
    assert copy() is not None
    del message
    gc.collect()
    assert copy() is None


@pytest.mark.parametrize("fields", [{"role": "robot"}, {"name": 5}, {"metadata": []}])
def test_wrong_field_is_named(fields):
    with pytest.raises(ContractError, match=next(iter(fields))):
        checked_message(Message(**{"role": "user", "content": "Hi", **fields}))
