"""Every transition of a run, on disk as soon as it exists.

The file is a padded header, then one block a row. The header is a line of JSON, which lists the
blocks' fields, and a line with its CRC-32. Each block ends with a CRC-32 of its bytes and its
place, so damage costs only the rows that it touches.
"""

import io
import itertools
import json
import os
import threading
import zlib
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mbrl_il.data import SCALAR_COLUMNS, Transitions
from mbrl_il.errors import InputError, StorageError
from mbrl_il.files import write_atomically, writing
from mbrl_il.problem import Problem
from mbrl_il.storage import format1
from mbrl_il.storage.archive import FORMAT, check_format

FIELDS = {
    "transition": "<f4",  # as `Transitions.to_matrix` lays it out
    "episode": "<i4",  # counted from 0; -1 where the row's place in an episode is unknown
    "logged": "u1",  # whether it came from logs
    "set_aside": "u1",  # whether it holds a wild reading
    # These are there only in a journal that has been given a width or a value for them.
    "wished": "<f4",  # the action that the policy asked for, beside the one that was sent
    "crossed": "u1",  # one for each limit
    "action_mask": "u1",  # of the observation; all 0 where it is not known
}
_PAGE, _ROOM = 4096, 200  # the header is whole pages, with room for its counts to grow
_STEP = SCALAR_COLUMNS.index("step") - len(SCALAR_COLUMNS)


@dataclass(frozen=True)
class Contents:
    """What `Journal.read` found."""

    rows: Transitions  # the sound ones; `notes` has their other fields
    logged: int  # how many of them, from the first, came from logs
    lost_steps: int  # real steps that were taken and are gone, now or earlier
    intact: int  # the rows before the first that was lost just now
    damage: str  # a sentence about that, or nothing


class Journal:
    """Appends rows without a buffer, so that a killed process loses none."""

    def __init__(self, path: Path, problem: Problem, widths: dict[str, int] | None = None) -> None:
        self.path, self.problem = path, problem
        obs = problem.observations.names
        columns = [*obs, *problem.actions.names, *(f"next_{n}" for n in obs), *SCALAR_COLUMNS]
        fields = {"transition": len(columns), "episode": 1, "logged": 1, "set_aside": 1}
        self.header: dict[str, Any] = {"format": FORMAT, "columns": columns}
        self.header |= {"fields": fields | (widths or {}), "rows": 0, "logged": 0, "lost": 0}
        self.header["env"] = 0  # the fingerprint of its table, if it has one
        self._reopening = threading.Lock()  # `sync` runs on another thread
        self._lay_out()

    def create(self, logs: Transitions | None, env: int) -> None:
        self.header["env"] = env
        masks = logs.action_mask if logs else None
        if masks is not None:
            self._lay_out(action_mask=masks.shape[1])
        blocks = self._blocks(logs.to_matrix().numpy(force=True)) if logs else self._blocks()
        blocks["logged"] = 1
        if masks is not None:
            blocks["action_mask"] = masks.numpy(force=True)
        self._write(blocks)

    def read(self, expected: int = 0) -> Contents:
        """`expected` is how many steps, logged and real, the run's other files know of."""
        content = self.path.read_bytes() if self.path.exists() else b""
        sound_header = self._read_header(content)
        if not sound_header and self.problem.actions.finite:
            self._guess_masks(content)
        header = self.header
        self._episodes = 0
        if header["format"] == 1:
            blocks = self._blocks(format1.journal_rows(header, content))
            blocks["logged"][: header["logged"]], sound = 1, np.ones(len(blocks), bool)
        else:
            blocks, sound = self._parse(content)
        count = max(len(blocks), header["rows"], expected - header["lost"])
        lost = np.flatnonzero(~np.pad(sound, (0, count - len(blocks))))
        self._sound = blocks = blocks if sound.all() else blocks[sound]
        logged = int(blocks["logged"].sum())
        header["lost"] += int((lost >= max(header["logged"], logged)).sum())
        damage = ""
        if len(lost):
            what = "damaged or cut short" if self.path.exists() else "missing"
            damage = f"{self.path} is {what}: {len(lost):,} of its {count:,} rows are lost "
            damage += f"({_spans(lost)})."
        elif content and not sound_header:
            damage = f"The header of {self.path} is damaged. No row is known to be lost."
        self._stale = bool(damage) or header["format"] != FORMAT
        intact = int(lost[0]) if len(lost) else count
        return Contents(self._transitions(blocks), logged, header["lost"], intact, damage)

    def require_env(self, env: int) -> None:
        """Refuse an env whose table differs from the one behind the rows that `read` gave."""
        if env and self.header["env"] not in (0, env):
            raise InputError(
                "The env's transition table is not the one that this run began with. An env that "
                "draws its map at random must be given that map, or the same instance."
            )

    def open(self) -> None:
        """Start to append after the rows that `read` gave. The file then holds only those."""
        if self._stale:
            self._write(self._sound)
        self.rows, self._episodes = len(self._sound), self._sound["episode"].max(initial=-1) + 1
        del self._sound
        self.open_at_end()

    def append(self, matrix: np.ndarray, **fields: np.ndarray) -> None:
        """`fields` are [rows, width]. One that the file lacks is added, as 0 in earlier rows."""
        for name in fields.keys() - self.header["fields"].keys() if fields else ():
            self._add_field(name, np.shape(fields[name])[1])
        if len(matrix) == 1 and not fields:  # once a step, where NumPy's overhead would show
            step = matrix.item(_STEP)
            self._episodes += step == 0
            episode = int(self._episodes if step >= 0 else 0) - 1
            body = matrix.astype("<f4").tobytes() + episode.to_bytes(4, "little", signed=True)
            body = body.ljust(self._dtype.itemsize - 4, b"\0")
            self._put(body + zlib.crc32(body, self.rows + 1).to_bytes(4, "little"))
            self.rows += 1
            return
        blocks = self._blocks(matrix)
        for name, values in fields.items():
            blocks[name] = values
        self._put(self._sealed(blocks, self.rows))
        self.rows += len(blocks)

    def amend(self, first: int, field: str, values: np.ndarray) -> None:
        """Change a field of the rows from `first` on, such as the weights that a collector gave."""
        size, end = self._dtype.itemsize, self._file.tell()
        with writing(self.path), self.path.open("rb") as file:
            file.seek(self._start + first * size)
            blocks = np.frombuffer(file.read(len(values) * size), self._dtype).copy()
        if not np.array_equal(blocks[field], values):
            blocks[field] = values
            self._put(self._sealed(blocks, first), self._start + first * size, end)

    def lose(self, steps: int) -> None:
        """Note real steps that were taken, and gave no row."""
        self.header["lost"] += steps

    def count(self) -> None:
        """Note in the header how many rows there are, so that a cut shows."""
        self._put(self._header_bytes(self.rows), 0, self._file.tell())

    def sync(self) -> None:
        with writing(self.path), self._reopening:
            os.fsync(self._file.fileno())

    def close(self) -> None:
        with self._file, suppress(StorageError):
            self.count()

    def open_at_end(self) -> None:
        with writing(self.path):
            self._file = self.path.open("r+b", buffering=0)
            self._file.seek(self._start + self.rows * self._dtype.itemsize)

    def _add_field(self, name: str, width: int) -> None:
        """Whether an env gives masks shows only once it runs."""
        old, _ = self._parse(self.path.read_bytes())
        fields, episodes = self.header["fields"], self._episodes
        with self._reopening:
            self._file.close()
            try:
                self._lay_out(**{name: width})
                blocks = np.zeros(self.rows, self._dtype)
                for field in fields:
                    blocks[field] = old[field][: self.rows]
                self._write(blocks)
                fields = self.header["fields"]
            finally:  # if the disk was full, the old file stands
                self.header["fields"] = fields
                self._lay_out()
                self._episodes = episodes
                self.open_at_end()

    def _guess_masks(self, content: bytes) -> None:
        """Without a header, only the checksums tell whether the rows hold masks."""
        fields, sound = self.header["fields"], self._parse(content)[1].sum()
        self._lay_out(action_mask=sum(self.problem.actions.sizes))
        if self._parse(content)[1].sum() <= sound:
            self.header["fields"] = fields
            self._lay_out()

    def _parse(self, content: bytes) -> tuple[np.ndarray, np.ndarray]:
        """The whole blocks, and whether each is sound."""
        whole = max(len(content) - self._start, 0) // self._dtype.itemsize
        blocks = np.frombuffer(content, self._dtype, whole, min(self._start, len(content)))
        return blocks, blocks["crc"] == self._checksums(blocks, 0)

    def _read_header(self, content: bytes) -> bool:
        """Where it is damaged, the usual fields are assumed, and the rows' checksums confirm it."""
        try:
            file = io.BytesIO(content)
            header = json.loads(line := file.readline().rstrip())
            checked = header["format"] != 1 or "fields" in header
            if checked and int(file.readline()) != zlib.crc32(line):
                return False
        except (ValueError, LookupError, TypeError):
            return False
        check_format(header["format"], self.path)
        if header["columns"] != self.header["columns"]:
            raise InputError(f"{self.path} holds steps of an env with other spaces.")
        self.header |= header
        self._lay_out()
        return True

    def _lay_out(self, **widths: int) -> None:
        self.header["fields"] = self.header["fields"] | widths
        fields = [(name, FIELDS[name], (width,)) for name, width in self.header["fields"].items()]
        self._dtype, self._episodes = np.dtype([*fields, ("crc", "<u4")]), 0
        named = json.dumps([self.header["columns"], self.header["fields"]])
        self._start = -(-(len(named) + _ROOM) // _PAGE) * _PAGE

    def _blocks(self, matrix: np.ndarray | None = None) -> np.ndarray:
        blocks = np.zeros(0 if matrix is None else len(matrix), self._dtype)
        if matrix is not None and len(matrix):
            begun = self._episodes + np.cumsum(matrix[:, _STEP] == 0)
            blocks["transition"], self._episodes = matrix, begun[-1]
            blocks["episode"][:, 0] = np.where(matrix[:, _STEP] < 0, 0, begun) - 1
        return blocks

    def _transitions(self, blocks: np.ndarray) -> Transitions:
        device, width = self.problem.device, self.problem.observations.width
        fields = {
            name: torch.from_numpy(blocks[name].copy()).to(device) for name in self.header["fields"]
        }
        rows = Transitions.from_matrix(fields.pop("transition"), width)
        if "action_mask" in fields:
            rows = replace(rows, action_mask=fields.pop("action_mask") > 0)
        return rows.noted(**fields)

    def _checksums(self, blocks: np.ndarray, first: int) -> np.ndarray:
        bodies = blocks.view([("body", f"V{self._dtype.itemsize - 4}"), ("crc", "<u4")])["body"]
        checksums = map(zlib.crc32, bodies.tolist(), itertools.count(first + 1))
        return np.fromiter(checksums, np.uint32, len(blocks))

    def _sealed(self, blocks: np.ndarray, first: int) -> bytes:
        blocks["crc"] = self._checksums(blocks, first)
        return blocks.tobytes()

    def _header_bytes(self, rows: int) -> bytes:
        line = json.dumps(self.header | {"format": FORMAT, "rows": rows}).encode()
        return (b"%s\n%d\n" % (line, zlib.crc32(line))).ljust(self._start)

    def _write(self, blocks: np.ndarray) -> None:
        self.header["logged"] = int(blocks["logged"].sum())
        write_atomically(
            self.path, self._header_bytes(len(blocks)) + self._sealed(blocks.copy(), 0)
        )

    def _put(self, content: bytes, at: int | None = None, back: int = 0) -> None:
        unwritten = memoryview(content)
        with writing(self.path):
            if at is not None:
                self._file.seek(at)
            while unwritten:
                unwritten = unwritten[self._file.write(unwritten) :]
            if at is not None:
                self._file.seek(back)


def _spans(rows: np.ndarray) -> str:
    runs = np.split(rows + 1, np.flatnonzero(np.diff(rows) > 1) + 1)
    named = [f"{run[0]} to {run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs[:5]]
    return ", ".join(named) + (", and more" if len(runs) > 5 else "")
