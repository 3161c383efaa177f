"""A policy whose deterministic action does not swing with each round's model."""

import torch
from torch import Tensor, nn

from mbrl_il.core import Policy
from mbrl_il.networks import frozen_copy
from mbrl_il.planners.actors import Actor
from mbrl_il.randomness import Rng

_NEWEST_SHARE = 0.25


class SteadyPolicy(Policy, nn.Module):
    """Samples from the latest actor, and acts deterministically by a running mean of the actors.

    Each actor leans on the errors of its own round's model, which the mean evens out. Sampling
    from the mean too would slow the search for a better gait.
    """

    def __init__(self, actor: Actor, earlier: "SteadyPolicy | None") -> None:
        super().__init__()
        self.latest, self.mean = frozen_copy(actor), frozen_copy(actor)
        if earlier is not None:
            before = earlier.mean.state_dict()
            for name, tensor in self.mean.state_dict().items():
                tensor.copy_(torch.lerp(before[name], tensor, _NEWEST_SHARE))

    def act(self, obs: Tensor, rng: Rng | None = None) -> Tensor:
        return self.mean.act(obs) if rng is None else self.latest.act(obs, rng)
