"""The rules that need a trial of the policy: those that clear a run, or blame its planner."""

import math
from dataclasses import dataclass
from functools import cached_property

from mbrl_il.diagnosis.case import BETTER_PLANNER, EXPLORE, MORE_STEPS, SERIOUS, Case
from mbrl_il.diagnosis.trial import Pair, Trial
from mbrl_il.metrics import last_test
from mbrl_il.verdict import Verdict

_MISFIT = 0.1  # enough to explain a failure
_FEW_ROUNDS = 3
_SURE, _LIKELY = 2.0, 1.5  # standard errors
# These are shares of the most that any way to act is known to gain over plain play.
_SHORTFALL, _IMPROVING, _DISAGREES, _RISE = 0.2, 0.25, 0.3, 0.1
_HARDLY_BEGUN = 0.75  # a shortfall beside which a change in the policy is no progress


@dataclass
class TriedCase(Case):
    """Each property that gives text gives none unless it has something against the policy."""

    trial: Trial

    @staticmethod
    def of(case: Case, trial: Trial) -> "TriedCase":
        return TriedCase(case.problem, trial.rows, case.rows, case.kept, case.chooses_memory, trial)

    def verdict(self) -> Verdict:
        objection = self._objection()
        little_left = self.shortfall <= 2 * _SHORTFALL and not self._falls_short
        if little_left and not (objection or self.untried()):
            return self._cleared()
        fault = self.same_actions() or self.model(_MISFIT, readings=True)
        fault = fault or self.untried() or self._planner()
        behind = f"{self._searched} The planner has not caught up with the newest data."
        return fault or objection or Verdict("steps", behind, MORE_STEPS)

    @property
    def shortfall(self) -> float:
        """Where the policy lies between the best that a search finds (0) and plain play (1)."""
        best, plain = self.trial.searched
        gained = max(best.other - best.policy, 0.0)
        return gained / max(best.other - plain.other, gained, 1e-30)

    def _cleared(self) -> Verdict:
        real = self.trial.real
        assert real
        beats = f"The policy beats the baseline by {self.gain}."
        evidence = (
            f"{beats if self.has_baseline and self.gain else self._against_plain} The last "
            f"{real.steps:,} on-policy steps earned {real.other:.4g}, where the model expects "
            f"{real.policy:.4g}, and a search in it gains {self.shortfall:.0%} more."
        )
        advice = "Check that the return is enough for you: more may lie where no step has been."
        return Verdict("none", evidence, advice)

    def _objection(self) -> Verdict | None:
        """The first thing, apart from the search, that keeps the run from being cleared."""
        row, leads = self.rows[-1], _is_sure(self.trial.plain)
        if self.has_baseline and not self.beats_controller:
            evidence = f"In {self.count}, no policy has been shown to beat the baseline."
            evidence += f" {self._against_plain}"
            if leads or not self.course or self._improving:
                return Verdict("steps", evidence, MORE_STEPS)
            return Verdict("unknown", evidence, "Keep the baseline, or resume with more steps.")
        if not self.course:
            played = int((~self.steps.exploratory).sum())
            evidence = f"The policy itself took {played:,} of the {self.count}, too few to judge."
            if played > SERIOUS * len(self.steps):
                return Verdict("steps", evidence, MORE_STEPS)
            return Verdict("unknown", evidence, "Lower explore_share, or measure its return.")
        if row.get("estimate/step_gap") is None:  # its tracker has failed, or has just begun anew
            evidence = f"{self._against_plain} That has not been checked on unseen steps."
            return Verdict("unknown", evidence, "Measure its return, or resume it.")
        # The smaller the gain beside the spread of the rewards, the more settled the model must be.
        spread = max((self.course.good_now - self.course.now) / (self._unit or math.inf), 0.5)
        unsettled = self._improving or self._disagrees or self._fails or self._learning(spread)
        if leads or self.has_baseline:
            return Verdict("steps", unsettled, MORE_STEPS) if unsettled else None
        if unsettled or self._falls_short:
            return Verdict("steps", f"{self._against_plain} {unsettled}".strip(), MORE_STEPS)
        evidence = f"{self._against_plain} A search in it finds nothing better."
        return Verdict("exploration", evidence, EXPLORE)

    def _planner(self) -> Verdict | None:
        """Only once it has had time to use a sound model that no longer changes much."""
        rising = self._improving and self.shortfall < _HARDLY_BEGUN
        early = self.rows[-1]["round"] < _FEW_ROUNDS or self._learning() or rising
        if early or self.misfit("model") > SERIOUS:
            return None
        if self._falls_short:
            return Verdict("planner", self._searched, BETTER_PLANNER)
        # Where some steps pay more than others, an early end may be the price of those.
        alike = len(self.steps.reward[~self.steps.terminated].unique()) == 1
        if alike and self.course and self._fails and not self._disagrees:
            evidence = f"{self._fails} The model shows this, and yet the policy is not improving."
            return Verdict("planner", evidence, BETTER_PLANNER)
        return None

    @property
    def _improving(self) -> str:
        real, course = self.trial.real, self.course
        if course and course.good_now - course.best_before > _RISE * self._unit:
            return (
                f"The policy is still improving: its better steps now pay {course.good_now:.3g}, "
                f"where the best earlier ones paid {course.best_before:.3g}."
            )
        if real and not (
            real.lead - _SURE * real.error <= _IMPROVING * self._unit * real.steps
            and real.lead <= self._unit * real.steps
        ):
            return (
                f"The last {real.steps:,} on-policy steps earned {real.other:.4g}, and the model "
                f"expects {real.policy:.4g} of the newest policy, which has yet to show that."
            )
        return ""

    def _learning(self, weight: float = 1.0) -> str:
        novelty = self.rows[-1].get("estimate/novelty") or 0
        if novelty * weight <= SERIOUS or self.clear_win:
            return ""
        return f"The model is still learning: {novelty:.0%} of what new steps show is new to it."

    @property
    def _disagrees(self) -> str:
        """On steps that the model had not seen: those of each round, and of the closing test."""
        row, limit, plain = self.rows[-1], _DISAGREES * self._unit, self.trial.plain
        gap, error = (row.get(f"estimate/step_gap{end}") or 0 for end in ("", "_error"))
        if not (abs(gap) - _SURE * error <= limit and _SURE * error <= self._unit):
            return (
                f"On steps that the model had not seen, its return was off by {-gap:+.3g} ± "
                f"{_SURE * error:.3g} a step, where a policy can gain {self._unit:.3g}."
            )
        test = last_test(self.rows, self.kept)
        if test and test["length"] <= plain.steps:
            error = math.hypot(test["return_std"] / test["episodes"] ** 0.5, plain.error)
            if plain.policy - test["return"] - _SURE * error > _DISAGREES * abs(plain.lead):
                return (
                    f"On fresh starts the policy earns {test['return']:.4g}, where the model "
                    f"expects {plain.policy:.4g}."
                )
        return ""

    @property
    def _fails(self) -> str:
        """Where the task is to last, a search of a few steps cannot see a slow fall."""
        trial, test = self.trial, last_test(self.rows, self.kept)
        if not trial.must_last:
            return ""
        if test and trial.limit:
            short = test["length"] < (1 - SERIOUS) * trial.limit
            return f"Episodes end after {test['length']:.0f} of {trial.limit} steps." * short
        if trial.ends_early:
            return f"The policy's episodes end after about {trial.lasts.policy:.0f} steps."
        if trial.strays > SERIOUS:
            return f"The policy drifts beyond the data for {trial.strays:.0%} of an episode."
        return ""

    @property
    def _falls_short(self) -> bool:
        best = self.trial.searched[0]
        return not (self.shortfall <= _SHORTFALL or -best.lead <= _LIKELY * best.error)

    @cached_property
    def _unit(self) -> float:
        """What a step is known to gain over plain play: by the policy, and then by the search."""
        trial, best = self.trial, self.trial.searched[0]
        return max(trial.plain.lead, 0) / trial.lasts.policy + max(-best.lead, 0) / best.steps

    @property
    def _against_plain(self) -> str:
        return f"{self._earns(self.trial.plain)}, and {self._plain} {self.trial.plain.other:.4g}."

    @property
    def _searched(self) -> str:
        best, plain = self.trial.searched
        others = f"a short search {best.other:.4g}, and {self._plain} {plain.other:.4g}"
        return f"{self._earns(best)}, {others}."

    @property
    def _plain(self) -> str:
        return "the baseline" if self.has_baseline else "random or idle play"

    @staticmethod
    def _earns(pair: Pair) -> str:
        return f"In the model, the policy earns {pair.policy:.4g} in up to {pair.steps} steps"


def _is_sure(pair: Pair) -> bool:
    return pair.lead > _SURE * pair.error
