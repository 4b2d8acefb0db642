from contextlib import ExitStack

import pytest

from tests.support.remote import Trail


@pytest.fixture(scope="module")
def shared_servers():
    with ExitStack() as stack:
        yield stack, {}


@pytest.fixture
def trail(tmp_path):
    return Trail(tmp_path)
