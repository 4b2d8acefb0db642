"""Everything that users may rely on. `python -m tests.test_public_api` rewrites the snapshot."""

import ast
import dataclasses
import hashlib
import importlib
import inspect
import pkgutil
import re
import ssl
import typing
from pathlib import Path

import anyio
import httpx

import ditto_trio
from ditto_trio import Agent, DittoError, NodeType, chat
from ditto_trio.checkpoints import SqliteCheckpointStore
from ditto_trio.cli._main import build_parser
from ditto_trio.runtime import RunSummary
from ditto_trio.testing import ScriptedProvider
from ditto_trio.transports._http_server import _METHODS

SNAPSHOT = Path(__file__).with_name("public_api.txt")
LOADED_LATE = {"httpx": httpx, "ssl": ssl, "RunSummary": RunSummary}
# Users get these from us, and never call their constructors.
MADE_BY_US = {"McpConnection", "Plan", "RemoteTransport", "Results", "Stream", "Trajectory"}
MADE_BY_US |= {"WorkerContext", "WorkerHandle", "AgentStream", "FunctionTool", "Needs", "OpenAgentFile"}
MADE_BY_US |= {"DrivenRun", "OpenConversation", "SqlCheckpointStore", "StepSpec", "StopAdvice"}
# Its docstring says that it may change, so only its names are listed.
PROVISIONAL = "ditto_trio.agents.lowlevel"
# Types in public signatures that a user has no need to name.
UNNAMED = (
    "ditto_trio._support.settings.",  # the sections of a RuntimeConfig, which are only read
    "ditto_trio.runtime._durable.Checkpointer",  # what the runtime sees of a Checkpoint
    "ditto_trio.workers.interaction._functions._",  # the members of ToolLike, which is exported
    "ditto_trio.workers.interaction._signature.Signature",  # how a FunctionTool calls its function
)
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
    members = {key for base in ours if base is cls or base is not DittoError for key in vars(base)}
    for key in sorted(members):
        if key in PROTOCOL_METHODS or (not key.startswith("_") and key not in fields and key != "code"):
            method = getattr(cls, key)
            yield describe_function(f"{name}.{key}", method) if inspect.isroutine(method) else f"{name}.{key}"


def python_api():
    seen = {}
    for package in packages():
        for key in sorted(package.__all__):
            name, value = f"{package.__name__}.{key}", getattr(package, key)
            ours = is_ours(value)
            if ours and seen.setdefault(id(value), name) != name:
                yield f"{name} is {seen[id(value)]}"
            elif package.__name__ == PROVISIONAL:
                yield name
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


async def chat_routes():
    """Ask the app for each path that can be made of the words in its source, and give those that it knows."""
    tree = ast.parse(inspect.getsource(inspect.getmodule(chat.create_chat_app)))
    constants = {str(node.value) for node in ast.walk(tree) if isinstance(node, ast.Constant)}
    words = sorted(word for word in constants if re.fullmatch(r"[a-z][a-z.-]*", word))
    routes, paths = [], ["/", *(f"/{word}" for word in words), *(f"/{word}/ID" for word in words)]
    async with SqliteCheckpointStore(":memory:") as store:
        app = httpx.ASGITransport(chat.create_chat_app(Agent(ScriptedProvider()), store=store))
        async with httpx.AsyncClient(transport=app, base_url="http://localhost") as client:
            for path in paths:
                for method in "GET", "POST", "PUT", "PATCH", "DELETE":
                    reply = await client.request(method, path, json={})
                    if reply.status_code != 405 and "no such route" not in reply.text:
                        routes.append(f"chat route {method} {path}")
                        if method == "GET" and path.endswith("/ID"):
                            paths += [f"{path}/{word}" for word in words]
    return routes


def annotated(name, value):
    """Give a public function, or a public class and the methods of it that a user calls."""
    yield name, value
    if inspect.isclass(value):
        for key, member in inspect.getmembers_static(value):
            function = getattr(member, "fget", getattr(member, "__func__", member))
            called = key in PROTOCOL_METHODS or (key == "__init__" and name not in MADE_BY_US)
            if inspect.isfunction(function) and is_ours(function) and (called or not key.startswith("_")):
                yield f"{name}.{key}", function


def is_ours(value):
    return getattr(value, "__module__", "").startswith("ditto_trio.")


def classes_in(hint):
    if inspect.isclass(outer := typing.get_origin(hint) or hint):
        yield outer
    for inner in hint if isinstance(hint, list) else typing.get_args(hint):
        yield from classes_in(inner)


def unexported_types():
    exported = [(name, getattr(each, name), each.__name__) for each in packages() for name in each.__all__]
    known = {id(value) for _, value, _ in exported}
    for name, value, package in exported:
        if (
            package != PROVISIONAL
            and is_ours(value)
            and (inspect.isclass(value) or inspect.isfunction(value))
        ):
            for place, thing in annotated(name, value):
                lazy = None if inspect.isclass(thing) else LOADED_LATE
                hints = typing.get_type_hints(thing, localns=lazy)
                for cls in classes_in([hint for key, hint in hints.items() if not key.startswith("_")]):
                    if is_ours(cls) and id(cls) not in known:
                        yield place, f"{cls.__module__}.{cls.__name__}"


def public_api():
    routes = [f"route {method} {path}" for path, method in _METHODS.items()]
    routes += anyio.run(chat_routes)
    return [*python_api(), *command_line(build_parser()), *routes, *stored_formats()]


def test_the_public_api_is_the_snapshot():
    assert public_api() == SNAPSHOT.read_text("utf-8").splitlines()


def test_every_type_in_a_public_signature_is_exported():
    found = set(unexported_types())
    assert {(place, name) for place, name in found if not name.startswith(UNNAMED)} == set()
    assert [excuse for excuse in UNNAMED if not any(name.startswith(excuse) for _, name in found)] == []


def test_every_public_class_and_function_has_a_docstring():
    values = [getattr(package, name) for package in packages() for name in package.__all__]
    defined = [value for value in values if inspect.isclass(value) or inspect.isfunction(value)]
    assert [
        value for value in defined if (value.__doc__ or f"{value.__name__}(").startswith(f"{value.__name__}(")
    ] == []


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{line}\n" for line in public_api()), "utf-8")
