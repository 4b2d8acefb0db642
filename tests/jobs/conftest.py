import pytest

from tests.support.jobs import Desk, Place


@pytest.fixture
def back_end():
    return "sqlite"


@pytest.fixture
def place(back_end, tmp_path):
    return Place(back_end, tmp_path)


@pytest.fixture
async def desk(place):
    async with place.open() as (store, jobs):
        yield Desk(place, store, jobs)
