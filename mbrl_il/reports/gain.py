"""What a run's last row says of its gain, in words."""

from mbrl_il.gain import Gain
from mbrl_il.metrics import Row


def describe_gain(row: Row) -> tuple[str, ...]:
    """A claim that the interval supports, and the figures. Nothing if the run has no gain."""
    if not (gain := Gain.of(row)):
        return ()
    other = "the baseline" if "baseline/kept" in row else "the logged controller"
    claim = (
        "Better than" if gain.low > 0 else "Worse than" if gain.high < 0 else "Not shown to beat"
    )
    return f"{claim} {other}.", f"The gain in return is {gain}."
