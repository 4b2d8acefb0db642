import pytest


@pytest.fixture(params=["scope", "native"])
def native(request, anyio_backend):
    """Whether a test cancels with `task.cancel()` instead of a cancel scope."""
    return request.param == "native"


def pytest_collection_modifyitems(items):
    # trio has no native cancellation, so that combination is no test at all.
    def exists(item):
        params = getattr(getattr(item, "callspec", None), "params", {})
        return (params.get("native"), params.get("anyio_backend")) != ("native", "trio")

    items[:] = filter(exists, items)
