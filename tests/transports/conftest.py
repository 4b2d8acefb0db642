import pytest

from tests.support.nats import NatsServer
from tests.support.remote import Trail


@pytest.fixture(scope="module")
def broker():
    with NatsServer() as server:
        yield server


@pytest.fixture
def trail(tmp_path):
    return Trail(tmp_path)
