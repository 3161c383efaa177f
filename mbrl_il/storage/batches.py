"""The logs that a run has been told, and how often it has been asked.

A log is written here, whole or not at all, before its new rows go to the journal. So a kill leaves
either no trace of it, or all that is needed to finish.
"""

import warnings
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from mbrl_il.config import layout
from mbrl_il.data import Transitions
from mbrl_il.errors import StorageError
from mbrl_il.files import write_atomically, writing
from mbrl_il.problem import Problem
from mbrl_il.storage.archive import pack, unpack

_ASKS = "asks"
_LONG = 100  # rows; a shorter log is known again only by its own copy


@dataclass(frozen=True)
class Told:
    name: str | None  # of the file
    rows: Transitions  # none, once a later log begins with them all
    new: np.ndarray  # whether each row was new: [rows]
    before: int  # the run's real steps before these

    @property
    def after(self) -> int:
        return self.before + int(self.new.sum())

    def beyond(self, steps: int) -> Transitions:
        """The new rows that a run with this many real steps lacks."""
        if steps >= self.after:
            return self.rows[:0]
        return self.rows[torch.from_numpy(self.new)][max(steps - self.before, 0) :]


class Batches:
    """`folder` is the run's, or None to keep everything in memory."""

    def __init__(self, folder: Path | None, problem: Problem) -> None:
        self._path, self._asks = folder and folder / layout.BATCHES, 0
        files = sorted(self._path.glob("[0-9]*.safetensors")) if self._path else []
        self.told = [told for file in files if (told := _read(file, problem))]

    def add(self, told: Told) -> None:
        """A long log that has grown is kept only once. The journal must hold all earlier ones."""
        self._save(told)
        for place, earlier in enumerate(self.told):
            start = told.rows[: len(earlier.rows)].to_matrix()
            if len(earlier.rows) >= _LONG and start.equal(earlier.rows.to_matrix()):
                self.told[place] = replace(earlier, rows=earlier.rows[:0])
                self._save(self.told[place])
        self.told.append(told)

    def count_ask(self) -> int:
        """A number that no earlier ask of this run has had."""
        if self._path and (self._path / _ASKS).is_file():
            self._asks = int.from_bytes((self._path / _ASKS).read_bytes()[:4])
        self._asks += 1
        self._write(_ASKS, self._asks.to_bytes(4))
        return self._asks

    def _save(self, told: Told) -> None:
        arrays = {"rows": told.rows.to_matrix().numpy(force=True), "new": told.new}
        if told.rows.action_mask is not None:
            arrays["action_mask"] = told.rows.action_mask.numpy(force=True)
        manifest = {"name": told.name, "before": told.before}
        self._write(f"{told.before:012}.safetensors", pack(manifest, arrays))

    def _write(self, name: str, content: bytes) -> None:
        if self._path:
            with writing(self._path):
                self._path.mkdir(exist_ok=True)
            write_atomically(self._path / name, content)


def _read(file: Path, problem: Problem) -> Told | None:
    try:
        manifest, arrays, _ = unpack(file)
    except StorageError as error:
        warnings.warn(f"{error} If that log is told again, it may count twice.", stacklevel=2)
        return None
    tensors = {name: torch.from_numpy(each).to(problem.device) for name, each in arrays.items()}
    rows = Transitions.from_matrix(tensors["rows"], problem.observations.width)
    rows = replace(rows, action_mask=tensors.get("action_mask"))
    return Told(manifest["name"], rows, arrays["new"], manifest["before"])
