"""Fits a linear controller to its logged outputs, which saturate at ±1 and may be dithered."""

import numpy as np

_NEWTON_STEPS, _LEAST_NOISE = 8, 1e-4
_PRIOR = 1.0  # the deviation of a standardised input's weight
# How much of a step's dither the loop forgets by the next: all of it, if it has an integrator.
_FORGETTING = (0.0, 0.5, 0.8, 0.95, 1.0)


def fit_outputs(
    inputs: np.ndarray, outputs: np.ndarray, usual: np.ndarray, linked: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The weights, which stay `usual` as far as the rows leave them open, and each row's error.

    Args:
        linked: Whether each row follows the last, if `inputs` hold the last output. That includes
            its dither, which the controller itself never saw. So the errors are a moving average,
            and plain least squares would take an integrator for a leaky one.
    """
    if not len(outputs):
        return usual, outputs
    if linked is None:
        return _censored(inputs, outputs, usual)
    free = np.abs(outputs) < 1
    linked = (linked & np.roll(free, 1))[free]
    weights, errors = _censored(inputs, outputs, usual)
    if free.sum() < 2 * len(usual):
        return weights, errors
    for share in _FORGETTING[1:]:
        whitened, scale = _whitened(np.column_stack([inputs, outputs])[free], share * linked)
        x, y = whitened[:, :-1], whitened[:, -1]
        tried = _ridge(x, y, np.ones(len(y)), usual, errors[free].std())
        others = outputs - (inputs @ tried).clip(-1, 1)
        others[free] = (y - x @ tried) * scale
        if others @ others < errors @ errors:
            weights, errors = tried, others
    return weights, errors


def _censored(x: np.ndarray, y: np.ndarray, usual: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Tobit regression: a saturated output says only that the controller wanted at least that."""
    from scipy.special import erfcx  # slow to load

    free, side = np.abs(y) < 1, np.sign(y)
    weights, noise = _ridge(x, y, 1.0 * free, usual, _LEAST_NOISE), 0.1
    for _ in range(_NEWTON_STEPS if not free.all() else 1):
        wanted = x @ weights
        if (spare := free.sum() - len(usual)) > 0:
            noise = max(np.sqrt(np.square(y - wanted)[free].sum() / spare), _LEAST_NOISE)
        beyond = ((side * wanted - 1) / noise).clip(-1e3, 8)
        hazard = np.sqrt(2 / np.pi) / erfcx(-beyond / np.sqrt(2))
        pulled = np.where(beyond > -1e3, wanted + side * noise / (hazard + beyond), y)
        trust = np.where(free, 1, hazard * (hazard + beyond))
        weights = _ridge(x, np.where(free, y, pulled), trust, usual, noise)
    return weights, y - (x @ weights).clip(-1, 1)


def _ridge(
    x: np.ndarray, y: np.ndarray, trust: np.ndarray, usual: np.ndarray, noise: float
) -> np.ndarray:
    weighted, penalty = x.T * trust, (max(noise, _LEAST_NOISE) / _PRIOR) ** 2 * np.eye(len(usual))
    return usual + np.linalg.solve(weighted @ x + penalty, weighted @ (y - x @ usual))


def _whitened(columns: np.ndarray, shared: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For errors that each undo the `shared` part of the last: the innovations, and their scale."""
    from scipy.linalg import cholesky_banded, solve_banded

    bands = np.stack([np.full(len(shared), 1 + shared.max() ** 2), np.append(-shared[1:], 0)])
    factor = cholesky_banded(bands, lower=True)
    return solve_banded((1, 0), factor, columns), factor[0]
