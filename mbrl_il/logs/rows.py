"""CSV files and spreadsheets: rows of cells under a header, as people save them."""

import csv
import gzip
import math
import re
from array import array
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from itertools import compress, count, islice, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
from python_calamine import CalamineError, CalamineWorkbook

from mbrl_il.errors import InputError
from mbrl_il.logs.formats import Sheet
from mbrl_il.logs.naming import key_of, stem_of

Row = list[Any]  # text, and from a spreadsheet numbers and dates too
_DELIMITERS = ",;\t| "
_TITLE_ROWS = 200
_UNIT_ROWS = 2
_STEP_NUMBERS = 5  # the fewest in a step: obs, action, reward, next_obs and terminated
_CHUNK = 250  # rows; many more would keep the garbage collector busy
_FLAGS = {
    **dict.fromkeys(["true", "yes", "wahr", "vrai", "vero", "verdadero"], 1.0),
    **dict.fromkeys(["false", "no", "falsch", "faux", "falso"], 0.0),
}
_FORMS = {
    mark: re.compile(
        rf"[-+]?((\d+(\{mark}\d*)?|\{mark}\d+)(e[-+]?\d+)?"
        rf"|[1-9]\d{{0,2}}([{thousands}\s'’]\d{{3}})+(\{mark}\d*)?)"
    )
    for mark, thousands in (".,", ",.")
}


def workbook_sheet(
    path: Path, landmarks: Collection[str], name: str | None, decimal: str | None
) -> "RowSheet":
    """The sheet called `name`, or else the only one with a log's header."""
    try:
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
            names = book.sheet_names
            chosen = names if name is None else [n for n in names if n == str(name)]
            tables = {
                n: book.get_sheet_by_name(n, load_merged_cells=False).to_python() for n in chosen
            }
    except CalamineError:
        raise InputError("it is not a spreadsheet, or is damaged, or needs a password.") from None
    if not tables:
        raise InputError(f"`sheet` is {name!r}, but its sheets are {names}.")
    logs = [n for n, table in tables.items() if _header(table, landmarks)[0][0] > 1]
    logs = logs or [n for n, table in tables.items() if table] or chosen[:1]
    if len(logs) > 1:
        raise InputError(f"the log could be any of the sheets {logs}. Name one in `sheet`.")
    return RowSheet(lambda: iter(tables[logs[0]]), landmarks, decimal)


def _header(rows: Iterable[Row], landmarks: Collection[str]) -> tuple[tuple, int, Row]:
    """The first row with the most landmarks, or else the widest: its score, place and cells."""

    def score(row: Row) -> tuple[int, int]:
        names = [cell for cell in row if isinstance(cell, str) and any(map(str.isalpha, cell))]
        found = {key_of(name) for name in names if stem_of(name) in landmarks}
        return len(found), len(names)

    scored = ((score(row), i, row) for i, row in enumerate(islice(rows, _TITLE_ROWS)))
    return max(scored, key=lambda entry: entry[0], default=((0, 0), 0, []))


def _holds_a_step(cells: Iterable[object]) -> bool:
    return sum(bool(readings(cell)) for cell in cells) >= _STEP_NUMBERS


def _takes_in_a_step(row: Row, delimiter: str) -> bool:
    """Whether a cell of several lines is not a note, but the rows that follow a stray quote."""
    parts = (re.split(f"[{delimiter}\r\n]", cell) for cell in row)
    return any(len(cells) >= len(row) and _holds_a_step(cells) for cells in parts)


class RowSheet(Sheet):
    """`rows` starts again from the top at each call. `landmarks` are stems that a header holds.

    Unless the user states the `decimal` mark, it is the first that a number shows, or the usual.
    """

    def __init__(
        self,
        rows: Callable[[], Iterator[Row]],
        landmarks: Collection[str],
        decimal: str | None,
        usual_mark: str | None = None,
    ) -> None:
        self.rows, self.decimal, self.usual_mark = rows, decimal, usual_mark
        _, self.above, self.header = _header(rows(), landmarks)
        self.units = 0  # rows of text between the header and the data
        self.words = Counter()
        self.stamps: list[int] = []  # the places of the time stamp's cells
        self.full = 0  # the cells that a row with a time stamp needs
        self.name_columns(self.header)

    def name_columns(self, header: Row) -> None:
        self.labels = [str(cell).strip() for cell in header]
        if any(self.labels) and not self.labels[0]:  # as time stamps often are
            self.labels[0] = "column 1"
        self.names = [label for label in self.labels if label]

    def read(self, names: Sequence[str]) -> list[np.ndarray]:
        places = [self.labels.index(name) for name in names]

        def used(row: Row) -> Row:
            return [row[place] for place in places if place < len(row)]

        top = islice(self._data(), _UNIT_ROWS + 1)
        data = (any(map(readings, used(row))) or self._is_stamped(row) for row in top)
        self.units = next(compress(count(), data), 0)
        shown = (mark for row in self._data() for mark in map(shown_mark, used(row)) if mark)
        mark = self.decimal or next(shown, self.usual_mark)
        named = max(i for i, label in enumerate(self.labels) if label) + 1
        parse = lru_cache(4096)(partial(number, mark, bool(self.decimal)))
        return self._numbers(places, named, mark, parse)

    def _numbers(
        self, places: list[int], named: int, mark: str | None, parse: Callable
    ) -> list[np.ndarray]:
        """The columns at `places`, of the first `named`. `parse` gives any cell's number."""
        columns, lengths, spilled = [array("f") for _ in places], set(), False
        rows = self._data()
        while chunk := list(islice(rows, _CHUNK)):
            lengths |= set(map(len, chunk))
            cells = list(zip_longest(*chunk, fillvalue=""))
            spilled |= any(map(any, cells[named:]))
            for column, place in zip(columns, places, strict=True):
                texts = cells[place] if place < len(cells) else [""] * len(chunk)
                column.fromlist(_plain_numbers(texts, mark) or self._mixed(texts, mark, parse))
        if spilled or len(lengths) > 1 or min(lengths, default=named) < named:
            self._refuse_shifted_rows(max(places) + 1, named, uneven=len(lengths) > 1)
        return [np.frombuffer(column, np.float32) for column in columns]

    def _mixed(self, cells: Sequence[Any], mark: str | None, parse: Callable) -> list[float]:
        """Most such cells are plain numbers, beside a few words that come again and again."""
        words = self.words
        plain = [cell if cell != "" and cell not in words else "nan" for cell in cells]
        numbers = _plain_numbers(plain, mark) or list(map(parse, cells))
        missing = compress(cells, map(math.isnan, numbers))
        words.update(cell for cell in missing if isinstance(cell, str) and cell.strip())
        return numbers

    def texts(self, names: Sequence[str]) -> np.ndarray:
        places = [self.labels.index(name) for name in names]
        texts = (
            " ".join([str(cell) for i in places for cell in row[i : i + 1]]) for row in self._data()
        )
        return np.array(list(texts), object)

    def stamped_by(self, names: Sequence[str]) -> None:
        lengths = Counter(map(len, islice(self._data(), _TITLE_ROWS))).most_common(1)
        self.stamps = [self.labels.index(name) for name in names]
        self.full = min(lengths[0][0], self.labels.index(self.names[-1]) + 1) if lengths else 0

    def _whole(self, rows: Iterable[Row]) -> Iterator[Row]:
        """With a short row emptied, as its cells may have shifted. Captions are left out."""
        names, captions = set(self.names), []
        for i, row in enumerate(rows):
            if (row[0] in names or not row[0]) and len(names.intersection(row)) > 1:
                if any(
                    str(a).strip() != str(b).strip() for a, b in zip(row, self.header, strict=False)
                ):
                    raise InputError(
                        f"row {i + 1} is a header with other columns, or another order of them. "
                        "Give the joined files the same columns."
                    )
            elif len(row) < self.full:
                kept = {at: cell for at, cell in enumerate(row) if at in self.stamps}
                yield [kept.get(at, "") for at in range(len(self.header))]
            elif row not in captions:
                if i < _UNIT_ROWS and not any(map(readings, row)) and not self._is_stamped(row):
                    captions.append(row)
                yield row

    def _is_stamped(self, row: Row) -> bool:
        return any(map(str.isdigit, "".join(str(row[at : at + 1]) for at in self.stamps)))

    def cell(self, name: str, row: int) -> str:
        cells, place = next(islice(self._data(), row, None)), self.labels.index(name)
        return str(cells[place]) if place < len(cells) else ""

    def advice(self, text: str) -> str:
        values = sorted(set(readings(text).values()))
        if len(values) > 1:
            return f"It is {values[0]:g} or {values[1]:g}: set `decimal` to the mark, '.' or ','."
        if values:
            other = "`decimal`" if self.decimal else "that of the numbers before it"
            return f"Its decimal mark is not {other}."
        return ""

    def _data(self) -> Iterator[Row]:
        """Without blank rows, comments, units, and the header where joined files repeat it."""
        header, width = self.header, len(self.labels)
        rows = (
            row
            for row in islice(self.rows(), self.above + 1, None)
            if row != header and (len(row) == width and row[0] or not _is_aside(row))
        )
        return islice(self._whole(rows) if self.stamps else rows, self.units, None)

    def _refuse_shifted_rows(self, used: int, named: int, uneven: bool) -> None:
        """Refuse a row that has lost or gained a cell, as its numbers may be in other columns.

        That cannot go unseen if only notes follow the `used` columns, so notes may be left off.
        """
        rest = (cell for row in self._data() for cell in row[used:] if str(cell).strip())
        kinds = {bool(readings(cell)) for cell in rest}
        if kinds == {False}:
            return
        for i, row in enumerate(self._data(), 1):
            if len(row) < named:
                raise InputError(
                    f"row {i}, column {self.labels[len(row)]!r} is empty: the row has fewer cells "
                    f"than the header ({len(row)} of {named}), so the others may have shifted."
                )
            longer = len(row) > len(self.labels) and (uneven or any(row[named:]))
            if kinds and (longer or any(map(readings, row[named : named + 1]))):
                raise InputError(f"row {i} has more cells than the header.")


class CsvSheet(RowSheet):
    """The delimiter is the one under which a header appears."""

    def __init__(
        self, path: Path, landmarks: Collection[str], encoding: str | None, decimal: str | None
    ) -> None:
        opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
        self.open = partial(opener, path, "rt", encoding=encoding or "utf-8-sig", newline="")
        try:
            with self.open() as file:
                top = list(islice(file, _TITLE_ROWS))
        except LookupError:
            raise InputError(f"`encoding` is {encoding!r}, which is not a text encoding.") from None
        if top and "\0" in top[0]:  # as in UTF-16 that is read as UTF-8
            raise UnicodeError
        self.delimiter = max(_DELIMITERS, key=partial(_header_score, top, landmarks))
        super().__init__(self._split, landmarks, decimal, "." if self.delimiter == "," else None)
        if self.delimiter == " " and self.header[:1] == ["#"]:  # as numpy.savetxt writes it
            self.name_columns(self.header[1:])

    def _split(self) -> Iterator[Row]:
        with self.open() as file:
            reader, line = csv.reader(file, delimiter=self.delimiter, skipinitialspace=True), 0
            with suppress(csv.Error):  # raised for an endless cell
                for row in reader:
                    if reader.line_num > line + 1 and _takes_in_a_step(row, self.delimiter):
                        break
                    line = reader.line_num
                    yield row
                else:
                    return
        raise InputError(f'a quote (") opens on line {line + 1} and does not close in that row.')

    def _numbers(
        self, places: list[int], named: int, mark: str | None, parse: Callable
    ) -> list[np.ndarray]:
        """NumPy reads a clean table twice as fast. Any other is read a row at a time."""
        first = next(self._data(), [])
        if mark == "." and len(first) == named:
            with self.open() as file, suppress(ValueError):
                lines = filter(str.strip, islice(file, self.above + 1 + self.units, None))
                table = np.loadtxt(
                    compress(lines, counter := count(1)),
                    dtype=[("", "f4" if place in places else "U0") for place in range(named)],
                    comments=None,
                    quotechar='"',
                    delimiter=None if self.delimiter == " " else self.delimiter,
                    converters={i: parse for i in places if not _plain_numbers([first[i]], mark)},
                    encoding=None,
                    ndmin=1,
                )
                columns = [table[f"f{place}"].copy() for place in places]
                whole = len(table) == next(counter) - 1  # or a quoted cell took in further lines
                if whole and all(np.isfinite(column).all() for column in columns):
                    return columns
        return super()._numbers(places, named, mark, parse)


def _header_score(lines: list[str], landmarks: Collection[str], delimiter: str) -> tuple[int, int]:
    rows: list[Row] = []
    with suppress(csv.Error):  # a quote may never close under the wrong delimiter
        rows.extend(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
    found, names = _header(rows, landmarks)[0]
    return found, 0 if delimiter == " " else names  # a title has many words


def _is_aside(row: Row) -> bool:
    text = "".join(map(str, row)).strip()
    return not text or (text.startswith("#") and not _holds_a_step(row))


def _plain_numbers(cells: Sequence[Any], mark: str | None) -> list[float] | None:
    """What `number` gives, several times faster, if the cells hold nothing but decimals."""
    with suppress(ValueError, TypeError):
        if mark == ".":
            return list(map(float, cells))
        if mark == "," and "." not in "".join(cells):
            return [float(cell.replace(",", ".")) for cell in cells]
    return None


def readings(cell: object) -> dict[str, float]:
    """The cell's value under each decimal mark that gives it one: `1.250` has two, `0,5` one."""
    if not isinstance(cell, str):
        return dict.fromkeys(_FORMS, float(cell)) if isinstance(cell, int | float) else {}
    text = cell.strip().lower().replace("\N{MINUS SIGN}", "-")
    if text in _FLAGS:
        return dict.fromkeys(_FORMS, _FLAGS[text])
    return {
        mark: float(re.sub(rf"[^-+\de{mark}]", "", text).replace(",", "."))
        for mark, form in _FORMS.items()
        if form.fullmatch(text)
    }


@lru_cache(4096)
def shown_mark(cell: object) -> str | None:
    """The decimal mark, if the cell is a number under only one."""
    found = readings(cell)
    return next(iter(found)) if len(found) == 1 else None


def number(mark: str | None, stated: bool, cell: object) -> float:
    """The cell's value under the decimal `mark`, or NaN.

    Unless the user `stated` the mark, `1.250` is not taken for 1250: it may be a stray decimal.
    """
    found = readings(cell)
    if len(set(found.values())) == 1:
        return found.get(mark or ".", math.nan)
    return found[mark] if mark in found and (stated or mark in str(cell)) else math.nan
