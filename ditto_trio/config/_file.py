"""Reading `ditto.yaml`. It is imported only when there is a file, because it loads PyYAML.

PyYAML parses, and the nodes are read here: they know their lines, still hold duplicate keys, and have not yet
been given YAML 1.1's meanings (`no` as false, `010` as 8, `1e3` as text).
"""

import difflib
import math
import os
import re
from collections.abc import Iterator
from types import MappingProxyType
from typing import Any, NoReturn, TypeVar

import yaml

from ditto_trio._support.rules import OBJECT, Rule, Section, settings_of
from ditto_trio._support.settings import File, Provider, Shared
from ditto_trio.contracts import ConfigError

S = TypeVar("S", bound=Section)

MAX_BYTES = 128 * 1024
MAX_VALUES = 20_000

_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False, ".inf": math.inf}
_INTEGER = re.compile(r"[-+]?\d{1,30}(_\d{3}){0,9}")
_DECIMAL = re.compile(r"[-+]?(\d{1,30}(\.\d*)?|\.\d+)(e[-+]?\d{1,2})?")
_CREDENTIAL = re.compile(r"(x-)?api[-_]?key|(access[-_]?)?token|secret|password|authorization", re.I)
_ENVIRONMENT_ONLY = {
    "kind": "DITTO_SHARED_PROVIDER_<NAME>_KIND",
    "baseUrl": "DITTO_SHARED_PROVIDER_<NAME>_BASE_URL",
    "model": "DITTO_WORKER_INFER_MODEL",
    "workspace": "DITTO_RUNTIME_WORKSPACE",
} | {k: f"DITTO_SHARED_SANDBOX_ALLOW_{k.upper()}" for k in ("read", "write", "execute", "tools", "network")}


def read_file(path: str | os.PathLike[str]) -> File:
    """Give the file's settings over the defaults."""
    name = os.fspath(path)
    try:
        with open(name, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read the configuration file {name}: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{name} is over {MAX_BYTES // 1024} KiB. Is it the configuration file?")
    # PyYAML's errors are not chained: they quote the line, which may hold a secret.
    try:
        root = yaml.compose(data, yaml.BaseLoader)
        return File() if root is None else _Reader(name).section(root, File(), "")
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = ", ".join(filter(None, [error.context, error.problem]))
        advice = " Use spaces, not tabs." if r"'\t'" in problem else ""
        if "\N{NO-BREAK SPACE}".encode() in data:
            advice += " The file holds no-break spaces, as pasted text may. Replace them with plain ones."
        raise ConfigError(f"{name}, line {line}: not valid YAML: {problem}.{advice}") from None
    except (ValueError, OverflowError):
        raise ConfigError(f"{name} holds a \\U escape that names no character. Use single quotes.") from None
    except yaml.YAMLError:
        raise ConfigError(f"{name} is not plain UTF-8 text. Save it as UTF-8.") from None
    except RecursionError:
        raise ConfigError(f"{name} is nested too deeply, or an alias refers to itself.") from None


class _Reader:
    def __init__(self, name: str) -> None:
        self._name = name
        self._values_left = MAX_VALUES

    def section(self, node: yaml.Node, defaults: S, path: str) -> S:
        fields = {setting.key: (name, setting.rule) for name, setting in settings_of(type(defaults)).items()}
        values = dict(vars(defaults))
        for key, child in self._entries(node, path):
            where = f"{path}.{key.value}".lstrip(".")
            if key.value not in fields:
                self._refuse(key, f"{where} is not a setting. {_advice(path, key.value)}")
            name, rule = fields[key.value]
            if isinstance(defaults, Shared):
                values[name] = self._providers(child, where)
            elif not isinstance(rule, Rule):
                values[name] = self.section(child, values[name], where)
            elif (value := self._value(child, where)) is not None:
                values[name] = self._checked(child, where, rule, value)
        return type(defaults)(**values)

    def _providers(self, node: yaml.Node, path: str) -> MappingProxyType[str, Provider]:
        entries = self._entries(node, path)
        return MappingProxyType(
            {k.value: self.section(v, Provider(), f"{path}.{k.value}") for k, v in entries}
        )

    def _checked(self, node: yaml.Node, path: str, rule: Rule, value: Any) -> Any:
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if rule.accepts(value):
            return rule.convert(value)
        if isinstance(node, yaml.MappingNode) and node.value and rule is not OBJECT:
            inner = node.value[0][0].value
            advice = f", but {path}.{inner} is nested under it. {_advice(path, str(inner))}"
        elif isinstance(value, str) and value.startswith("$"):
            advice = ". Variables are not expanded in this file."
        elif isinstance(node, yaml.ScalarNode) and rule.accepts(_scalar(node.value)):
            advice = ". Remove the quotes."
        else:
            advice = "."
        self._refuse(node, f"{path} must be {rule.expects}{advice}")

    def _entries(self, node: yaml.Node, path: str) -> Iterator[tuple[yaml.ScalarNode, yaml.Node]]:
        if not isinstance(node, yaml.MappingNode):
            if self._value(node, path) is None:
                return
            self._refuse(node, f"{path or 'the file'} must be a mapping: lines of the form `key: value`.")
        lines: dict[str, int] = {}
        for key, child in node.value:
            self._count(key)
            if not isinstance(key, yaml.ScalarNode) or key.value == "<<":
                self._refuse(key, "a key must be a plain name. In place of a merge, write the keys out.")
            where = f"{path}.{key.value}".lstrip(".")
            if key.value in lines:
                self._refuse(key, f"{where} is already set on line {lines[key.value]}. Keep one of the two.")
            # Deeper inside `options`, such a name is data: a property of a JSON Schema, say.
            if _CREDENTIAL.fullmatch(key.value) and ".options." not in path.removesuffix(".headers"):
                self._refuse(
                    key,
                    f"{where} is a credential, and those stay out of this file. "
                    "A provider's key goes in DITTO_SHARED_PROVIDER_<NAME>_API_KEY.",
                )
            lines[key.value] = key.start_mark.line + 1
            yield key, child

    def _value(self, node: yaml.Node, path: str) -> Any:
        self._count(node)
        if isinstance(node, yaml.MappingNode):
            return {k.value: self._value(v, f"{path}.{k.value}") for k, v in self._entries(node, path)}
        if isinstance(node, yaml.SequenceNode):
            return [self._value(item, path) for item in node.value]
        assert isinstance(node, yaml.ScalarNode)
        return node.value if node.style else _scalar(node.value)

    def _count(self, node: yaml.Node) -> None:
        self._values_left -= 1
        if self._values_left < 0:
            self._refuse(node, f"with its aliases expanded, the file holds over {MAX_VALUES} values.")

    def _refuse(self, node: yaml.Node, problem: str) -> NoReturn:
        raise ConfigError(f"{self._name}, line {node.start_mark.line + 1}: {problem}")


def _scalar(text: str) -> Any:
    lower = text.lower()
    if _INTEGER.fullmatch(lower):
        return int(lower)
    return float(lower) if _DECIMAL.fullmatch(lower) else _WORDS.get(lower, text)


def _known_paths(section: type[Section], path: str) -> Iterator[tuple[str, str]]:
    for _, rule, key in settings_of(section).values():
        yield path, key
        if section is Shared:
            yield from _known_paths(Provider, f"{path}.{key}.<name>")
        elif not isinstance(rule, Rule):
            yield from _known_paths(rule, f"{path}.{key}".lstrip("."))


def _advice(parent: str, key: str) -> str:
    """Name the setting that was probably meant: the likest key, and of those the nearest."""
    if key in _ENVIRONMENT_ONLY:
        return f"Set it in the environment, as {_ENVIRONMENT_ONLY[key]}."

    def likeness(first: str, second: str) -> float:
        return difflib.SequenceMatcher(None, first[:100].lower(), second.lower()).ratio()

    parent = re.sub(r"^shared\.providers\.[^.]+", "shared.providers.<name>", parent)
    known = list(_known_paths(File, ""))
    last = key.rpartition(".")[2]
    home, best = max(known, key=lambda k: likeness(last, k[1]) + likeness(parent, k[0]) / 4)
    if likeness(last, best) >= 0.7:
        return f"Did you mean {f'{home}.{best}'.lstrip('.')}?"
    siblings = [name for home, name in known if home == parent]
    return f"The keys here are {', '.join(siblings)}." if siblings else "Remove it."
