"""Chooses a run's `View`, and changes its mind as the data grows."""

import math
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

from mbrl_il.data import Transitions
from mbrl_il.errors import InputError
from mbrl_il.identification.counts import Counted
from mbrl_il.identification.dependence import Dependence
from mbrl_il.identification.echoes import echoes
from mbrl_il.identification.held_out import Lags
from mbrl_il.identification.horizon import hidden_horizon
from mbrl_il.identification.memory import LONGEST, Evidence, Regressed
from mbrl_il.identification.quantities import quantities
from mbrl_il.identification.relevance import relevant, untestable
from mbrl_il.metrics import Row
from mbrl_il.outliers import sound_rows
from mbrl_il.problem import MAX_TABLE_PAIRS, Problem
from mbrl_il.randomness import Rng
from mbrl_il.trainer import Round
from mbrl_il.view import View
from mbrl_il.window import Window

MEMORY_KEYS = (*Lags._fields, "columns", "horizon")  # in the order of `Window.sizes`
MORE_MEMORY = "More memory would help, but"
_FIRST_LOOK, _GROWTH = 100, 1.4  # rows, and their factor between looks
_FEWEST_ROWS = 96
# A weak effect stays hidden until the strong ones are fitted, and one idle channel costs little.
_ROWS_PER_CHANNEL = 200  # that matters, before one is ignored; with n idle ones, an nth of that
_LONGEST_GIVEN = 64
_MOST_REMEMBERED = 16  # columns; the past of many more would crowd out the present
_NAMED = 6


@dataclass
class Findings:
    """What the last look at the data showed. It is plain, so that a checkpoint can hold it."""

    rows: int = 0  # that there were
    markov: bool = True  # whether the past was of no help
    wanted: list[int] = field(default_factory=lambda: [0, 0])  # the `Lags` that the data calls for
    delays: list[list[int]] = field(default_factory=list)  # a column of the action, and its steps
    short: bool = False  # whether more memory than the run has would help
    refusal: str = ""  # why the components cannot take a window
    relevant: list[int] = field(default_factory=list)  # columns that surely matter


class Perception:
    """Holds the view, and the findings behind it.

    Args:
        memory: "auto", a number of past steps, or a mapping of `observations` and `actions` to a
            number each, which may also name the `columns` whose past is held, and the
            `horizon` of a clock.
        gates: Whether to ignore the channels that matter to nothing.
        least: The shortest window that "auto" may choose.
        time_limit: Where episodes are cut from outside the env.
        finds_quantities: Whether discrete columns may come to be treated as numbers.

    Attributes:
        kept: Columns that are never ignored.
        counts: Whether the run learns a table.
    """

    def __init__(
        self,
        problem: Problem,
        memory: Any = "auto",
        *,
        gates: bool = True,
        least: Lags | None = None,
        time_limit: float = math.inf,
        finds_quantities: bool = False,
    ) -> None:
        self.time_limit, self.finds_quantities = time_limit, finds_quantities
        self.problem, self.auto, self.kept = problem, memory == "auto", set[int]()
        self.counts = problem.suits_table()
        self.gates = gates and not 0 < problem.pairs <= MAX_TABLE_PAIRS
        self._first = (least or Lags(), None, 0) if self.auto else _given(memory, problem)
        self.least = self._first[0]
        self.view, self.findings = View(_through(problem, *self._first)), Findings()

    def as_json(self) -> dict[str, Any]:
        return {"view": self.view.as_json(), "findings": asdict(self.findings)}

    def take_up(self, stored: dict[str, Any]) -> None:
        self.view = View.from_json(self.problem, stored["view"])
        self.findings = Findings(**stored["findings"])

    def is_due(self, rows: int) -> bool:
        return rows >= max(_FIRST_LOOK, _GROWTH * self.findings.rows)

    def look(self, rows: Transitions, round: Round, rng: Rng) -> View:
        """The view that the plain `rows` call for, after a `round` that was learned in today's."""
        view, found = self.view, self.findings
        found.rows, rows = len(rows), sound_rows(rows, self.problem)
        if len(rows) < _FEWEST_ROWS:
            return view
        declared, problem = self.problem, view.problem.plain
        if self.finds_quantities and not found.refusal:
            counted = quantities(rows, declared, problem.quantities, table=self.counts)
            if counted != problem.quantities:  # the rest needs a model that knows of them
                found.wanted, found.markov = [0, 0], True
                return View(_through(declared.counting(*counted), *self._first), view.ignored)
        evidence: Evidence
        horizon, repeats = _horizon(view.window), set[int]()
        if self.counts and not problem.quantities.action:
            evidence, ignored = Counted(rows, problem), {}
        else:
            dependence = Dependence(rows, problem)
            ignored = self._ignored(dependence) if self.gates else {}
            if ignored:  # they would spoil the fits to the present, and the past would seem to help
                dependence = Dependence(View(problem, ignored).states(rows), problem)
            # A horizon stands until an episode outlasts it.
            if self.auto and not (found.refusal or problem.pairs or rows.ages().max() < horizon):
                horizon = hidden_horizon(dependence, self.time_limit, rng)
            if horizon:
                dependence = Dependence(dependence.rows, problem, clocked=True)
            repeats = echoes(rows)
            errors = partial(dependence.model_errors, round.model, view, rng)
            new = partial(dependence.model_errors, round.played_model, view, rng, len(round.batch))
            remembers = any(_lags(view.window))  # such a model is no witness for the present
            evidence = Regressed(dependence, errors, None if remembers else new, rng, repeats)
        held, wanted = _lags(view.window), Lags(*found.wanted)
        # Less is asked of memory to stay than to come, or a borderline case would flicker.
        found.markov = not (evidence.hints() if any(wanted) else evidence.lacks(Lags()))
        if found.markov:
            wanted = Lags()
        elif (longer := Lags(*map(max, wanted, evidence.shortest()))) != wanted:
            wanted = longer if not any(wanted) or evidence.prefers(longer, wanted) else wanted
        lags = Lags(*map(max, wanted, self.least)) if self.auto and not found.refusal else held
        found.wanted = list(wanted)
        found.short = not found.markov and (not any(lags) or evidence.lacks(lags))
        found.delays = [] if found.markov else [list(each) for each in evidence.delays().items()]
        columns = sorted({*range(problem.observations.width)} - {*ignored} - repeats)
        # A channel that surely matters must not stay out of the window.
        missed = self.auto and view.window and {*found.relevant} - repeats - {*view.window.columns}
        resized = (lags, horizon) != (held, _horizon(view.window))
        if len(columns) > _MOST_REMEMBERED and self.auto and not any(self.least):
            missed = None
            if resized and lags.observations:
                columns = sorted({*evidence.telling(columns, _MOST_REMEMBERED), *self.kept})
        if resized or (missed and lags.observations and not found.refusal):
            return View(_through(problem, lags, columns, horizon), ignored)
        return view if ignored == view.ignored else View(view.problem, ignored)

    def refuse(self, why: str) -> None:
        """The components could not take the window, so keep today's for good."""
        self.findings.refusal, self.findings.short = why, not self.findings.markov

    def row(self) -> Row:
        """For the round's row. It is empty while the observation has been found fit as it is."""
        if self.view.is_plain and self.findings.markov and not any(self.view.problem.quantities):
            return {}
        lags = _lags(self.view.window)
        return {
            "memory/observations": lags.observations,
            "memory/actions": lags.actions,
            **({"memory/horizon": horizon} if (horizon := _horizon(self.view.window)) else {}),
            "memory/markov": self.findings.markov,
            "memory/too_short": self.findings.short,
            "memory/ignored": len(self.view.ignored),
            "memory/finding": " ".join(self._sentences(lags)),
        }

    def _ignored(self, dependence: Dependence) -> dict[int, float]:
        """Each such column with a typical value, which it keeps for as long as it is ignored."""
        rows, found, problem = dependence.rows, self.findings, self.problem
        known = self.kept | untestable(rows, problem)
        sure, likely = relevant(dependence, known | {*found.relevant})
        found.relevant = sorted({*found.relevant} | sure - known)
        idle = [column for column in range(problem.observations.width) if column not in likely]
        needed = _ROWS_PER_CHANNEL * (len(sure) + problem.actions.width)
        if not sure or len(rows) * len(idle) < needed:
            return {}
        return {c: self.view.ignored.get(c, float(rows.obs[:, c].median())) for c in idle}

    def _sentences(self, lags: Lags) -> list[str]:
        found, problem, said = self.findings, self.problem, []
        if found.wanted[0]:
            said.append("The observation does not hold the whole state.")
        delays = {each[0]: each[1] for each in found.delays}
        if len(delays) == problem.actions.width and len({*delays.values()}) == 1:
            said.append(f"Actions take effect {_count(delays[0], 'step')} late.")
        else:
            for column, steps in delays.items():
                name = problem.actions.names[column]
                said.append(f"The action {name} takes effect {_count(steps, 'step')} late.")
        if not (found.markov or said):
            said.append("The past helps to predict the next step.")
        if any(lags):
            kinds = zip(lags, ("observation", "action"), strict=True)
            past = " and ".join(_count(count, f"past {kind}") for count, kind in kinds if count)
            said.append(f"The agent remembers {past}.")
        if horizon := _horizon(self.view.window):
            said.append(f"Episodes end after {horizon} steps, so the agent counts its steps.")
        codecs = self.view.problem.plain.observations, self.view.problem.actions
        if counted := [codec.names[column] for codec in codecs for column in codec.quantities]:
            said.append(f"Treated as quantities, not as categories: {_listed(counted)}.")
        if found.short:
            said.append(f"{MORE_MEMORY} {self._obstacle()}")
        if ignored := [problem.observations.names[column] for column in self.view.ignored]:
            said.append(
                f"Ignored, for helping to predict nothing that matters: {_listed(ignored)}."
            )
        return said

    def _obstacle(self) -> str:
        if self.findings.refusal:
            return self.findings.refusal
        if not self.auto:
            return 'the option memory fixes it. Raise that, or leave it at "auto".'
        if self.view.problem.pairs:
            return "the table would be too large. To use networks, declare the spaces as a Box."
        return f"it goes no further than {LONGEST} steps by itself. Give memory a number of steps."


def _given(memory: Any, problem: Problem) -> tuple[Lags, list[int] | None, int]:
    parts = dict(memory) if isinstance(memory, dict) else dict.fromkeys(Lags._fields, memory)
    columns, counts = parts.pop("columns", None), range(_LONGEST_GIVEN + 1)
    horizon = parts.pop("horizon", 0)
    if type(horizon) is not int or horizon < 0 or (horizon and problem.pairs):
        raise InputError(
            "The horizon of memory must be a number of steps, and needs a Box among the spaces. "
            f"It is {horizon!r}."
        )
    if parts.keys() - {*Lags._fields} or not all(
        type(count) is int and count in counts for count in parts.values()
    ):
        raise InputError(
            f'memory must be "auto", a number of past steps from 0 to {_LONGEST_GIVEN}, or such a '
            f"number for each of observations and actions, not {memory!r}."
        )
    known = range(problem.observations.width)
    if columns is not None and not (
        isinstance(columns, list) and columns and all(column in known for column in columns)
    ):
        raise InputError(f"The columns of memory must be a list from 0 to {known[-1]}: {columns}.")
    return Lags(**parts), columns and sorted({*columns}), horizon


def _through(plain: Problem, lags: Lags, columns: list[int] | None, horizon: int) -> Problem:
    window = Window(plain.observations, plain.actions, *lags, columns, horizon)
    return plain.through(window if any(lags) or horizon else None)


def _lags(window: Window | None) -> Lags:
    return Lags(window.past_observations, window.past_actions) if window else Lags()


def _horizon(window: Window | None) -> int:
    return window.horizon if window else 0


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
    return ", ".join(names[:_NAMED]) + more


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
