"""Settings as YAML."""

import os
import re
from pathlib import Path
from typing import Any

import yaml

from mbrl_il.errors import InputError
from mbrl_il.runs import layout
from mbrl_il.runs.imports import path_of
from mbrl_il.runs.settings import SLOTS, UNWRITTEN, Settings

_CHANGEABLE = (
    "env",
    "kwargs",
    "steps",
    "eval_episodes",
    "eval_every",
    "threads",
    "device",
    "group",
    "wandb",
    "certificate",
)


class _Loader(yaml.SafeLoader):
    """Reads 1e-3 as a number, as YAML 1.2 does."""


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?[0-9]+\.?[0-9]*[eE][-+]?[0-9]+$"), None
)


def parse(text: str, source: str) -> Any:
    """A YAML or JSON value. `source` names it in an error."""
    try:
        return yaml.load(text, _Loader)
    except yaml.YAMLError as error:
        raise InputError(f"{source} is not valid YAML or JSON: {error}") from None


def read_config(path: str | Path) -> dict[str, Any]:
    try:
        config = parse(Path(path).read_text(encoding="utf-8-sig"), str(path))
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot read {path}: {error}") from None
    if not isinstance(config, dict) or not all(isinstance(name, str) for name in config):
        raise InputError(f"{path} must hold a mapping of option names to values.")
    return config


def override(config: dict[str, Any], key: str, value: Any) -> dict[str, Any]:
    """`config` with one option set. `planner.horizon` sets an option of the planner."""
    name, _, rest = key.partition(".")
    if not rest:
        return config | {name: value}
    inner = config.get(name)
    if name not in SLOTS:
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


def resumed_config(folder: Path, changes: dict[str, Any]) -> dict[str, Any]:
    """A run's config, with the changes that leave its data and checkpoint valid."""
    config = read_config(folder / layout.CONFIG)
    if (folder / layout.TRANSITIONS).exists() and _is_unwritten(config.get("logs")):
        config["logs"] = layout.TRANSITIONS
    changed = expanded(config, changes)
    for name, value in changed.items():
        if name in SLOTS and isinstance(value, dict) and isinstance(config.get(name), dict):
            value = changed[name] = {"class_path": config[name].get("class_path")} | value
            if value["class_path"] is None:
                del value["class_path"]
        fixed = name in config and name not in _CHANGEABLE and not _is_unwritten(config[name])
        if fixed and _written(name, value) != config[name]:
            raise InputError(
                f"A resumed run keeps its {name} ({config[name]!r}). Start a new run with "
                f"logs=mbrl_il.load({str(folder)!r}).data to change it and keep the data."
            )
    return changed


def _is_unwritten(value: Any) -> bool:
    return isinstance(value, dict) and UNWRITTEN in value


def as_config(settings: Settings) -> dict[str, Any]:
    """Plain data, from which `train` makes the same run unless it holds `UNWRITTEN`."""
    return {name: _written(name, value) for name, value in settings.options().items()}


def _written(name: str, value: Any) -> Any:
    try:
        return _plain(value, named=name in (*SLOTS, "env", "simulator", "reward", "terminated"))
    except TypeError:
        return {UNWRITTEN: getattr(value, "__qualname__", type(value).__qualname__)}


def config_text(settings: Settings) -> str:
    return yaml.safe_dump(as_config(settings), sort_keys=False, allow_unicode=True)


def _plain(value: Any, *, named: bool = False) -> Any:
    """`named` says whether an import path here would be read back as the thing itself."""
    if value is None or type(value) in (bool, int, float, str):
        return value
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
