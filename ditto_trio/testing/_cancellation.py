"""Cancelling a scenario at each of its points in turn."""

import inspect
import random
import textwrap
from collections import Counter
from collections.abc import Awaitable, Callable

import sniffio

from ditto_trio._support.rules import DELAY, LIMIT
from ditto_trio.contracts import ConfigError


async def check_cancellation(
    scenario: Callable[[], Awaitable[object]],
    *,
    invariant: Callable[[], object] | None = None,
    stop_within: float = 5.0,
    timeout: float = 60.0,
    max_points: float = 100,
    seed: int = 0,
    replay: str | None = None,
) -> list[str]:
    """Check that `scenario`, which opens a `Runtime` or runs an `Agent`, is safe to cancel at any point.

    It runs once to its end, and then once for each point: before and after each step and plan, at each
    progress report, and at each await in a handler or a plan. It is cancelled by a scope, and on asyncio also
    by `task.cancel()`, once and twice. Each time it must stop within `stop_within` seconds, raise nothing
    else, and leave no task or child process; no handler or plan may swallow the cancellation; and
    `invariant()`, plain or async, must neither raise nor return a false value other than `None`. The first
    failure is raised as an `AssertionError`.

    Of more than `max_points` points, `seed` picks a sample. `replay` takes the name in a failure's message,
    and makes only that run. A run that is not cancelled has `timeout` seconds. Returns the names of the
    cancellations that were made.

    Make `stop_within` longer than any grace that can run out. A sample has every kind of point before a
    second of any. The check ends what was left behind, but not the tasks and processes of your fixtures.

    - There are no points in another process, or in tasks that a handler or a plan starts by itself.
    - It sees processes started through `subprocess.Popen`, as those of trio, asyncio and anyio are, but not
      their children, nor those of a plain `threading.Thread` or of `multiprocessing`. It does not look for
      leaked threads.
    - Nothing can end a thread. If a handler is stuck in one, the check says so on standard error, and fails
      when the thread ends. A handler that blocks the event loop blocks the check too.
    """
    # Not at the top, because this package must not load trio for those who only want a ScriptedProvider.
    from ._trial import BY_SCOPE, NATIVELY, TWICE, Trial

    for name, fn in (("scenario", scenario), ("invariant", scenario if invariant is None else invariant)):
        if not callable(fn):
            raise ConfigError(f"The {name} is called for each run, so pass the function and not its result.")
    DELAY.check("stop_within", stop_within)
    DELAY.check("timeout", timeout)
    LIMIT.check("max_points", max_points)
    on_asyncio = sniffio.current_async_library() == "asyncio"
    ways = (BY_SCOPE, NATIVELY, TWICE) if on_asyncio else (BY_SCOPE,)

    async def attempt(point: str | None, way: str) -> Trial:
        trial = Trial(point, way)
        await trial.run(scenario, timeout, stop_within)
        problems, cause = trial.problems, trial.error
        if cause is not None and trial.injected_at is None:
            cause.add_note("The scenario raised this without having been cancelled.")
            raise cause
        if cause is not None:
            problems.append(f"The scenario raised {cause!r} in place of its cancellation.")
        try:
            await _check(invariant)
        except Exception as error:
            problems.append(f"The invariant does not hold: {str(error) or type(error).__name__}")
            cause = error
        if problems:
            raise AssertionError(_failure(trial.injected_at, f"{point}, {way}", way, problems)) from cause
        return trial

    if replay is not None:
        point, _, way = replay.rpartition(", ")
        if way not in ways:
            raise ConfigError(
                f"replay must be the name that a failure gave, and on this backend end in one of {ways}."
            )
        if (await attempt(point, way)).injected_at is None:
            raise AssertionError(f"The scenario never reached {point!r}. If its code has moved, drop replay.")
        return [replay]

    points = (await attempt(None, BY_SCOPE)).points
    if not points:
        raise AssertionError(
            "The scenario ran no step, so nothing was checked. It must open its Runtime itself."
        )
    return [
        f"{point}, {way}"
        for point in _sample(points, max_points, seed)
        for way in ways
        # How often a handler waits for I/O varies, so a run may not come to its point.
        if (await attempt(point, way)).injected_at is not None
    ]


async def _check(invariant: Callable[[], object] | None) -> None:
    held = invariant() if invariant else None
    if inspect.isawaitable(held):
        held = await held
    if held is not None and not held:
        raise AssertionError(f"it returned {held!r}.")


def _sample(points: dict[str, str], most: float, seed: int) -> list[str]:
    """Pick points, taking one of every kind before a second of any. The order they were found in is kept."""
    taken: Counter[str] = Counter()
    rounds = {}
    for point in sorted(points, key=lambda point: random.Random(f"{seed} {point!a}").random()):
        taken[points[point]] += 1
        rounds[point] = taken[points[point]]
    chosen = set(sorted(rounds, key=rounds.__getitem__)[: int(min(most, len(points)))])
    return [point for point in points if point in chosen]


def _failure(injected_at: str | None, name: str, way: str, problems: list[str]) -> str:
    found = "\n".join(f"- {textwrap.indent(problem, '  ').lstrip()}" for problem in problems)
    if injected_at is None:
        return f"The scenario fails even when it is not cancelled.\n\n{found}"
    return (
        f"The scenario is not safe to cancel {way}.\n\n{injected_at}\n\n{found}\n\n"
        f"To run only this again, pass replay={name!r}"
    )
