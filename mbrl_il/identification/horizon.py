"""Whether the task has a finite horizon that its observation does not show."""

from torch import Tensor

from mbrl_il.data import Transitions
from mbrl_il.identification.dependence import Dependence
from mbrl_il.identification.held_out import Lags, improvement
from mbrl_il.identification.memory import BETTER, NOTABLE
from mbrl_il.randomness import Rng

_EPISODES = 3  # that must have ended at the same step
_CHANCE = 1e-4  # that failures at random would tie so
_TELLING = 2.0  # the factor by which a clock must lower a held-out error


def hidden_horizon(dependence: Dependence, time_limit: float, rng: Rng) -> int:
    """The step at which the longest episodes end, if the agent needs a clock for it; else 0.

    It does if they terminate there. An episode that is only truncated may be a piece of an endless
    task, so then the env must do that itself, before `time_limit`, and behave by the clock.
    """
    rows, ages = dependence.rows, dependence.rows.ages()
    horizon = int(ages.max()) + 1
    last = ages == horizon - 1
    if horizon < 2 or (last & (rows.terminated | rows.truncated)).sum() < _EPISODES:
        return 0
    if _is_shown(rows, last):
        return 0
    if rows.terminated[last].all():
        # Where episodes fail early anyway, the longest ones can tie.
        late = rows.terminated[(2 * ages >= horizon - 2) & ~last]
        return horizon if ((late.sum() + 1) / (len(late) + 2)) ** last.sum() < _CHANCE else 0
    own = horizon < time_limit and bool((rows.step[last] == horizon - 1).all())
    return horizon if own and _follows_clock(dependence, rng) else 0


def _is_shown(rows: Transitions, last: Tensor) -> bool:
    """Whether one column tells the last step from all others, as a clock or a limit does."""
    final, others = rows.next_obs[last], rows.next_obs[~last]
    low, high = final.aminmax(dim=0)
    return bool(((others < low) | (others > high)).all(0).any())


def _follows_clock(dependence: Dependence, rng: Rng) -> bool:
    """Whether the step's number predicts what the observation does not, as well as the past.

    Where episodes run alike, it also helps a fit that is merely poor, so a network must fail too.
    """
    clocked = Dependence(dependence.rows, dependence.problem, clocked=True)
    for target in range(dependence.predicted):
        plain = dependence.finding(target, Lags()).errors
        if improvement(plain, 0, NOTABLE) > _TELLING:
            timed = clocked.finding(target, Lags()).errors
            if improvement(plain, timed, NOTABLE) > _TELLING:
                past = dependence.finding(target, dependence.deepest).errors
                if improvement(timed, past, NOTABLE) > BETTER:
                    continue
                network = dependence.network_errors(target, Lags(), rng)
                if improvement(network, timed, NOTABLE) > _TELLING:
                    return True
    return False
