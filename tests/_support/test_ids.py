import uuid

from ditto_trio._support.ids import new_id


def test_ids_are_distinct_random_uuids():
    ids = {new_id() for _ in range(200)}
    assert len(ids) == 200
    assert all(str(uuid.UUID(id, version=4)) == id for id in ids)
