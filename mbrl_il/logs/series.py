"""Plant history, with one row for each time stamp, as steps from each row to the next."""

import re
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from mbrl_il.data import Transitions
from mbrl_il.errors import InputError
from mbrl_il.logs.cells import Cells
from mbrl_il.logs.formats import Sheet
from mbrl_il.logs.naming import Naming
from mbrl_il.logs.stamps import HOUR, Stamps, read_stamps
from mbrl_il.logs.timeline import Timeline, timeline
from mbrl_il.problem import Problem
from mbrl_il.rules import ruled

_STRAY = 0.02  # the share of actions outside their space that are faults, and not other units
_NAMED = 3
_NUMERAL = re.compile(r"\(?\d[\d.,．\s]*[-)]?")  # such as (1.5) or 1.5- for a negative one
_UNITS = (("d", 24 * HOUR), ("h", HOUR), ("min", 60), ("s", 1))


class Series(Cells):
    """The columns `names` of a log whose `times` columns stamp its rows.

    A row that lacks a number is not refused, but set aside: no step leaves or reaches it.
    """

    def __init__(
        self, sheet: Sheet, names: list[str], times: list[str], time_format: str | None
    ) -> None:
        sheet.stamped_by(times)
        super().__init__(sheet, names, complete=False)
        self.texts, self.times = sheet.texts(times), times
        self.table = np.column_stack(list(self.columns.values()))
        known = np.isfinite(self.table)
        self.sound, self.numeric, self.stray = np.asarray(known.all(1)), known.any(1), 0
        self._refuse_misread_numbers()
        self.readings = read_stamps(self.texts, time_format)
        self._refuse_misread_stamps(self.readings[0])

    def steps(self) -> Timeline:
        """Of several ways to read the dates, the one under which time runs on without a break."""
        lines, refusals = [], []
        for stamps in self.readings:
            try:
                lines.append(timeline(stamps, self.table, self.sound))
            except InputError as refusal:
                refusals.append(refusal)
        if not lines:
            raise refusals[0]
        best, *others = sorted(lines, key=lambda line: -len(line.before))
        for other in others:
            if len(other.before) == len(best.before) and (other.before != best.before).any():
                raise InputError(
                    f"its dates, such as {self.texts[best.before[0]]!r}, can be read "
                    f"{best.stamps.order} or {other.stamps.order}. Set `time_format`, such as to "
                    "'%d/%m/%Y %H:%M' or '%m/%d/%Y %H:%M'."
                )
        if 2 * len(best.clashes) > self.sound.sum():
            first, second = sorted(best.clashes[:2])
            raise InputError(
                f"most rows share their time with others that have other values, as rows "
                f"{first + 1} and {second + 1} do ({self.texts[first]!r}). The stamps may lack "
                "their seconds, their date or AM and PM, or the log may hold several units."
            )
        if not len(best.before):
            raise InputError(f"no two rows in succession can be used. {self._set_aside(best)}")
        return best

    def transitions(
        self, problem: Problem, obs: list[str], action: list[str], scalars: dict[str, str]
    ) -> tuple[Transitions, str]:
        """The steps, and a line on the rows that gave them and those that did not."""
        for names, codec in ((obs, problem.observations), (action, problem.actions)):
            stray = self.sound & self.outside(names, codec)
            if stray.sum() <= _STRAY * self.sound.sum():
                self.sound, self.stray = self.sound & ~stray, self.stray + int(stray.sum())
        line = self.steps()
        self.keep(used := np.union1d(line.before, line.after))
        before, after = used.searchsorted(line.before), used.searchsorted(line.after)

        def taken(column: np.ndarray, rows: np.ndarray = before) -> torch.Tensor:
            return torch.from_numpy(column[rows]).to(problem.device)

        states = self.vector(obs, problem.observations)
        actions, ones = (
            taken(self.vector(action, problem.actions)),
            taken(np.ones_like(states[:, 0])),
        )
        rows = Transitions(taken(states), actions, ones, taken(states, after), ones < 0, ones)
        logged: dict[str, Any] = {name: taken(self.scalar(name, c)) for name, c in scalars.items()}
        rows = replace(ruled(problem, rows), **logged)

        # After an end, the plant is down or is being restarted, which is no step of the task.
        follows = np.append(False, before[1:] == after[:-1])
        ended = rows.terminated.numpy(force=True)
        kept = np.flatnonzero(~(follows & np.roll(ended, 1)))
        last = np.append(before[kept][1:] != after[kept][:-1], True)
        rows = rows if len(kept) == len(rows) else rows[torch.from_numpy(kept).to(ones.device)]
        rows.truncated.copy_(torch.from_numpy(last & ~ended[kept]))
        count = len(np.union1d(before[kept], after[kept]))
        total = int(self._counted(line).sum())
        said = (
            f"used {count:,} of {total:,} rows, {_spacing(line)}, as {_count(len(rows), 'step')} "
            f"in {_count(last.sum(), 'episode')}{_breaks(line)}. "
        )
        return rows, said + self._set_aside(line, count, down=len(used) - count)

    def _counted(self, line: Timeline) -> np.ndarray:
        """The rows of data, unlike repeated titles and units."""
        return self.numeric | np.isfinite(line.stamps.times)

    def _set_aside(self, line: Timeline, used: int = 0, down: int = 0) -> str:
        stamped = np.isfinite(line.stamps.times)
        missing = (~np.isfinite(self.table))[stamped]
        worst = Counter(dict(zip(self.columns, missing.sum(0), strict=True))).most_common(1)[0][0]
        words = [repr(word[:20]) for word, _ in self.sheet.words.most_common(_NAMED)]
        shown = f"; {', '.join(words)}" if words else ""
        clash = self.texts[line.clashes[0]] if len(line.clashes) else ""
        causes = {
            f"with a missing number (most in {worst!r}{shown})": missing.any(1).sum(),
            "with no time stamp": (self.numeric & ~stamped).sum(),
            "with a value outside its space": self.stray,
            "repeated": line.copies,
            f"with other values for the same time, as when daylight saving ends (from {clash!r})": (
                len(line.clashes)
            ),
            "after a termination": down,
        }
        total = self._counted(line).sum() - used
        causes["with no neighbour in time"] = total - sum(causes.values())
        listed = ", ".join(f"{count:,} {cause}" for cause, count in causes.items() if count > 0)
        return f"Set aside {total:,}: {listed}." if total else "None set aside."

    def _refuse_misread_numbers(self) -> None:
        """A word stands for a missing reading, but a number in another style does not."""
        for name, column in self.columns.items():
            if not np.isfinite(column).any():
                self.require(name, np.isfinite(column), "a number, and nor is any other row")
        for word in self.sheet.words:
            if self.sheet.advice(word) or _NUMERAL.fullmatch(word.strip()):
                for name in self.columns:
                    self.require(
                        name, self.sheet.texts([name]) != word, "written as a plain number"
                    )

    def _refuse_misread_stamps(self, stamps: Stamps) -> None:
        unread = np.flatnonzero(np.isnan(stamps.times) & self.sound)
        for row in unread:
            if not stamps.count or any(map(str.isdigit, self.texts[row])):
                like = " like the others" if stamps.count else ""
                raise InputError(
                    f"row {row + 1}, column {self.times[0]!r} holds {self.texts[row][:40]!r}, "
                    f"which is not a time stamp{like}. Correct it, or give its pattern in "
                    "`time_format`, such as '%d/%m/%Y %H:%M'."
                )
        if not stamps.count:
            raise InputError(f"column {self.times[0]!r} holds no time stamp.")


def read_series(
    log: Sheet, naming: Naming, problem: Problem, time_format: str | None
) -> tuple[Transitions, str]:
    """The steps of the log, and a line that reports on its rows."""
    obs, action = naming.vectors(problem.observations.names, problem.actions.names)
    given = [name for name in ("reward", "terminated") if getattr(problem, name)]
    times, scalars = naming.times(), naming.outcomes(given)
    if "reward" not in (*given, *scalars):
        raise InputError(
            "it has no reward. Give `reward`, a function of (s, a, s') or its import path, when "
            "you start the run. Or map 'reward' to a column in `columns`."
        )
    series = Series(log, [*obs, *action, *scalars.values()], times, time_format)
    return series.transitions(problem, obs, action, scalars)


def _spacing(line: Timeline) -> str:
    if line.stamps.kind == "number":
        return f"{line.period:.3g} apart"
    unit, size = next((each for each in _UNITS if line.period > 0.995 * each[1]), _UNITS[-1])
    return f"{line.period / size:.3g} {unit} apart"


def _breaks(line: Timeline) -> str:
    found = [_count(line.gaps, "gap") + " in time"] * bool(line.gaps)
    found += [_count(line.clock_changes, "daylight saving change")] * bool(line.clock_changes)
    return f" ({', '.join(found)})" if found else ""


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * int(number != 1)}"
