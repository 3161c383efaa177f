"""Says in one sentence what holds a run back."""

from collections import Counter
from dataclasses import dataclass

from mbrl_il.runs.metrics import Row

_RECENT = 5  # rounds that vote, since one round's estimates are noisy
_SENTENCES = {
    "model": "The model is holding this run back.",
    "planner": "The planner is holding this run back.",
    "exploration": "Exploration is holding this run back.",
    "none": "Nothing is clearly holding this run back.",
    "unknown": "This run has no tracked round, so there is no diagnosis.",
}
_ADVICE = {
    "model": "It misses what its own data shows. Try a larger one, more updates or another loss.",
    "planner": "Better actions exist in what was learned. Give it more iterations, or try another.",
    "exploration": "The data does not yet show what a better policy needs. Take more real steps, "
    "or raise explore_share.",
}


@dataclass(frozen=True)
class Diagnosis:
    culprit: str  # a key of _SENTENCES
    evidence: str = ""

    @property
    def sentence(self) -> str:
        return _SENTENCES[self.culprit]

    @property
    def advice(self) -> str:
        return _ADVICE.get(self.culprit, "")


def diagnose(rows: list[Row]) -> Diagnosis:
    """From the last round where the regret is exact, and from the last few elsewhere."""
    tracked = [row for row in rows if row.get("bottleneck") in _SENTENCES]
    if not tracked:
        return Diagnosis("unknown")
    last = tracked[-1]
    if "regret/learned" in last:
        return Diagnosis(
            last["bottleneck"],
            f"The last policy's exact regret is {last['regret/learned']:.3g}, where the optimal "
            f"return is {last['return/optimal']:.3g}.",
        )
    recent = [row["bottleneck"] for row in tracked[: -_RECENT - 1 : -1]]
    culprit, votes = Counter(recent).most_common(1)[0]  # a tie goes to the latest
    return Diagnosis(
        culprit, f"This is an estimate, from {votes} of the last {len(recent)} rounds."
    )
