"""The saved form of a record.

Readers ignore fields that they do not know, so a field may be added without a new version, if it is optional.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

from ditto_trio._support.contract import Contract
from ditto_trio._support.errors import ErrorSummary, summarise, text_of
from ditto_trio.contracts import ContractError, JsonValue, Usage, from_json, to_json
from ditto_trio.runtime import (
    GraphRecord,
    PlanRecord,
    RunRecord,
    StepRecord,
    StepStatus,
    StopReason,
    WorkerAddress,
)

FORMAT = "ditto-trio-run"
VERSION = 1

# The fields that a record and its saved form have in common.
_TIMES = ("started_at", "ended_at")
_STEP_FIELDS = ("id", "label", "node", "depends_on", "status", "worker", "attempts", "usage", *_TIMES)
_PLAN_FIELDS = ("name", *_TIMES)
_STOP_FIELDS = ("stop_reason", "stopped_at")
_GRAPH_FIELDS = ("graph_id", "run_id", "started_at", *_STOP_FIELDS)


@dataclass(frozen=True, slots=True, kw_only=True)
class SavedError(Contract):
    type: str
    code: str | None = None
    raised_at: str | None = None
    message: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class SavedStep(Contract):
    id: str
    label: str | None = None
    node: str
    depends_on: tuple[str, ...]
    status: StepStatus
    worker: WorkerAddress | None = None
    attempts: int
    unknown_attempts: int | None = None
    usage: Usage | None = None
    started_at: float | None = None
    ended_at: float | None = None
    error: SavedError | None = None
    input: JsonValue = None
    output: JsonValue = None


@dataclass(frozen=True, slots=True, kw_only=True)
class SavedParent(Contract):
    run_id: str
    step_id: str


@dataclass(frozen=True, slots=True, kw_only=True)
class SavedPlan(Contract):
    name: str
    parent: int | None = None  # its place among the run's plans
    started_at: float
    ended_at: float | None = None
    error: SavedError | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class SavedGraph(Contract):
    graph_id: str
    run_id: str
    parent: SavedParent | None = None
    plan: int | None = None  # its place among the run's plans
    started_at: float
    stop_reason: StopReason | None = None
    stopped_at: float | None = None
    steps: tuple[SavedStep, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class SavedRun(Contract):
    format: str
    version: int
    stop_reason: StopReason | None = None
    stopped_at: float | None = None
    error: SavedError | None = None
    plans: tuple[SavedPlan, ...] | None = None
    graphs: tuple[SavedGraph, ...]


def dump_record(record: RunRecord, *, payloads: bool = False) -> str:
    """Give a record as versioned JSON.

    An error is saved as its type, its code and where it was raised. Inputs, outputs and errors' messages may
    hold secrets, and are saved only with `payloads`.

    The JSON has `"format": "ditto-trio-run"`, `"version": 1`, `plans`, and `graphs`, each with its `steps`.
    Their fields are the record's, in camelCase. A plan is referred to by its place in `plans`, and times are
    seconds since the epoch. A payload with no JSON form is given as its `repr`.
    """
    known = {step for graph in record.graphs for step in graph.steps.values()}
    places = _number_plans(record)
    run = SavedRun(
        format=FORMAT,
        version=VERSION,
        **_fields(record, _STOP_FIELDS),
        error=_save_error(record.error, payloads),
        plans=tuple(_save_plan(plan, places, payloads) for plan in places) or None,
        graphs=tuple(_save_graph(graph, known, places, payloads) for graph in record.graphs),
    )
    return encodable(json.dumps(to_json(run), ensure_ascii=False, indent=1)) + "\n"


def load_record(text: str | bytes) -> RunRecord:
    """Rebuild a record from what `dump_record` gave, or raise `ContractError`.

    Payloads come back as plain JSON, and errors as stand-ins with `type`, `code`, `raised_at` and `message`.

    Unknown fields are ignored. Another version is refused with the code UNSUPPORTED_FORMAT.
    """
    try:
        data = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
    except (ValueError, RecursionError) as error:
        raise ContractError(f"This is not a saved record, as it is not JSON: {error}.") from None
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise ContractError("This is not a saved record. Make one with ditto_trio.report.dump_record.")
    if data.get("version") != VERSION:
        raise ContractError(
            f"The record has version {data.get('version')!r}, and this release reads version {VERSION}. "
            "Upgrade ditto-trio.",
            code="UNSUPPORTED_FORMAT",
        )
    saved = from_json(SavedRun, data, ignore_unknown=True)

    record = RunRecord(**_fields(saved, _STOP_FIELDS), error=_load_error(saved.error))
    plans: list[PlanRecord] = []
    for number, each in enumerate(saved.plans or ()):
        outer = _plan_at(each.parent, plans, f"plans[{number}].parent")
        plans.append(PlanRecord(**_fields(each, _PLAN_FIELDS), parent=outer, error=_load_error(each.error)))
    earlier: dict[tuple[str, str], StepRecord] = {}
    for number, graph in enumerate(saved.graphs):
        parent = earlier.get((graph.parent.run_id, graph.parent.step_id)) if graph.parent else None
        if graph.parent and parent is None:
            raise ContractError(f"Invalid record: graphs[{number}].parent is not a step of an earlier graph.")
        steps = {step.id: _load_step(step, graph) for step in graph.steps}
        earlier.update({(graph.run_id, id): step for id, step in steps.items()})
        plan = _plan_at(graph.plan, plans, f"graphs[{number}].plan")
        record.graphs.append(
            GraphRecord(**_fields(graph, _GRAPH_FIELDS), steps=steps, parent=parent, plan=plan)
        )
        if parent is None:
            record.steps = steps
    return record


def payload_json(value: object) -> JsonValue:
    """Give a payload as JSON, or as its repr if it has no JSON form: a local step may pass on anything."""
    with suppress(ContractError, RecursionError):
        if not _holds_iterator(value):  # encoding would use it up, or never end
            return to_json(value)
    return text_of(value, repr)


def _holds_iterator(value: object) -> bool:
    if is_dataclass(value):
        value = [getattr(value, field.name, None) for field in fields(value)]
    elif isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return any(map(_holds_iterator, value))
    return isinstance(value, Iterator)


def encodable(text: str) -> str:
    """Replace lone surrogates, such as those of an undecodable file name, which no file could hold."""
    return text.encode(errors="replace").decode()


def _fields(source: object, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(source, name) for name in names}


def _number_plans(record: RunRecord) -> dict[PlanRecord, int]:
    """Give each plan its place in the saved list, where it comes after its parent."""
    places: dict[PlanRecord, int] = {}

    def add(plan: PlanRecord | None) -> None:
        if plan is not None and plan not in places:
            add(plan.parent)
            places[plan] = len(places)

    for graph in record.graphs:
        add(graph.plan)
    return places


def _plan_at(place: int | None, plans: list[PlanRecord], field: str) -> PlanRecord | None:
    if place is not None and place not in range(len(plans)):
        raise ContractError(f"Invalid record: {field} is not the number of an earlier plan.")
    return None if place is None else plans[place]


def _save_error(error: BaseException | None, payloads: bool) -> SavedError | None:
    if error is None:
        return None
    return SavedError(**_fields(summarise(error, with_message=payloads), SavedError.__slots__))


def _load_error(error: SavedError | None) -> ErrorSummary | None:
    return None if error is None else ErrorSummary(**_fields(error, SavedError.__slots__))


def _save_plan(plan: PlanRecord, places: Mapping[PlanRecord, int], payloads: bool) -> SavedPlan:
    return SavedPlan(
        **_fields(plan, _PLAN_FIELDS),
        parent=places[plan.parent] if plan.parent else None,
        error=_save_error(plan.error, payloads),
    )


def _save_graph(
    graph: GraphRecord, known: set[StepRecord], places: Mapping[PlanRecord, int], payloads: bool
) -> SavedGraph:
    parent = graph.parent if graph.parent in known else None
    return SavedGraph(
        **_fields(graph, _GRAPH_FIELDS),
        parent=SavedParent(run_id=parent.run_id, step_id=parent.id) if parent else None,
        plan=places[graph.plan] if graph.plan else None,
        steps=tuple(_save_step(step, payloads) for step in graph.steps.values()),
    )


def _save_step(step: StepRecord, payloads: bool) -> SavedStep:
    return SavedStep(
        **_fields(step, _STEP_FIELDS),
        unknown_attempts=step.unknown_attempts or None,
        error=_save_error(step.error, payloads),
        input=payload_json(step.input) if payloads else None,
        output=payload_json(step.output) if payloads else None,
    )


def _load_step(step: SavedStep, graph: SavedGraph) -> StepRecord:
    return StepRecord(
        **_fields(step, (*_STEP_FIELDS, "input", "output")),
        graph_id=graph.graph_id,
        run_id=graph.run_id,
        unknown_attempts=step.unknown_attempts or 0,
        error=_load_error(step.error),
    )
