"""The rows that a run logs, one a round, and their file of JSON lines."""

import json
import math
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from mbrl_il.files import writing

Row = dict[str, Any]
NOT_MARKOV = "not Markov"  # the status of a figure that is withheld for that reason


def json_safe(row: Row) -> Row:
    """JSON has no infinity or NaN, so they become null."""
    return {
        key: None if isinstance(value, float) and not math.isfinite(value) else value
        for key, value in row.items()
    }


def as_lines(rows: list[Row]) -> bytes:
    return "".join(f"{json.dumps(row)}\n" for row in rows).encode()


def append_row(path: Path, row: Row) -> None:
    with writing(path), path.open("ab") as file:
        file.write(as_lines([row]))


def read_rows(path: Path) -> list[Row]:
    """The finished rows. A last line with no end was cut by a kill or a full disk."""
    rows, lines = [], path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    for number, line in enumerate(lines, 1):
        row = None
        with suppress(ValueError):
            row = json.loads(line)
        if isinstance(row, dict) and {"round", "real_steps"} <= row.keys():
            rows.append(row)
        elif line.strip():
            warnings.warn(f"Line {number} of {path} is damaged, and is left out.", stacklevel=2)
    return rows


def steps_in(rows: list[Row]) -> int:
    """How many steps, logged and real, the last round had learned from."""
    return rows[-1]["real_steps"] + rows[-1].get("logged_steps", 0) if rows else 0


def last_test(rows: list[Row], round: int | None = None) -> Row | None:
    """How the agent kept did on fresh starts, if the run ended with that test."""
    last = rows[-1].items() if rows else ()
    test = {key.removeprefix("final/"): value for key, value in last if key.startswith("final/")}
    return test if test and round in (None, test["round"]) else None


def describe_return(test: Row) -> str:
    if test["return_low"] is not None and test["return_high"] is not None:
        interval = "95% interval {return_low:.4g} to {return_high:.4g}".format(**test)
    else:
        alike = test["episodes"] > 1 and not test["return_std"]
        interval = f"no interval: {'all were equal' if alike else 'too few for one'}"
    return f"mean return {test['return']:.4g} over {test['episodes']} episodes ({interval})"


def finite(number: float) -> float | None:
    """JSON has no infinity or NaN."""
    return float(number) if math.isfinite(number) else None


def labelled(key: str, bound: float, useful_below: float) -> Row:
    """A bound, and beside it whether it says anything."""
    if not math.isfinite(bound):
        return {key: None, f"{key}_status": "infinite"}
    return {
        key: float(bound),
        f"{key}_status": "informative" if bound < useful_below else "vacuous",
    }
