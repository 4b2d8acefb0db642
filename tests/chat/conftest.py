from contextlib import asynccontextmanager

import pytest

from ditto_trio.chat import create_chat_app
from ditto_trio.checkpoints import SqliteCheckpointStore
from tests.support.chats import serving
from tests.support.shop import Model, shop


@pytest.fixture
def model():
    return Model()


@pytest.fixture
def replica(model, tmp_path):
    """Start a server. All of a test's servers share a file, and nothing else."""

    @asynccontextmanager
    async def start(agent=None, **options):
        async with SqliteCheckpointStore(tmp_path / "chats.db") as store:
            app = create_chat_app(
                agent or shop(model, tmp_path), store=store, deps=None if agent else "the owner", **options
            )
            async with serving(app) as client:
                client.store = store
                yield client

    return start
