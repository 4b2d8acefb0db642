"""The rules that every checkpoint store keeps."""

import uuid
from functools import partial

import anyio

from ditto_trio.checkpoints import CheckpointStore, RunStatus

from ._conformance import AWKWARD_TEXTS, OpenStore, cancel_after, check_rules, code_of, expect, new_id

_LONG = 600.0  # a lease that outlasts any rule
_SHORT = 0.02


async def check_checkpoint_store(open_store: OpenStore[CheckpointStore]) -> None:
    """Check a `CheckpointStore`, and raise an `AssertionError` that names the first broken rule.

    `open_store()` gives an async context manager for a store. Every store that it gives must hold the same
    data, as two hosts would. The checks make runs of their own, and leave some behind.
    """
    rules = [
        _what_is_written_is_read_back,
        _a_run_that_does_not_exist_is_not_found,
        _a_claim_keeps_others_out_until_it_is_released,
        _one_of_several_claims_at_once_wins,
        _a_lapsed_claim_can_be_taken_and_its_owner_cannot_write,
        _a_write_renews_the_claim,
        _a_release_sets_the_status_or_keeps_it,
        _the_first_value_that_is_added_stands,
        _read_added_gives_the_answers_and_messages,
        _a_deleted_run_leaves_nothing,
        _runs_are_listed_in_pages_by_code_point,
        _a_cancelled_write_is_all_or_nothing,
    ]
    await check_rules(open_store, rules)


async def _status(store: CheckpointStore, run: str) -> RunStatus:
    return (await store.read(run))[0].status


async def _entries(store: CheckpointStore, run: str) -> dict[str, str]:
    return dict((await store.read(run))[1])


async def _make(store: CheckpointStore, run: str, entries: dict[str, str]) -> None:
    await store.claim(run, "maker", _LONG)
    await store.write(run, "maker", _LONG, entries)
    await store.release(run, "maker", "paused")


async def _what_is_written_is_read_back(store: CheckpointStore, replica: CheckpointStore) -> None:
    run, entries = new_id(), {text: text for text in AWKWARD_TEXTS} | {"large": "large " * 200_000}
    expect("the entries of a new run", dict(await store.claim(run, "a", _LONG)), {})
    await store.write(run, "a", _LONG, entries | {"replaced": "old", "removed": "old"})
    await store.write(run, "a", _LONG, {"replaced": "new", "removed": None, "never there": None})
    entries["replaced"] = "new"
    expect("what a replica reads while the claim holds", await _entries(replica, run), entries)
    await store.release(run, "a", "finished")
    expect("what the next claim gives", dict(await replica.claim(run, "b", _LONG)), entries)
    await replica.release(run, "b", None)
    await store.delete(run)


async def _a_run_that_does_not_exist_is_not_found(store: CheckpointStore, replica: CheckpointStore) -> None:
    run = new_id()
    expect("adding to it", await code_of(store.add(run, "k", "v")), "RUN_NOT_FOUND")
    expect("writing to it", await code_of(store.write(run, "a", _LONG, {"k": "v"})), "CLAIM_LOST")
    await store.release(run, "a", "finished")
    expect("reading it", await code_of(store.read(run)), "RUN_NOT_FOUND")
    expect("deleting it", await store.delete(run), False)


async def _a_claim_keeps_others_out_until_it_is_released(
    store: CheckpointStore, replica: CheckpointStore
) -> None:
    run = new_id()
    await store.claim(run, "a", _LONG)
    await replica.release(run, "b", "finished")
    expect("the status after a stranger's release", await _status(replica, run), "running")
    expect("a second claim", await code_of(replica.claim(run, "b", _LONG)), "RUN_IN_USE")
    expect("a stranger's write", await code_of(replica.write(run, "b", _LONG, {"k": "v"})), "CLAIM_LOST")
    expect("deleting a claimed run", await code_of(replica.delete(run)), "RUN_IN_USE")
    await store.release(run, "a", "failed")
    expect("a write after the release", await code_of(store.write(run, "a", _LONG, {"k": "v"})), "CLAIM_LOST")
    expect("the entries after refused writes", dict(await replica.claim(run, "b", _LONG)), {})
    await replica.release(run, "b", None)


async def _one_of_several_claims_at_once_wins(store: CheckpointStore, replica: CheckpointStore) -> None:
    async def claim(claimant: CheckpointStore, run: str, codes: list[str]) -> None:
        codes.append(await code_of(claimant.claim(run, uuid.uuid4().hex, _LONG)) or "won")

    new, released = new_id(), new_id()
    await _make(store, released, {})
    for run in (new, released):
        codes: list[str] = []
        async with anyio.create_task_group() as group:
            for claimant in (store, replica) * 3:
                group.start_soon(claim, claimant, run, codes)
        expect("six claims at once", sorted(codes), ["RUN_IN_USE"] * 5 + ["won"])


async def _a_lapsed_claim_can_be_taken_and_its_owner_cannot_write(
    store: CheckpointStore, replica: CheckpointStore
) -> None:
    run = new_id()
    await _make(store, run, {"k": "kept"})
    await store.claim(run, "stalled", _SHORT)
    await anyio.sleep(3 * _SHORT)
    expect("the status once the lease is over", await _status(replica, run), "interrupted")
    expect("what the successor finds", dict(await replica.claim(run, "successor", _LONG)), {"k": "kept"})
    late = store.write(run, "stalled", _LONG, {"k": None, "late": "v"})
    expect("the old owner's write", await code_of(late), "CLAIM_LOST")
    await store.release(run, "stalled", "finished")
    expect("the status after the old owner's release", await _status(replica, run), "running")
    await replica.release(run, "successor", None)
    expect("the status that a lapse leaves", await _status(store, run), "interrupted")
    expect("the entries", await _entries(store, run), {"k": "kept"})


async def _a_write_renews_the_claim(store: CheckpointStore, replica: CheckpointStore) -> None:
    run = new_id()
    await store.claim(run, "a", _SHORT)
    await anyio.sleep(3 * _SHORT)  # nobody has taken over, so the claim can still be renewed
    await store.write(run, "a", _LONG, {})
    expect("a claim after the renewal", await code_of(replica.claim(run, "b", _LONG)), "RUN_IN_USE")
    await store.release(run, "a", None)


async def _a_release_sets_the_status_or_keeps_it(store: CheckpointStore, replica: CheckpointStore) -> None:
    run = new_id()
    statuses: tuple[RunStatus, ...] = ("paused", "unknown", "failed", "stopped", "interrupted", "finished")
    for status in statuses:
        for given in (status, None):
            await store.claim(run, "a", _LONG)
            await store.release(run, "a", given)
            expect(f"the status after releasing with {given!r}", await _status(replica, run), status)


async def _the_first_value_that_is_added_stands(store: CheckpointStore, replica: CheckpointStore) -> None:
    run, seen = new_id(), set()

    async def add(adder: CheckpointStore, value: str) -> None:
        seen.add(await adder.add(run, "answer", value))

    await store.claim(run, "a", _LONG)
    async with anyio.create_task_group() as group:
        for n, adder in enumerate((store, replica) * 3):
            group.start_soon(add, adder, str(n))
    await store.write(run, "a", _LONG, {"k": "v"})
    await store.release(run, "a", None)
    expect("the values that six adds at once gave", seen, {(await _entries(replica, run)).get("answer")})


async def _read_added_gives_the_answers_and_messages(
    store: CheckpointStore, replica: CheckpointStore
) -> None:
    if hasattr(replica, "read_added"):  # a store need not have it
        run, added = new_id(), {"answer:a": "1", "message:é": "2"}
        await _make(store, run, {"step:a": "3", "answers": "4"})
        for key, value in added.items():
            await store.add(run, key, value)
        expect("what was added", dict(await replica.read_added(run)), added)


async def _a_deleted_run_leaves_nothing(store: CheckpointStore, replica: CheckpointStore) -> None:
    run = new_id()
    await _make(store, run, {"k": "v"})
    await _make(store, run + "x", {"k": "another's"})
    expect("deleting a run", await replica.delete(run), True)
    expect("reading it", await code_of(store.read(run)), "RUN_NOT_FOUND")
    expect("the entries of another run", await _entries(store, run + "x"), {"k": "another's"})
    expect("the entries of a new run with its id", dict(await store.claim(run, "stalled", _SHORT)), {})
    await anyio.sleep(3 * _SHORT)
    expect("deleting a run whose claim has lapsed", await replica.delete(run), True)
    expect("its owner's write", await code_of(store.write(run, "stalled", _LONG, {"k": "v"})), "CLAIM_LOST")


async def _runs_are_listed_in_pages_by_code_point(store: CheckpointStore, replica: CheckpointStore) -> None:
    start = new_id()
    ids = [start + end for end in ("a", "B", "a b", "ab", "%", "_", "é", "\uff21", "🙂")]
    for id in ids:
        await _make(store, id, {})
    first = await replica.list_runs(after=start, limit=4)
    expect("the first page", [run.id for run in first], sorted(ids)[:4])
    second = await replica.list_runs(after=first[-1].id, limit=5)
    expect("the second page", [run.id for run in second], sorted(ids)[4:])
    expect("a listed run", first[0], (await store.read(first[0].id))[0])
    expect("whether it was created before it was updated", first[0].created_at <= first[0].updated_at, True)
    for id in ids:
        await store.delete(id)


async def _a_cancelled_write_is_all_or_nothing(store: CheckpointStore, replica: CheckpointStore) -> None:
    run, keys = new_id(), "abcd"
    await store.claim(run, "a", _LONG)
    for waits in range(10):
        await store.write(run, "a", _LONG, dict.fromkeys(keys, "old"))
        await cancel_after(waits, partial(store.write, run, "a", _LONG, dict.fromkeys(keys, "new")))
        expect("the number of distinct values", len({*(await _entries(replica, run)).values()}), 1)
    await store.release(run, "a", None)
