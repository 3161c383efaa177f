"""Import paths such as `my_module.MyLearner`, in both directions."""

import pkgutil
import sys
from contextlib import suppress
from typing import Any

from mbrl_il.errors import InputError, MbrlError
from mbrl_il.runs.settings import SLOTS


def import_path(path: str) -> Any:
    """The object named by `module.name` or `module:name`."""
    try:
        return pkgutil.resolve_name(path)
    except MbrlError:
        raise
    except Exception as error:
        raise InputError(f"Cannot import {path!r}. {type(error).__name__}: {error}") from error


def import_components(config: Any, *, named: bool = False) -> None:
    """Import the user's components that a config names, so that `load` finds their classes."""
    if named and isinstance(config, str) and ("." in config or ":" in config):
        with suppress(InputError):  # `load` says so if the policy needs this one
            import_path(config)
    elif isinstance(config, dict):
        for key, option in config.items():
            import_components(option, named=key in (*SLOTS, "class_path"))


def path_of(target: Any) -> str | None:
    """The import path of a class or function, or None if it has none."""
    module, name = getattr(target, "__module__", ""), getattr(target, "__qualname__", "")
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    return f"{module}.{name}" if found is target else None
