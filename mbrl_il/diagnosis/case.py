"""The rules that need only a run's data and rows. Each gives a verdict, or passes it on."""

from dataclasses import dataclass
from functools import cached_property
from statistics import median

from mbrl_il.data import Transitions
from mbrl_il.diagnosis.course import Course
from mbrl_il.gain import Gain
from mbrl_il.identification.held_out import Lags
from mbrl_il.identification.memory import LONGEST
from mbrl_il.identification.perception import MORE_MEMORY
from mbrl_il.metrics import Row
from mbrl_il.problem import Problem
from mbrl_il.regret.coverage import action_spread, lacks_signal, untried
from mbrl_il.verdict import Verdict

SERIOUS = 0.25  # a share, of any symptom
_WRONG_TABLE, _USELESS = 0.4, 0.75  # shares of misfit
_FEW_STEPS = 200  # before which any part may still be getting started
_VOTERS = 3  # rounds, so that one odd fit blames no model
_SAME_ACTIONS = 0.1  # of the spread of uniform ones
_STILL_FINDING = 0.05  # the share of the pairs tried that the last third of the steps added

MORE_STEPS = "Go on to about twice the steps."
BETTER_PLANNER = "Give it more iterations, a longer horizon or a higher gamma, or try another."
EXPLORE = "Raise explore_share, or use the default explorer, and take more steps."
_BETTER_MODEL = "Try a larger model or more updates, and check any reward function that you gave."


@dataclass
class Case:
    """What is known after a round.

    Args:
        steps: All the data in order, as states.
        rows: Those of the rounds so far, with this one's last.
        kept: The round of the agent that the run would return.
        chooses_memory: Whether the run may take what memory its data calls for.
    """

    problem: Problem
    steps: Transitions
    rows: list[Row]
    kept: int
    chooses_memory: bool

    def evident(self) -> Verdict | None:
        """What no trial of the policy could change."""
        if found := self._memory() or self._exact() or self._young():
            return found
        # A wrong model also misleads the explorer, so it may be why no reward was found.
        blind = self._no_signal()
        fault = self.model(readings=bool(blind)) or blind
        return fault and (self.same_actions() or fault)  # no model would make up for that

    def _memory(self) -> Verdict | None:
        row = self.rows[-1]
        held = max(row.get(f"memory/{kind}", 0) for kind in Lags._fields)
        # With noisy sensors, a still longer past may always predict a little better.
        enough = self.chooses_memory and 0 < held < LONGEST and not self.problem.pairs
        if enough or not row.get("memory/too_short"):
            return None
        found, *advice = row["memory/finding"].partition(MORE_MEMORY)
        evidence = f"A longer past predicts better on held-out parts of the {self.count}. {found}"
        return Verdict("memory", evidence.strip(), "".join(advice))

    def model(self, share: float = SERIOUS, *, readings: bool = False) -> Verdict | None:
        """A reading may be irrelevant, so misfit there only explains a failure that is known."""
        misfit, what = self.misfit("model"), "rewards and values"
        if readings and self.misfit("dynamics") > misfit:
            misfit, what = self.misfit("dynamics"), "readings"
        # A flaw that has cost nothing holds nothing back, unless the model is of no use at all.
        if misfit <= share or self.beats_controller or (misfit < _USELESS and self.clear_win):
            return None
        evidence = (
            f"On the {self.count} that it learned from, it misses {misfit:.0%} of what can be "
            f"predicted of the {what}."
        )
        return Verdict("model", evidence, _BETTER_MODEL)

    def misfit(self, of: str) -> float:
        return median(row.get(f"estimate/{of}_misfit") or 0 for row in self.rows[-_VOTERS:])

    def same_actions(self) -> Verdict | None:
        real = self.rows[-1]["real_steps"]
        spread = action_spread(
            self.steps[-real:] if real >= _FEW_STEPS else self.steps, self.problem
        )
        if (
            spread > _SAME_ACTIONS or self.has_baseline
        ):  # near one, actions are meant to vary little
            return None
        evidence = (
            f"In a given state the actions varied {spread:.0%} as much as random ones, so the "
            "data cannot show what another action would do."
        )
        return Verdict("exploration", evidence, EXPLORE)

    def untried(self) -> Verdict | None:
        if not self.problem.suits_table():  # a network generalises to the rest
            return None
        missing, pairs = untried(self.steps, self.problem)
        if missing <= SERIOUS * pairs:
            return None
        missed, known = untried(self.steps[: 2 * len(self.steps) // 3], self.problem)
        new = pairs - missing - (known - missed)
        evidence = (
            f"Of {pairs:,} choices in the states reached, {missing:,} were never tried, and the "
            f"last third of the steps tried {new:,} new ones."
        )
        if new > _STILL_FINDING * (pairs - missing):
            return Verdict("steps", evidence, MORE_STEPS)
        return Verdict("exploration", evidence, EXPLORE)

    def _exact(self) -> Verdict | None:
        """Where the true MDP is known, so is each part's share of the regret."""
        last = self.rows[-1]
        if last.get("regret/learned") is None or last.get("baseline/kept"):
            return None
        its = (row for row in reversed(self.rows) if row["round"] == self.kept)
        row = next((row for row in its if row.get("regret/solved") is not None), last)
        regret = (
            f"The policy's exact regret is {row['regret/learned']:.3g}, where the optimal return "
            f"is {row['return/optimal']:.3g}."
        )
        if row["regret/solved"]:
            return Verdict("none", regret, "More steps would gain little.")
        parts = {name: row[f"regret/from_{name}"] for name in ("planner", "model", "exploration")}
        cause = max(parts, key=parts.__getitem__)
        if cause == "planner":
            gains = f"An exact planner in the same model would gain {parts[cause]:.3g}."
            found = Verdict(cause, gains, BETTER_PLANNER)
        elif cause == "model":
            gains = f"The data's own frequencies, as the model, would gain {parts[cause]:.3g}."
            found = Verdict(cause, gains, _BETTER_MODEL)
        elif (misfit := row.get("regret/misfit") or 0) > _WRONG_TABLE:  # it misleads the explorer
            wrong = (
                f"The model foretells {misfit:.0%} fewer of its own steps than a true one would."
            )
            found = Verdict("model", wrong, _BETTER_MODEL)
        else:
            noisy = f"The best plan for the data's own frequencies still loses {parts[cause]:.3g}."
            found = self._no_signal() or self.untried() or Verdict("steps", noisy, MORE_STEPS)
        return Verdict(found.cause, f"{regret} {found.evidence}", found.advice)

    def _young(self) -> Verdict | None:
        if len(self.steps) >= _FEW_STEPS:
            return None
        evidence = f"Its {self.count} are too few to show a good policy, or a fault in any part."
        return Verdict("steps", evidence, f"Go on to at least {2 * _FEW_STEPS} steps.")

    def _no_signal(self) -> Verdict | None:
        if not lacks_signal(self.steps, self.problem):
            return None
        evidence = (
            f"In {self.count}, no state has paid more than another: the reward was constant, or "
            "only a price on the action."
        )
        advice = "Take more steps with the default explorer, or give logs that reach a reward."
        return Verdict("exploration", evidence, advice)

    @cached_property
    def course(self) -> Course | None:
        return Course.of(self.steps)

    @property
    def clear_win(self) -> bool:
        by_rewards = bool(self.course and self.course.clear_win) and not self._no_signal()
        return self.beats_controller or by_rewards

    @property
    def has_baseline(self) -> bool:
        return "baseline/kept" in self.rows[-1]

    @property
    def gain(self) -> Gain | None:
        return Gain.of(self.rows[-1])

    @property
    def beats_controller(self) -> bool:
        """The baseline, or else the controller that wrote the logs."""
        return self.gain.low > 0 if self.gain else not self.rows[-1].get("baseline/kept", True)

    @property
    def count(self) -> str:
        return f"{len(self.steps):,} steps"
