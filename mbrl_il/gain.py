"""How much better an agent is than the controller that it would replace."""

import math
from dataclasses import dataclass

from mbrl_il.intervals import MIN_SAMPLES, Estimate, student_t
from mbrl_il.metrics import Row, json_safe

Sample = tuple[float, float, int]  # of returns: their mean, deviation and number


@dataclass(frozen=True)
class Gain(Estimate):
    """An episode's return less the baseline's, or less that of the controller that wrote the logs.

    An end of the 95% interval is infinite where the data does not bound it.
    """

    steps: int = 0  # that such an episode lasts, unless it terminates

    def __str__(self) -> str:
        bounded = math.isfinite(self.low) and math.isfinite(self.high)
        ends = f"95% interval {self.low:+.3g} to {self.high:+.3g}" if bounded else "no interval"
        return f"{self.mean:+.3g} in {self.steps:,} steps ({ends})"

    def row(self) -> Row:
        return json_safe({f"gain/{name}": number for name, number in vars(self).items()})

    @staticmethod
    def of(row: Row) -> "Gain | None":
        """The inverse of `row`."""
        if row.get("gain/mean") is None:
            return None
        given = {key.removeprefix("gain/"): x for key, x in row.items() if key.startswith("gain/")}
        return Gain(**{name: number for name, number in given.items() if number is not None})

    @staticmethod
    def between(new: Sample, old: Sample, steps: int) -> "Gain":
        """From real episodes of each, by Welch's method."""
        mean, fewest = float(new[0] - old[0]), min(new[2], old[2])
        if fewest < 2 or (fewest < MIN_SAMPLES and not (new[1] and old[1])):
            return Gain(mean, steps=steps)  # a few equal returns say nothing of their spread
        variances = [(deviation**2 / count, count) for _, deviation, count in (new, old)]
        total = sum(each for each, _ in variances) + 1e-30
        freedom = total**2 / (sum(each**2 / (count - 1) for each, count in variances) + 1e-60)
        margin = student_t(max(freedom, 1)) * math.sqrt(total)
        return Gain(mean, mean - margin, mean + margin, steps)
