import pytest
from hypothesis import settings

from tests.support.nats import NatsServer

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(params=["trio", "asyncio"])
def anyio_backend(request):
    return request.param


@pytest.fixture(scope="module")
def broker():
    with NatsServer() as server:
        yield server
