from tests.support.durable import job, store
from tests.support.postgres import postgres_dsn

__all__ = ["job", "postgres_dsn", "store"]
