"""What logs alone show of an agent, and what would show more."""

from collections.abc import Sequence

from torch import Tensor

from mbrl_il.gain import Gain
from mbrl_il.offline.caution import Caution
from mbrl_il.verdict import Verdict

DITHER = 0.1  # a deviation as a share of the range, or a share of the steps: as docs/history.md has
_STEPS = 2000  # of the logs on which that dither was tried


def judge_logs(caution: Caution, level: float | None, gain: Gain, names: Sequence[str]) -> Verdict:
    """It is never `none`, since no step of the agent's own has been seen."""
    found = caution.behaviour
    faint = ~found.varied if gain.low > 0 else found.spread < DITHER / 2
    evidence = " ".join([*_variation(caution, names), _agent(level), _outcome(gain)])
    if faint.any():
        return Verdict("exploration", evidence, _dither(caution, faint, names))
    if gain.low > 0:
        return Verdict("unknown", evidence, "Try it on the system, and learn from that log too.")
    advice = "The controller may be hard to beat. More logs, or a wider dither, would tell."
    return Verdict("unknown", evidence, advice)


def _variation(caution: Caution, names: Sequence[str]) -> list[str]:
    found, said = caution.behaviour, []
    size = "on {:.1%} of the steps" if caution.actions.finite else "by {:.1%} of its range"
    for moved, opening, ending in (
        (False, "never varied given the state", ", so the logs cannot show what another would do"),
        (True, "varied given the state", ""),
    ):
        each = zip(names, found.spread.tolist(), found.varied.tolist(), strict=True)
        if its := [f"{name} {size.format(x)}" for name, x, varied in each if varied == moved]:
            said.append(f"The logged actions {opening} ({', '.join(its)}){ending}.")
    return said


def _agent(level: float | None) -> str:
    if level is None:
        return "The agent is the planner's own policy."
    if level:
        return "The agent keeps near the logged controller, and within the logged states."
    return "The agent is a copy of the logged controller."


def _outcome(gain: Gain) -> str:
    if gain.low > 0:
        return "The logs show that it is better than that controller, but it has not been tried."
    if gain.high < 0:
        return "The logs show that it is worse than that controller."
    return "No gain over that controller is shown."


def _dither(caution: Caution, faint: Tensor, names: Sequence[str]) -> str:
    actions, columns = caution.actions, faint.nonzero()[:, 0].tolist()
    if actions.finite:
        chosen = " and ".join(names[column] for column in columns)
        change = f"choose {chosen} at random on {2 * DITHER:.0%} of the steps"
    else:
        sizes = (DITHER * (actions.high - actions.low)).tolist()
        amounts = [f"{float(f'{x:.2g}'):g}" if x else "a tenth of its range" for x in sizes]
        each = (f"{amounts[column]} to {names[column]}" for column in columns)
        change = f"add random dither with a deviation of about {' and '.join(each)}"
    return f"To settle it, {change}, as far as that is safe, and log some {_STEPS:,} steps."
