"""Import paths such as `my_module.MyLearner`, in both directions."""

import pkgutil
import sys
from typing import Any

from mbrl_il.errors import InputError, MbrlError


def import_path(path: str) -> Any:
    """The object named by `module.name` or `module:name`."""
    try:
        return pkgutil.resolve_name(path)
    except MbrlError:
        raise
    except Exception as error:
        raise InputError(f"Cannot import {path!r}. {type(error).__name__}: {error}") from error


def path_of(target: Any) -> str | None:
    """The import path of a class or function, or None if it has none."""
    module, name = getattr(target, "__module__", ""), getattr(target, "__qualname__", "")
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    return f"{module}.{name}" if found is target else None
