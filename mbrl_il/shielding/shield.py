"""Model-predictive shielding (Bastani, 2021): an action is sent only if, after it, the baseline
could take over and stay within the limits. Otherwise it is moved toward the baseline's.
"""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

from mbrl_il.core import Policy
from mbrl_il.masking.policy import MaskedPolicy
from mbrl_il.randomness import Rng, uniform
from mbrl_il.shielding.limits import Excess, usual_room
from mbrl_il.shielding.posterior import Posterior
from mbrl_il.spaces import Codec

DITHER = 0.02  # of an action's range; five times that is the chance of a random discrete action
_SHARES = (0.75, 0.5, 0.25, 0.1)  # of the way from the baseline's action to the wished one
_DEVIATIONS = 4.5  # that a limit must lie beyond the expected path
_APPROACH = 0.6  # of the least room left so far, which the expected path must keep
_LEAST_ROOM = 0.02  # of the usual room, for the errors that a model does not know it makes


class LookAhead(nn.Module):
    """Measures the room that is left if the baseline takes over after an action.

    Args:
        excess: How far a step is past each limit.
        seen: That, for each real step so far.
        shocks: The posterior's noise. It is fixed, so that the shield is deterministic.
    """

    def __init__(
        self, posterior: Posterior, backup: Policy, excess: Excess, seen: Tensor, shocks: Tensor
    ) -> None:
        super().__init__()
        self.posterior, self.backup, self.excess, self.shocks = posterior, backup, excess, shocks
        self.steps = len(shocks)
        self.unit = usual_room(seen)
        self.kept = torch.maximum(-_APPROACH * seen.amax(0), _LEAST_ROOM * self.unit)

    def margin(self, state: Tensor, action: Tensor) -> Tensor:
        """[B]: as a share of the room that the baseline usually has. Below 0, it is too little."""
        return self.margins(state, action, state.new_full((1,), _DEVIATIONS))

    def margins(self, state: Tensor, action: Tensor, deviations: Tensor) -> Tensor:
        """`margin`, where each row allows for its own number of `deviations` [B]."""
        path = self.paths(state, action)
        mean = path.mean(1)
        spread = (path - mean[:, None]).square().mean(1).sqrt()
        worst = mean + torch.maximum(deviations[:, None] * spread, self.kept)
        # The path must end at rest or turning back: its last drift may go on as long again.
        drift = mean[-1] - mean[-1 - self.steps // 4]
        nearest = torch.maximum(worst.amax(0), worst[-1] + 4 * drift)
        return -(nearest / self.unit).amax(-1)

    def paths(self, state: Tensor, action: Tensor) -> Tensor:
        """The excess over each limit: [steps, draws, B, limits]."""
        states, actions = self.posterior.roll_out(
            self.backup.act, state, action, self.shocks[: self.steps]
        )
        plain = states[..., : self.posterior.width]
        return self.excess(plain[:-1], actions, plain[1:])

    def preferences(self, state: Tensor) -> Tensor:
        """The margin of every discrete action: [B, actions]. It picks a masked one's stand-in."""
        rows = self.posterior.problem.actions.all_rows()
        tries = rows + torch.zeros_like(state[:, None, :1])
        states = state[:, None].expand(-1, self.posterior.problem.actions.count, -1)
        margin = self.margin(states.flatten(0, 1), tries.flatten(0, 1))
        return margin.reshape(-1, self.posterior.problem.actions.count)


class Shield(nn.Module):
    """Lets an action go only `reach` of the way from the baseline's, and keeps it to the limits.

    So any policy starts as the baseline's copy, and takes over as the reach grows to 1. For
    discrete actions, `reach` is the share of the sampled steps that may differ from the baseline's.
    Before there is any data it is None, and only the baseline acts.
    """

    def __init__(
        self,
        actions: Codec,
        backup: Policy,
        reach: Tensor | None = None,
        look_ahead: LookAhead | None = None,
    ) -> None:
        super().__init__()
        self.actions, self.backup, self.reach, self.look_ahead = actions, backup, reach, look_ahead

    def forward(self, state: Tensor, wish: Tensor, rng: Rng | None = None) -> tuple[Tensor, Tensor]:
        """The actions to send, and whether each was handed over, in whole or in part: [B, 1].

        With `rng`, the baseline's action is dithered wherever the expected path allows it. A model
        that is too unsure to pass anything would otherwise never learn.
        """
        base = self.backup.act(state)
        if self.reach is None:
            wish = base if rng is None else dither(self.actions, base, rng)
        elif not self.actions.finite:
            wish = self.within_reach(base, wish)
        elif rng is not None:
            wish = wish.where(uniform((state.shape[0], 1), rng) < self.reach, base)
        if self.look_ahead is None:
            return wish, torch.zeros_like(wish[:, :1], dtype=torch.bool)
        shares = () if self.actions.finite else _SHARES
        tries = [wish, *(base + share * (wish - base) for share in shares)]
        deviations = [_DEVIATIONS] * len(tries)
        if rng is not None:
            tries, deviations = [*tries, dither(self.actions, base, rng)], [*deviations, 0.0]
        passed = self._passes(state, torch.stack(tries, 1), torch.tensor(deviations).to(state))
        sent = base
        for index in reversed(range(len(tries))):
            sent = tries[index].where(passed[:, index : index + 1], sent)
        return sent, ~passed[:, :1]

    def within_reach(self, base: Tensor, wish: Tensor) -> Tensor:
        if self.reach is None:
            return base
        return wish if self.actions.finite else base + self.reach * (wish - base)

    def _passes(self, state: Tensor, tries: Tensor, deviations: Tensor) -> Tensor:
        """Whether each of `tries` [B, K, ·] may be sent: [B, K]. After a pass, it may say no."""
        if torch.compiler.is_compiling() or torch.jit.is_tracing() or len(state) == 1:
            return self._check(state, tries, deviations)
        # Most wishes pass, so a batch is faster if only the others try the rest.
        passed = torch.zeros_like(tries[..., 0], dtype=torch.bool)
        passed[:, :1] = self._check(state, tries[:, :1], deviations[:1])
        if len(deviations) > 1 and (rows := ~passed[:, 0]).any():
            passed[rows, 1:] = self._check(state[rows], tries[rows, 1:], deviations[1:])
        return passed

    def _check(self, state: Tensor, tries: Tensor, deviations: Tensor) -> Tensor:
        assert self.look_ahead
        spread = torch.zeros_like(tries[..., :1])
        states, each = state[:, None] + spread, deviations + spread[..., 0]
        margin = self.look_ahead.margins(states.flatten(0, 1), tries.flatten(0, 1), each.flatten())
        return margin.reshape_as(each) >= 0  # so NaN does not pass


class ShieldedPolicy(Policy):
    """`policy`, behind `shield`."""

    def __init__(self, policy: Policy, shield: Shield) -> None:
        self.policy, self.shield = policy, shield

    def act(self, obs: Tensor, rng: Rng | None = None) -> Tensor:
        return self.shield.forward(obs, self.policy.act(obs, rng), rng)[0]

    @property
    def preferences(self) -> Callable[[Tensor], Tensor] | None:
        return getattr(self.shield.look_ahead or self.policy, "preferences", None)

    def probabilities(self, obs: Tensor, actions: Codec) -> Tensor:
        """As far as the look-ahead lets every action pass, which it does on a finite problem."""
        base, reach = self.shield.backup.probabilities(obs, actions), self.shield.reach
        if reach is None:
            return base.lerp(torch.full_like(base, 1 / actions.count), 5 * DITHER)
        return base.lerp(self.policy.probabilities(obs, actions), reach)


def bare(policy: Policy) -> Policy:
    """`policy` without its shield, for whoever applies that once, after any noise."""
    if isinstance(policy, MaskedPolicy) and isinstance(inner := policy.policy, ShieldedPolicy):
        policy = copy.copy(policy)
        policy.policy = inner.policy
    return policy.policy if isinstance(policy, ShieldedPolicy) else policy


def distance(shield: Shield, state: Tensor, action: Tensor) -> Tensor:
    """From the baseline's action, as a share of the range; 0 or 1 for discrete actions: [B]."""
    actions, apart = shield.actions, (action - shield.backup.act(state)).abs()
    apart = apart.clamp(max=1) if actions.finite else apart / (actions.high - actions.low)
    return apart.nan_to_num(0).amax(-1)


def dither(actions: Codec, action: Tensor, rng: Rng) -> Tensor:
    if actions.finite:
        swap = uniform((action.shape[0], 1), rng) < 5 * DITHER
        return actions.sample((action.shape[0],), rng).where(swap, action)
    noise = DITHER * (actions.high - actions.low) * (2 * uniform(action.shape, rng) - 1)
    return (action + noise).clamp(actions.low, actions.high)
