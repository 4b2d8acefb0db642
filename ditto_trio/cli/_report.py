"""`ditto-trio report`: a saved record as a timeline."""

import argparse
import sys
from pathlib import Path
from typing import Any

from ditto_trio.contracts import DittoError
from ditto_trio.runtime import RunRecord


def add_parser(subparsers: Any) -> None:
    summary = "Turn a saved run record into an HTML timeline."
    parser = subparsers.add_parser("report", help=summary, description=summary)
    parser.add_argument("record", type=Path, help="a file that holds what ditto_trio.report.dump_record gave")
    parser.add_argument(
        "-o", "--output", type=Path, help="the page to write (default: the record's name, .html)"
    )
    parser.add_argument(
        "--payloads", action="store_true", help="show inputs, outputs and error messages, if they were saved"
    )
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> None:
    from ditto_trio.report import load_record, render_timeline

    source: Path = arguments.record
    try:
        record = load_record(source.read_bytes())
    except OSError as error:
        raise DittoError(f"Cannot read {source}: {error.strerror}.") from error
    except DittoError as error:
        raise DittoError(f"{source}: {error}", code=error.code) from error

    output: Path = arguments.output or source.with_suffix(".html")
    payloads = arguments.payloads and _has_payloads(record)
    page = render_timeline(record, title=source.stem, payloads=payloads)
    try:
        if output.exists() and output.samefile(source):
            raise DittoError(
                f"The page would overwrite the record {source}. Name another file with --output."
            )
        output.write_text(page, encoding="utf-8")
    except OSError as error:
        raise DittoError(
            f"Cannot write {output}: {error.strerror}. Name another file with --output."
        ) from error
    print(f"Wrote {output}")
    if arguments.payloads and not payloads:
        print(
            f"ditto-trio: {source} holds no inputs, outputs or error messages, so the page shows none. "
            "Save the record with dump_record(record, payloads=True).",
            file=sys.stderr,
        )


def _has_payloads(record: RunRecord) -> bool:
    steps = [step for graph in record.graphs for step in graph.steps.values()]
    messages = [getattr(error, "message", None) for error in (record.error, *(step.error for step in steps))]
    return any(messages) or any(step.input is not None or step.output is not None for step in steps)
