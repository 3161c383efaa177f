"""Which discrete columns hold quantities, such as a stock or an order, and not categories."""

import numpy as np

from mbrl_il.data import Transitions
from mbrl_il.identification.regression import standardised
from mbrl_il.problem import Problem, Quantities

_FEW = 15  # values, up to which each can be learned by itself
_ROWS, _DEGREE = 2000, 3
_REPEATS = 30  # rows whose value came before, without which jumps look like noise
_TREND, _JUMPS = 0.2, 0.1  # shares of a target's variance: the least, and the most
_EXACT = 1e-3  # a share of the variance that is not worth explaining
_FEWEST_CHANGES = 10  # the number of a cell in a grid changes in fewer ways


def quantities(
    rows: Transitions, problem: Problem, known: Quantities, *, table: bool
) -> Quantities:
    """`known`, and the many-valued columns along which what follows changes smoothly.

    An action is made of quantities as a whole. A `table` is given up only for such an action.
    """
    sizes, width = (*problem.observations.sizes, *problem.actions.sizes), problem.observations.width
    large = {column for column, size in enumerate(sizes) if size > _FEW}
    if not large or rows.action_mask is not None:
        return known
    some = rows[:: 1 + len(rows) // _ROWS]
    obs, action, reward, reached = (
        each.double().numpy(force=True)
        for each in (some.obs, some.action, some.reward, some.next_obs)
    )
    inputs, targets = np.c_[obs, action].T, standardised(np.c_[reached, reward].T)
    smooth = {column for column in large if _is_smooth(column, inputs, targets)}
    acting = {column for column in large if column >= width}
    acts = known.action or bool(acting and acting <= smooth)
    if table and not acts:
        return known
    moving = (c for c in smooth - acting if len({*(reached - obs)[:, c]}) >= _FEWEST_CHANGES)
    return Quantities(tuple(sorted({*known.observations, *moving})), acts)


def _is_smooth(column: int, inputs: np.ndarray, targets: np.ndarray) -> bool:
    """Whether a cubic in the column explains much, and its single values little more."""
    _, value, counts = np.unique(inputs[column], return_inverse=True, return_counts=True)
    repeats = len(value) - len(counts)
    if repeats < _REPEATS or len(counts) <= _FEW:
        return False
    left = _residuals(inputs, targets)
    total = (_residuals(np.delete(inputs, column, 0), targets) ** 2).sum(1)
    unexplained = (left**2).sum(1)
    between = np.array([(np.bincount(value, each) ** 2 / counts).sum() for each in left])
    by_chance = (unexplained - between) * len(counts) / repeats
    trend, jumps = total - unexplained, between - 2 * by_chance
    total = np.maximum(total, _EXACT * len(value))
    return bool((trend > _TREND * total).any() and (jumps < _JUMPS * total).all())


def _residuals(inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """What is left of each target after a cubic in each input: [targets, rows]."""
    powers = [standardised(inputs) ** power for power in range(1, _DEGREE + 1)]
    design = np.vstack([np.ones(targets.shape[1]), *powers]).T
    return targets - (design @ np.linalg.lstsq(design, targets.T)[0]).T
