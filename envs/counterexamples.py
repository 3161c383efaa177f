"""Small MDPs on which the paper's printed statements fail. `to_env()` makes any of them an env."""

import numpy as np

from mbrl_il import FiniteMDP

GAMMA = 0.9


def leak() -> tuple[FiniteMDP, FiniteMDP]:
    """(real, model). The start pays 1: for ever, but the model ends with probability 0.01."""
    real, model = (
        FiniteMDP([[[1 - p, p]], [[0, 1]]], [[1], [0]], GAMMA, start=0, terminated=[False, True])
        for p in (0, 0.01)
    )
    return real, model


def fork(lead_in: int = 0) -> FiniteMDP:
    """After `lead_in` states, action 0 pays 0 and enters a +1 loop; 1 pays 0.01 for a -1 loop."""
    good, bad = lead_in + 1, lead_in + 2
    successors = [[state + 1] * 2 for state in range(lead_in)]
    successors += [[good, bad], [good, good], [bad, bad]]
    rewards = [[0.0, 0.0]] * lead_in + [[0, 0.01], [1, 1], [-1, -1]]
    return FiniteMDP(np.eye(bad + 1)[successors], rewards, GAMMA, start=0)


def trap() -> tuple[FiniteMDP, FiniteMDP]:
    """(real, model). Action 0 leads to a state that pays 1 and ends; 1 pays 0.01 and ends.

    In the model both end at once, so its policy never meets the model's error.
    """
    rewards, ends = [[0, 0.01], [1, 1], [0, 0]], [False, False, True]
    real, model = (
        FiniteMDP(np.eye(3)[[[after, 2], [2, 2], [2, 2]]], rewards, GAMMA, start=0, terminated=ends)
        for after in (1, 2)
    )
    return real, model
