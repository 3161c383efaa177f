"""The linear system behind a policy's values and its occupancy."""

import numpy as np
from scipy import sparse
from scipy.sparse import linalg

_DENSE_STATES = 128  # up to here, LAPACK takes less time than building a sparse system
_DIRECT_STATES = 1000  # up to here, even a factor that fills in completely is cheap
_KRYLOV_STEPS = 200
_RESIDUAL = 1e-14  # relative to the solution


def discounted_sum(chain: sparse.sparray, gamma: float, source: np.ndarray) -> np.ndarray:
    """Σ (γ·chain)ᵗ source, to rounding error."""
    states = len(source)
    if states <= _DENSE_STATES:
        return np.linalg.solve(np.eye(states) - gamma * chain.toarray(), source)
    system = sparse.eye_array(states, format=chain.format) - gamma * chain
    # A chain that mixes fast has dense factors, but few Krylov steps solve it. One that mixes
    # slowly is local, like a grid, and has sparse factors.
    if states > _DIRECT_STATES and (scale := np.abs(source).max()):
        guess = np.cos(np.arange(states))  # a sparse first residual would break BiCGSTAB down
        with np.errstate(all="ignore"):
            found, _ = linalg.bicgstab(
                system, source / scale, guess, rtol=_RESIDUAL / 10, maxiter=_KRYLOV_STEPS
            )
        if np.abs(system @ found - source / scale).max() <= _RESIDUAL * np.abs(found).max():
            return found * scale
    return linalg.spsolve(system, source)
