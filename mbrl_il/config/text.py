"""Settings as YAML."""

import numbers
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from mbrl_il.config import layout, yaml_text
from mbrl_il.config.settings import SLOTS, UNWRITTEN, Settings
from mbrl_il.errors import InputError
from mbrl_il.imports import import_path, path_of

_NAMED = (*SLOTS, "env", "simulator", "reward", "terminated", "baseline", "limits")


def parse(text: str, source: str) -> Any:
    """A YAML or JSON value. `source` names it in an error."""
    return yaml_text.load(text, source)


def read_config(path: str | Path) -> dict[str, Any]:
    path = Path(path)
    try:
        with path.open("rb") as file:
            content = file.read(yaml_text.MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error}") from None
    stored = path.name == layout.CONFIG and path.with_name(layout.METRICS).exists()
    config = yaml_text.load(content, str(path), stored=stored)
    if not isinstance(config, dict) or not all(isinstance(name, str) for name in config):
        raise InputError(f"{path} must hold a mapping of option names to values.")
    return config


def override(config: dict[str, Any], key: str, value: Any) -> dict[str, Any]:
    """`config` with one option set. `planner.horizon` sets an option of the planner."""
    name, _, rest = key.partition(".")
    if not rest:
        return config | {name: value}
    inner = config.get(name)
    if name not in (*SLOTS, "baseline"):
        return config | {name: override(inner if isinstance(inner, dict) else {}, rest, value)}
    spec = inner if isinstance(inner, dict) else {} if inner is None else {"class_path": inner}
    if not rest.startswith(("init_args", "class_path")):
        rest = f"init_args.{rest}"
    return config | {name: override(spec, rest, value)}


def expanded(config: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    """`config` with all of `options` set, a component's name before its own options."""
    for key in sorted(options):
        config = override(config, key, options[key])
    return config


def as_config(settings: Settings) -> dict[str, Any]:
    """Plain data, from which `train` makes the same run unless it holds `UNWRITTEN`."""
    return {name: written(name, value) for name, value in settings.options().items()}


def written(name: str, value: Any) -> Any:
    with suppress(TypeError):
        plain = _plain(value, named=name in _NAMED)
        if _fits(plain):
            return plain
    return {UNWRITTEN: getattr(value, "__qualname__", type(value).__qualname__)}


def config_text(settings: Settings) -> str:
    return yaml_text.dump(as_config(settings))


def _fits(plain: Any) -> bool:
    """Whether a config that holds `plain` beside its other options can be read again."""
    return (
        _count(plain) < 0.9 * yaml_text.MOST_VALUES and len(ascii(plain)) < yaml_text.MOST_BYTES / 2
    )


def _count(plain: Any) -> int:
    parts = [*plain, *plain.values()] if isinstance(plain, dict) else plain
    return 1 + sum(map(_count, parts)) if isinstance(parts, list) else 1


def _plain(value: Any, *, named: bool = False) -> Any:
    """`named` says whether an import path here would be read back as the thing itself."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, numbers.Real):  # NumPy's
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, dict):
        components = (*SLOTS, "class_path")
        return {_plain(key): _plain(value[key], named=key in components) for key in value}
    if named and (path := path_of(value)):
        return path
    raise TypeError(value)


def import_components(config: dict[str, Any]) -> None:
    """Import the user's components that a config names, so that `load` finds their classes."""
    for slot in SLOTS:
        _import_named(config.get(slot), named=True)


def _import_named(option: Any, *, named: bool) -> None:
    if named and isinstance(option, str) and ("." in option or ":" in option):
        with suppress(InputError):  # `load` says so if the policy needs this one
            import_path(option)
    elif isinstance(option, dict):
        for key, part in option.items():
            _import_named(part, named=key in (*SLOTS, "class_path"))
