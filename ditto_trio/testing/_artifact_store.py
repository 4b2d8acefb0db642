"""The rules that every artifact store keeps."""

from functools import partial

import anyio

from ditto_trio.contracts import Reference
from ditto_trio.runtime import ArtifactStore

from ._conformance import AWKWARD_TEXTS, AWKWARD_VALUES, OpenStore, cancel_after, check_rules, code_of, expect

_NOT_FOUND = "ARTIFACT_NOT_FOUND"


async def check_artifact_store(open_store: OpenStore[ArtifactStore]) -> None:
    """Check an `ArtifactStore`, and raise an `AssertionError` that names the first broken rule.

    `open_store()` gives an async context manager for a store. Every store that it gives must hold the same
    data, as two hosts would. The checks put artifacts of their own, and may leave a few behind.
    """
    rules = [
        _what_is_put_is_read_back,
        _what_is_stored_is_a_copy,
        _each_put_makes_an_artifact_of_its_own,
        _a_reference_reaches_only_its_own_artifact,
        _a_cancelled_call_leaves_the_store_usable,
    ]
    await check_rules(open_store, rules)


async def _what_is_put_is_read_back(store: ArtifactStore, replica: ArtifactStore) -> None:
    for value in (*AWKWARD_VALUES, "large " * 200_000):
        reference = await store.put(value)
        expect("what a replica gets", await replica.get(reference), value)
        expect("what a second get gives", await store.get(reference), value)
        await store.delete(reference)


async def _what_is_stored_is_a_copy(store: ArtifactStore, replica: ArtifactStore) -> None:
    value = [1]
    reference = await store.put(value)
    value.append(2)
    (await store.get(reference)).append(3)
    expect("the artifact after its values were changed outside", await store.get(reference), [1])
    await store.delete(reference)


async def _each_put_makes_an_artifact_of_its_own(store: ArtifactStore, replica: ArtifactStore) -> None:
    references: list[Reference] = []

    async def put(writer: ArtifactStore) -> None:
        references.append(await writer.put("the same"))

    async with anyio.create_task_group() as group:
        for writer in (store, replica) * 10:
            group.start_soon(put, writer)
    expect("the number of distinct references", len({reference.uri for reference in references}), 20)
    for reference in references:
        expect("an artifact whose twins were deleted", await store.get(reference), "the same")
        expect("deleting an artifact", await replica.delete(reference), True)
        expect("getting a deleted artifact", await code_of(store.get(reference)), _NOT_FOUND)
        expect("deleting it again", await store.delete(reference), False)


async def _a_reference_reaches_only_its_own_artifact(store: ArtifactStore, replica: ArtifactStore) -> None:
    reference = await store.put("kept")
    for uri in ("", *AWKWARD_TEXTS, reference.uri[:-1], reference.uri[:-1] + "*", reference.uri + "\n"):
        expect(f"getting {uri!r:.200}", await code_of(replica.get(Reference(uri=uri))), _NOT_FOUND)
        expect(f"deleting {uri!r:.200}", await replica.delete(Reference(uri=uri)), False)
    expect("the artifact after other references were deleted", await store.get(reference), "kept")
    await store.delete(reference)


async def _a_cancelled_call_leaves_the_store_usable(store: ArtifactStore, replica: ArtifactStore) -> None:
    other = await store.put("x" * 50_000)
    for waits in range(12):
        await cancel_after(waits, partial(store.put, "cancelled"))
        await cancel_after(waits, partial(store.get, other))
        reference = await store.put(waits)
        expect("the next get", await store.get(reference), waits)
        await store.delete(reference)
    await store.delete(other)
