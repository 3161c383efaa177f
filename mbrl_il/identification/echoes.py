"""Channels that only repeat the past, as a list of open orders or a stack of frames does."""

import torch

from mbrl_il.data import Transitions

_ROWS = 500
_FEWEST_VALUES = 10  # among fewer, some other channel would match by chance


def echoes(rows: Transitions) -> set[int]:
    """Columns in which each next value is one of the observation's or the action's numbers.

    They are a memory already, so their own past would only widen a window.
    """
    some = rows[:: 1 + len(rows) // _ROWS]
    sources, reached = torch.cat([some.obs, some.action], -1).sort().values, some.next_obs
    places = torch.searchsorted(sources, reached.contiguous()).clamp(max=sources.shape[1] - 1)
    repeats = (sources.gather(1, places) == reached).all(0)
    changes = (reached - some.obs).sort(0).values
    varied = (changes[1:] != changes[:-1]).sum(0) >= _FEWEST_VALUES
    return set((repeats & varied).nonzero()[:, 0].tolist())
