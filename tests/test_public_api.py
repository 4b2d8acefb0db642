"""Everything that users may rely on. `python -m tests.test_public_api` rewrites the snapshot."""

import dataclasses
import hashlib
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import ditto_trio
from ditto_trio import DittoError, NodeType
from ditto_trio.cli._main import build_parser
from ditto_trio.transports._http_server import _METHODS

SNAPSHOT = Path(__file__).with_name("public_api.txt")
# Users get these from us, and never call their constructors.
MADE_BY_US = {"McpConnection", "Plan", "RemoteTransport", "Results", "Stream", "Trajectory"}
MADE_BY_US |= {"WorkerContext", "WorkerHandle"}
PROTOCOL_METHODS = {"__call__", "__aenter__", "__aiter__", "__and__", "__getitem__"}


def packages():
    found = [
        each.name
        for each in pkgutil.walk_packages(ditto_trio.__path__, "ditto_trio.")
        if "._" not in each.name
    ]
    modules = map(importlib.import_module, ["ditto_trio", *found])
    return [module for module in modules if hasattr(module, "__all__")]


def signature(fn):
    """Give the parameters and their defaults. Annotations print differently on each Python."""
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(fn).parameters.values()]
    text = re.sub(r"<(?!factory)[^<>]*>", "...", str(inspect.Signature(parameters)))
    return re.sub(r"environ\(\{.*\}\)", "os.environ", text, flags=re.S)


def describe_function(name, fn):
    return f"{'async ' * inspect.iscoroutinefunction(fn)}{name}{signature(fn)}"


def describe_class(name, cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("ditto_trio.")]
    if issubclass(cls, DittoError):
        yield f"class {name}({', '.join(base.__name__ for base in cls.__bases__)}) code={cls.code}"
    elif hasattr(cls, "__total__"):
        yield f"class {name}: keys {', '.join(cls.__annotations__)}"
    else:
        constructed = not getattr(cls, "_is_protocol", False) and any(
            "__init__" in vars(base) for base in ours
        )
        yield f"class {name}{signature(cls) if constructed and cls.__name__ not in MADE_BY_US else ''}"
    fields = {field.name for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    members = {key for base in ours for key in vars(base)}
    for key in sorted(members):
        if key in PROTOCOL_METHODS or (not key.startswith("_") and key not in fields and key != "code"):
            method = getattr(cls, key)
            yield describe_function(f"{name}.{key}", method) if inspect.isroutine(method) else f"{name}.{key}"


def python_api():
    seen = {}
    for package in packages():
        for key in sorted(package.__all__):
            name, value = f"{package.__name__}.{key}", getattr(package, key)
            ours = getattr(value, "__module__", "").startswith("ditto_trio.")
            if ours and seen.setdefault(id(value), name) != name:
                yield f"{name} is {seen[id(value)]}"
            elif isinstance(value, NodeType):
                yield f"{name} = {value!r}"
            elif ours and inspect.isclass(value):
                yield from describe_class(name, value)
            elif ours and inspect.isfunction(value):
                yield describe_function(name, value)
            else:
                yield name


def command_line(parser):
    for action in parser._actions:
        if isinstance(action.choices, dict):
            for command in action.choices.values():
                yield from command_line(command)
        elif action.dest != "help":
            default = "" if action.default in (None, False) else f" default={action.default}"
            name = parser.prog if "[" not in parser.prog else re.sub(r"\s*\[.*\]", "", parser.prog)
            yield f"{name} {' '.join(action.option_strings) or action.dest.upper()}{default}"


def stored_formats():
    fixtures = [path for path in SNAPSHOT.parent.rglob("*") if re.fullmatch(r"[a-z_-]+-v?\d+", path.stem)]
    for path in sorted(fixtures):
        digest = hashlib.sha256(path.read_bytes()).hexdigest()[:16]
        yield f"format {path.relative_to(SNAPSHOT.parent)} sha256={digest}"


def public_api():
    routes = [f"route {method} {path}" for path, method in _METHODS.items()]
    return [*python_api(), *command_line(build_parser()), *routes, *stored_formats()]


def test_the_public_api_is_the_snapshot():
    assert public_api() == SNAPSHOT.read_text("utf-8").splitlines()


def test_every_public_class_and_function_has_a_docstring():
    values = [getattr(package, name) for package in packages() for name in package.__all__]
    defined = [value for value in values if inspect.isclass(value) or inspect.isfunction(value)]
    assert [
        value for value in defined if (value.__doc__ or f"{value.__name__}(").startswith(f"{value.__name__}(")
    ] == []


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{line}\n" for line in public_api()), "utf-8")
