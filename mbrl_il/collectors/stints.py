"""Collection as a pure function, for a system that runs the policy itself.

`EpisodeCollector` and its explorers remember who is acting, and what they meant to do next. Here
that memory is a few numbers, which the caller passes from each step to the next.
"""

import copy
import math
from collections.abc import Callable

import torch
from torch import Tensor

from mbrl_il.collectors.episodes import Curious, CuriousPolicy, NoisyPolicy, slack
from mbrl_il.core import Explorer, Policy
from mbrl_il.policies import UniformPolicy
from mbrl_il.randomness import Rng, uniform
from mbrl_il.spaces import Codec

Legal = Callable[[Policy, Tensor, Tensor], Tensor]  # who wishes, the states, the wish -> the action
_LOUDEST = 6.0  # deviations; more noise than that came from a damaged state


class Held(UniformPolicy):
    """In `Stints`, each uniform action is held for up to `longest` steps (Dabney and others, 2021).

    Noise that changes at every step cancels out before it can move a slow system.
    """

    def __init__(self, actions: Codec, longest: int) -> None:
        super().__init__(actions)
        self.longest = longest


def without_search(explorer: Explorer | None, policy: Policy) -> Policy:
    """`policy`, unless it is the curious explorer's search, which no file can hold."""
    if isinstance(explorer, Curious) and type(policy) in (CuriousPolicy, UniformPolicy):
        return Held(explorer.problem.actions, 2 * explorer.horizon)
    return policy


class Stints:
    """`own` and `explorer` take turns, so that `share` of the steps explore.

    Each episode begins at a random point of the cycle. The turns grow with the steps `taken`.
    """

    def __init__(
        self, own: Policy, explorer: Policy, share: float, actions: Codec, taken: int
    ) -> None:
        self.own, self.explorer, self.share, self.actions = own, explorer, share, actions
        self.pace = share * (1 - share) / slack(taken)  # a turn is one slack ahead at its end
        self._parts = [1, 1, actions.width]  # the place in the cycle, plus 1; the explorer's own
        self.width = sum(self._parts)

    def step(
        self, state: Tensor, carried: Tensor, rng: Rng, legal: Legal | None = None
    ) -> tuple[Tensor, Tensor]:
        """The action, and what to carry to the next step. Zeros begin an episode."""
        legal = legal or _as_wished
        place, left, kept = carried.split_with_sizes(self._parts, 1)
        place = torch.where(place >= 1, place + self.pace, uniform(place.shape, rng))
        place = place - place.floor()
        if self.share == 0:
            return legal(self.own, state, self.own.act(state, rng)), carried
        action, left, kept = self._explore(state, left, kept, rng)
        action = legal(self.explorer, state, action)
        if self.share < 1:
            own = legal(self.own, state, self.own.act(state, rng))
            action = torch.where(place < self.share, action, own)
        return action, torch.cat([place + 1, left, kept], 1)

    def _explore(
        self, state: Tensor, left: Tensor, kept: Tensor, rng: Rng
    ) -> tuple[Tensor, Tensor, Tensor]:
        explorer = self.explorer
        if isinstance(explorer, NoisyPolicy):
            explorer = copy.copy(explorer)
            explorer.noise = kept.clamp(-_LOUDEST, _LOUDEST)
            return explorer.act(state, rng), left, explorer.noise
        action = explorer.act(state, rng)
        if isinstance(explorer, Held):
            length = (math.log(explorer.longest) * uniform(left.shape, rng)).exp().floor()
            holds = (left >= 1) & (left < explorer.longest)
            action = kept = torch.where(holds, kept, action)
            left = torch.where(holds, left, length) - 1
        return action, left, kept


def _as_wished(policy: Policy, state: Tensor, wished: Tensor) -> Tensor:
    return wished
