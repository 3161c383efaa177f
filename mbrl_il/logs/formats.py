"""The formats of a log, each read as a `Sheet`: named columns of numbers.

Those made of rows of cells, CSV and spreadsheets, are in rows.py.
"""

import glob
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
from gymnasium import Space

from mbrl_il.errors import InputError
from mbrl_il.problem import Problem

_OFFLINE = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
_SOURCE = "read_parquet(?, hive_partitioning = false)"
_SUFFIXES = {
    **dict.fromkeys([".csv", ".tsv", ".txt"], "csv"),
    **dict.fromkeys([".xlsx", ".xlsm", ".xls", ".ods"], "workbook"),
    ".parquet": "parquet",
    ".npz": "npz",
}


def format_of(path: Path) -> str:
    """csv, workbook, parquet, npz or minari. A Minari dataset is a folder."""
    if path.is_dir() or not path.suffix:
        return "minari"
    name = path.name.lower().replace(".csv.gz", ".csv")
    if (suffix := Path(name).suffix) not in _SUFFIXES:
        raise InputError(f"{path}: a log is a Minari folder or ends in {', '.join(_SUFFIXES)}.")
    return _SUFFIXES[suffix]


class Sheet(ABC):
    """A column of vectors appears as `name_0`, `name_1` and so on."""

    names: list[str]
    spaces: tuple[Space, Space] | None = None  # where the format records them
    words: Counter[str] = Counter()  # the text that `read` found in place of numbers

    @abstractmethod
    def read(self, names: Sequence[str]) -> list[np.ndarray]:
        """Columns of equal length, with NaN where a cell holds no number."""

    @abstractmethod
    def cell(self, name: str, row: int) -> str:
        """One cell as the file has it, for a message."""

    @abstractmethod
    def texts(self, names: Sequence[str]) -> np.ndarray:
        """For each row that `read` gave, the cells of these columns as one string."""

    def stamped_by(self, names: Sequence[str]) -> None:  # noqa: B027
        """Have `read` take a row that is cut short as empty, but for these columns."""

    def advice(self, text: str) -> str:
        """A sentence on why a cell was not read as a number, where that is not plain."""
        return ""


class ArraySheet(Sheet):
    """Arrays [N, ...] that are already in memory."""

    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        self.columns = {}
        for name, array in arrays.items():
            if array.ndim == 1:
                self.columns[name] = array
            elif array.ndim > 1 and array.size:
                flat = array.reshape(len(array), -1)
                self.columns |= {f"{name}_{i}": column for i, column in enumerate(flat.T)}
        self.names = list(self.columns)

    def read(self, names: Sequence[str]) -> list[np.ndarray]:
        rows = len(self.columns[names[0]])
        for name in names:
            column = self.columns[name]
            if column.dtype.kind not in "biuf":
                raise InputError(f"column {name!r} holds {column.dtype}, not numbers.")
            if len(column) != rows:
                raise InputError(f"{name!r} has {len(column)} rows, and {names[0]!r} has {rows}.")
        return [self.columns[name] for name in names]

    def cell(self, name: str, row: int) -> str:
        return str(self.columns[name][row])

    def texts(self, names: Sequence[str]) -> np.ndarray:
        columns = (self.columns[name].astype(str).tolist() for name in names)
        return np.array([" ".join(cells) for cells in zip(*columns, strict=True)], object)


@contextmanager
def duckdb_connection(failure: str) -> Iterator[duckdb.DuckDBPyConnection]:
    try:
        with duckdb.connect(config={**_OFFLINE, "temp_directory": ""}) as database:
            database.execute("SET enable_progress_bar = false")
            yield database
    except duckdb.Error as error:
        raise InputError(failure) from error


class ParquetSheet(Sheet):
    _FAILURE = "it is not a Parquet file, or is damaged, or cannot be opened."

    def __init__(self, path: Path) -> None:
        self.path = glob.escape(str(path.resolve()))
        self.names = []
        self.cells: dict[str, str] = {}  # SQL for each column
        stored = {name for (name,) in self._rows("SELECT name FROM parquet_schema(?)")}
        for name, kind, *_ in self._rows(f"DESCRIBE SELECT * FROM {_SOURCE}"):
            column = '"' + name.replace('"', '""') + '"'
            if name not in stored:  # DuckDB ignores case, and numbers a `weight` after a `Weight`
                name = name.rpartition("_")[0] or name
            cells = {name: column}
            if kind.endswith("]"):
                [(width,)] = self._rows(f"SELECT max(len({column})) FROM {_SOURCE}")
                cells = {f"{name}_{i}": f"{column}[{i + 1}]" for i in range(width or 0)}
            self.names += cells
            self.cells |= cells

    def read(self, names: Sequence[str]) -> list[np.ndarray]:
        chosen = ", ".join(
            f"coalesce(TRY_CAST({self.cells[name]} AS FLOAT), 'NaN'::FLOAT) AS c{i}"
            for i, name in enumerate(names)
        )
        with duckdb_connection(self._FAILURE) as database:
            found = database.execute(f"SELECT {chosen} FROM {_SOURCE}", [self.path])
            return list(found.fetchnumpy().values())

    def cell(self, name: str, row: int) -> str:
        query = f"SELECT {self.cells[name]}::VARCHAR FROM {_SOURCE} LIMIT 1 OFFSET {row}"
        return self._rows(query)[0][0] or ""

    def texts(self, names: Sequence[str]) -> np.ndarray:
        cells = ", ".join(self.cells[name] for name in names)
        rows = self._rows(f"SELECT concat_ws(' ', {cells}) FROM {_SOURCE}")
        return np.array([text for (text,) in rows], object)

    def _rows(self, query: str) -> list[tuple]:
        with duckdb_connection(self._FAILURE) as database:
            return database.execute(query, [self.path]).fetchall()


def import_minari() -> Any:
    try:
        import minari
    except ImportError:
        raise InputError("Minari datasets need: pip install 'mbrl-il[minari]'") from None
    return minari


def minari_sheet(path: Path) -> ArraySheet:
    """`path` is a dataset's folder, or the `data` folder within it."""
    folder = path / "data" if (path / "data").is_dir() else path
    if not (folder / "metadata.json").is_file():
        raise InputError("it is not a Minari dataset, which has a data/metadata.json.")
    storage = import_minari().dataset.minari_storage.MinariStorage
    # Without the spaces, Minari would import and run whatever env the file names.
    if not {"observation_space", "action_space"} <= storage.read_raw_metadata(folder).keys():
        raise InputError("its metadata.json does not record the spaces.")
    stored = storage.read(folder)
    problem = Problem(stored.observation_space, stored.action_space)
    episodes = [_columns(e, problem) for e in stored.get_episodes(range(stored.total_episodes))]
    if not episodes:
        raise InputError("it has no episodes.")
    sheet = ArraySheet({name: np.concatenate([e[name] for e in episodes]) for name in episodes[0]})
    sheet.spaces = problem.observation_space, problem.action_space
    return sheet


def _columns(episode: dict, problem: Problem) -> dict[str, np.ndarray]:
    obs = problem.observations.encode(episode["observations"]).T
    action = problem.actions.encode(episode["actions"]).T
    names, steps = problem.observations.names, np.arange(len(episode["rewards"]))
    return {
        **{name: column[:-1] for name, column in zip(names, obs, strict=True)},
        **{f"next_{name}": column[1:] for name, column in zip(names, obs, strict=True)},
        **dict(zip(problem.actions.names, action, strict=True)),
        "reward": episode["rewards"],
        "terminated": episode["terminations"],
        "truncated": episode["truncations"],
        "episode_step": (episode.get("infos") or {}).get("mbrl_il_step", steps)[: len(steps)],
    }
