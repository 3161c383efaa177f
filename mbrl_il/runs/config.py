"""Settings as YAML."""

import re
from pathlib import Path
from typing import Any

import yaml

from mbrl_il.errors import InputError
from mbrl_il.runs.settings import SLOTS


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
