"""Finding what a command's `module:attribute` names."""

import importlib
import os
import sys
from typing import Any

from ditto_trio.contracts import ConfigError


def find(target: str, like: str = "app:workers") -> Any:
    """Import the module, from the current folder or installed, and give the attribute."""
    module_name, _, attribute = target.partition(":")
    if not attribute or not all(map(str.isidentifier, module_name.split("."))) or module_name.endswith(".py"):
        raise ConfigError(f"Name it as module:attribute, like {like}, not {target!r}.")
    sys.path.insert(0, os.getcwd())
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):  # the module's own import: show where
            raise
        raise ConfigError(f"There is no module {module_name!r} in {os.getcwd()} or installed.") from None
    if not hasattr(module, attribute):
        raise ConfigError(f"The module {module_name!r} has no attribute {attribute!r}.")
    return getattr(module, attribute)
