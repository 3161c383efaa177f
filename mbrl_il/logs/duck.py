"""CSV and Parquet files, through DuckDB."""

import glob
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import duckdb
import numpy as np

from mbrl_il.errors import InputError
from mbrl_il.logs.sheet import Sheet, key_of

_OFFLINE = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
_MAX_TITLE_ROWS = 50
_DECIMAL_COMMA = r"[-+]?\d*,\d+([eE][-+]?\d+)?"
_THOUSANDS = r"[-+]?[1-9]\d{0,2},\d{3}"


@contextmanager
def _database() -> Iterator[duckdb.DuckDBPyConnection]:
    try:
        with duckdb.connect(config={**_OFFLINE, "temp_directory": ""}) as database:
            database.execute("SET enable_progress_bar = false")
            yield database
    except duckdb.Error as error:
        raise InputError(" ".join(str(error).split("\n\n")[0].split())) from None


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


class _DuckSheet(Sheet):
    source: str  # SQL for the data rows, with the path as its parameter
    cells: dict[str, str]  # SQL for each column

    def __init__(self, path: Path) -> None:
        self.path = glob.escape(str(path.resolve()))

    def cell(self, name: str, row: int) -> str:
        query = f"SELECT {self.cells[name]}::VARCHAR FROM {self.source} LIMIT 1 OFFSET {row}"
        return self._rows(query)[0][0] or ""

    def _rows(self, query: str) -> list[tuple]:
        with _database() as database:
            return database.execute(query, [self.path]).fetchall()

    def _numbers(self, expressions: Sequence[str]) -> list[np.ndarray]:
        chosen = ", ".join(
            f"coalesce({e}, 'NaN'::FLOAT) AS c{i}" for i, e in enumerate(expressions)
        )
        with _database() as database:
            found = database.execute(f"SELECT {chosen} FROM {self.source}", [self.path])
            return list(found.fetchnumpy().values())


class ParquetSheet(_DuckSheet):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.source, self.cells = "read_parquet(?, hive_partitioning = false)", {}
        for name, kind, *_ in self._rows(f"DESCRIBE SELECT * FROM {self.source}"):
            if kind.endswith("]"):
                [(width,)] = self._rows(f"SELECT max(len({_quoted(name)})) FROM {self.source}")
                self.cells |= {
                    f"{name}_{i}": f"{_quoted(name)}[{i + 1}]" for i in range(width or 0)
                }
            else:
                self.cells[name] = _quoted(name)
        self.names = list(self.cells)

    def read(self, names: Sequence[str]) -> list[np.ndarray]:
        return self._numbers([f"TRY_CAST({self.cells[name]} AS FLOAT)" for name in names])


class CsvSheet(_DuckSheet):
    """DuckDB finds the dialect. The header is the first row with a cell that names `landmark`."""

    def __init__(self, path: Path, landmark: str) -> None:
        super().__init__(path)
        table = (
            "read_csv(?, header = false, all_varchar = true, null_padding = true, "
            "hive_partitioning = false)"
        )
        columns = [_quoted(row[0]) for row in self._rows(f"DESCRIBE SELECT * FROM {table}")]
        filled = " OR ".join(f"trim({column}) <> ''" for column in columns)
        table = f"SELECT * FROM {table} WHERE {filled}"
        top = self._rows(f"{table} LIMIT {_MAX_TITLE_ROWS}")
        found = (
            i for i, row in enumerate(top) if key_of(landmark) in map(key_of, filter(None, row))
        )
        header = next(found, 0)
        self.source = f"({table} OFFSET {header + 1})"
        named = (
            [(n.strip(), c) for n, c in zip(top[header], columns, strict=True) if n] if top else []
        )
        self.names, self.cells = [name for name, _ in named], dict(named)
        self.beyond = columns[columns.index(named[-1][1]) + 1 :] if named else []

    def read(self, names: Sequence[str]) -> list[np.ndarray]:
        cells = [self.cells[name] for name in names]
        surplus = f"(trim(concat('', {', '.join([*self.beyond, 'NULL'])})) <> '')::FLOAT"
        too_long, *columns = self._numbers([surplus, *map(_number, cells)])
        if too_long.any():
            raise InputError(f"row {too_long.argmax() + 1} has more cells than the header.")
        if any(np.isnan(column).any() for column in columns) and self._has_decimal_commas(cells):
            # Beside decimal commas, a point could be a thousands mark: it is not read at all.
            return self._numbers([_number(f"translate({cell}, ',.', '.?')") for cell in cells])
        return columns

    def _has_decimal_commas(self, cells: Sequence[str]) -> bool:
        """Whether some cell, such as 0,5 but not 1,234, can be read in no other way."""
        test = " OR ".join(
            f"regexp_full_match(trim({cell}), '{_DECIMAL_COMMA}') "
            f"AND NOT regexp_full_match(trim({cell}), '{_THOUSANDS}')"
            for cell in cells
        )
        return bool(self._rows(f"SELECT 1 FROM {self.source} WHERE {test} LIMIT 1"))


def _number(cell: str) -> str:
    flag = f"CASE lower(trim({cell})) WHEN 'true' THEN 1 WHEN 'false' THEN 0 END"
    return f"coalesce(TRY_CAST({cell} AS FLOAT), {flag})"


def write_table(path: Path, columns: Mapping[str, np.ndarray], file_format: str) -> None:
    with _database() as database:
        log = database.register("log", dict(columns)).table("log")
        if file_format == "csv":
            log.write_csv(str(path), sep="\t" if path.suffix.lower() == ".tsv" else ",")
        else:
            log.write_parquet(str(path))
