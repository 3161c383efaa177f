"""What a report knows of one run."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from mbrl_il.config import layout
from mbrl_il.config.secrets import hidden_values, redacted, redacted_label
from mbrl_il.config.settings import LOGGED_SYSTEM, UNWRITTEN
from mbrl_il.config.text import read_config
from mbrl_il.metrics import Row, read_rows


@dataclass(frozen=True)
class Record:
    folder: Path
    config: dict[str, Any]  # redacted, since pages are passed around
    rows: list[Row]

    @staticmethod
    def read(folder: Path) -> "Record":
        rows = read_rows(folder / layout.METRICS)
        return Record(folder, redacted(read_config(folder / layout.CONFIG)), rows)

    def name(self, root: str | Path) -> str:
        """The folder's path below `root`. A sweep names folders after their options."""
        path = self.folder.resolve().relative_to(root)
        secretive = hidden_values(self.config)
        return str(Path(*map(redacted_label, path.parts)) if secretive else path)

    @property
    def env(self) -> str:
        if self.config.get("env") == LOGGED_SYSTEM:  # its kwargs repeat the options of the log
            return f"The log {_text(self.config.get('logs'))}"
        kwargs = self.config.get("kwargs")
        return f"{_text(self.config.get('env'))} {_text(kwargs) if kwargs else ''}".strip()

    @cached_property
    def options(self) -> dict[str, str]:
        """Those that are set, by dotted name. A component's own entry is its name alone."""
        return dict(_dotted(self.config))

    def column(self, key: str) -> np.ndarray:
        """One number a row; NaN where the row has none."""
        return np.array([row.get(key) for row in self.rows], dtype=float)

    def known(self, key: str) -> np.ndarray:
        column = self.column(key)
        return column[np.isfinite(column)]


def _dotted(options: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, option in options.items():
        if isinstance(option, dict) and {"class_path", "init_args"} & option.keys():
            yield f"{prefix}{name}", _text(option.get("class_path", "default"))
            yield from _dotted(option.get("init_args") or {}, f"{prefix}{name}.")
        elif option is not None:
            yield f"{prefix}{name}", _text(option)


def _text(option: Any) -> str:
    if isinstance(option, dict) and UNWRITTEN in option:
        return str(option[UNWRITTEN])
    if isinstance(option, str):
        return option
    return json.dumps(option, ensure_ascii=False, default=str)
