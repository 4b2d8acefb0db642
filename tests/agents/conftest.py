from tests.support.durable import store

__all__ = ["store"]
