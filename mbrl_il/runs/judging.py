"""Gives each round's row its verdict."""

import time
import warnings
from dataclasses import replace

import torch

from mbrl_il.agent import Agent
from mbrl_il.data import Transitions
from mbrl_il.diagnosis.case import Case
from mbrl_il.diagnosis.course import with_own_steps
from mbrl_il.diagnosis.trial import Trial
from mbrl_il.diagnosis.tried import TriedCase
from mbrl_il.masking.rounds import imagined, wishing
from mbrl_il.metrics import Row, finite, steps_in
from mbrl_il.outliers import Screen
from mbrl_il.process import seeded
from mbrl_il.randomness import Rng, derive_rng
from mbrl_il.runs.history import History
from mbrl_il.runs.parts import Parts
from mbrl_il.shielding.models import ShieldedModel
from mbrl_il.shielding.planners import LimitedPlanner, ShieldedPlanner, quick
from mbrl_il.shielding.shield import ShieldedPolicy
from mbrl_il.trainer import Round
from mbrl_il.verdict import UNJUDGED, Verdict

_FIRST_TRIAL = 16  # a round; then at each doubling, since a trial costs as much as a round may
_SHORTFALL = "estimate/planner_shortfall"


class Judge:
    """Of one round. It keeps nothing, so a resumed run is judged as an unbroken one would be.

    Args:
        rows: Those of the rounds so far, with this one's last.
        kept: The agent that the run would return.
        latest: The agent of this round.
    """

    def __init__(
        self, parts: Parts, history: History, rows: list[Row], kept: Agent, latest: Agent
    ) -> None:
        self.parts, self.history, self.rows = parts, history, rows
        self.kept, self.latest = kept, latest

    @torch.no_grad()
    def row(self, round: Round, *, last: bool, same_view: bool) -> Row:
        """The keys to add. `same_view` tells whether `round.data` still holds the right states."""
        start, view, steps = time.perf_counter(), self.parts.view, round.data.all()
        if not same_view:
            steps = view.states(Screen(self.parts.data, view.problem.plain).data.all())
        free = self.parts.settings.memory == "auto"
        case = Case(view.problem, steps, self.rows, self.kept.round, free)
        found = self._judged(case, due=last or round.index == _last_due(round.index))
        return found | {"time/verdict_seconds": time.perf_counter() - start}

    def _judged(self, case: Case, *, due: bool) -> Row:
        figures: Row = {} if "regret/learned" in self.rows[-1] else {_SHORTFALL: None}
        if "verdict/evidence" in self.rows[-1]:
            return figures | self._from_logs(case).row()
        if found := case.evident():
            return figures | found.row()
        if len(case.steps) <= self.history.logged:
            evidence = f"All {case.count} are logged, so no step has tried this policy."
            untested = Verdict("unknown", evidence, "Try it on the system.")
            return figures | (case.same_actions() or case.untried() or untested).row()
        return figures | (self._tried(case) if due else self._recalled())

    def _from_logs(self, case: Case) -> Verdict:
        """The logs' own evidence has given a verdict. If it names no cause, more may be known."""
        given = Verdict.of(self.rows)
        if given.cause != "unknown":
            return given
        told = bool(self.history.told)  # such steps may be the policy's own
        found = case.evident() or (Verdict.of([self._tried(case)]) if told else given)
        if told and self.rows[-1].get("logs/policy") == "planned":  # no caution holds it back
            return found
        fault = found.cause in ("memory", "model") and not case.beats_controller
        return found if fault or (told and found.cause == "none") else given

    def _tried(self, case: Case) -> Row:
        seed, index = self.history.seed(self.parts.settings.seed), self.rows[-1]["round"]
        try:
            with seeded(rng := derive_rng(seed, index, "verdict", case.problem.device)):
                tried = TriedCase.of(case, self._trial(case.steps, rng))
                return {_SHORTFALL: finite(tried.shortfall)} | tried.verdict().row()
        except Exception as error:  # a user's model or policy, in states that training never needs
            failure = f"The policy could not be tried in the model: {error!r}."
            warnings.warn(failure, stacklevel=2)
            return Verdict("unknown", failure, "Measure its return on the system.").row()

    def _recalled(self) -> Row:
        """What the last trial that was due showed."""
        index = _last_due(self.rows[-1]["round"])
        earlier = [row for row in reversed(self.rows) if row["round"] == index][:1]
        verdict = Verdict.of(earlier)
        if verdict is UNJUDGED or earlier[0].get(_SHORTFALL) is None:
            evidence = f"The first {steps_in(self.rows):,} steps show no fault by themselves."
            return Verdict("unknown", evidence, "Let the run end, which tries the policy.").row()
        evidence = f"This is as of step {steps_in(earlier):,}. {verdict.evidence}"
        return {_SHORTFALL: earlier[0][_SHORTFALL]} | replace(verdict, evidence=evidence).row()

    def _trial(self, steps: Transitions, rng: Rng) -> Trial:
        """In the newest model, under the masks, limits and shield that the planner has."""
        parts, latest, planner = self.parts, self.latest, self.parts.planner
        same_states = self.kept.view.as_json()["window"] == latest.view.as_json()["window"]
        usable = same_states and not self.rows[-1].get("baseline/kept")
        policy, baseline = wishing((self.kept if usable else latest).policy), None
        model = imagined(latest.policy, latest.model, parts.data)
        if isinstance(planner, ShieldedPlanner):
            model = ShieldedModel(model, planner.shield, planner.margin, spread=0.0)
            baseline = planner.copier.copy
        elif isinstance(planner, LimitedPlanner):
            model = planner.limited(model, parts.data)
        # A shield's look-ahead and a search at every step are too slow to imagine.
        policy = quick(policy.policy if isinstance(policy, ShieldedPolicy) else policy)
        spec = parts.system.env.spec
        limit = parts.settings.episode_limit or (spec.max_episode_steps if spec else None)
        if (told := self.history.told) and told[-1].stop == self.rows[-1]["real_steps"]:
            steps = with_own_steps(steps, policy, told[-1].stop - told[0].start)
        return Trial(latest.view.problem, model, policy, steps, limit, rng, baseline)


def _last_due(index: int) -> int:
    """The last round up to `index` in which a trial was due; 0 if there was none."""
    return 1 << index.bit_length() - 1 if index >= _FIRST_TRIAL else 0
