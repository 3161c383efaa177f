"""How the return of imagined rollouts depends on an actor, for each kind of action."""

from collections.abc import Iterator

import torch
from torch import Tensor

from mbrl_il.core import Model, Step, Value
from mbrl_il.planners.actors import CategoricalActor, GaussianActor
from mbrl_il.planners.imagination import Rollout
from mbrl_il.randomness import Rng, integers

_MINIBATCHES = 2


class Pathwise:
    """Continuous actions are differentiable, so the gradient runs through the whole rollout."""

    def __init__(self, actor: GaussianActor, model: Model, rng: Rng) -> None:
        self.actor, self.model, self.rng = actor, model, rng
        self.actions: list[Tensor] = []
        self.draws: list[Tensor] = []

    def advance(self, obs: Tensor) -> Step:
        action, draw = self.actor.draw(obs, self.rng)
        self.actions.append(action)
        self.draws.append(draw)
        return _tracked(self.model.sample(obs, action, self.rng))

    def objectives(
        self, gain: Tensor, rollout: Rollout, ahead: Value
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """For each update of the actor: a number with the gradient of `gain`, and the entropy.

        `ahead` is the discounted value of a next state.
        """
        if self.actor.inputs.codec.categorical:
            gain = gain + self._through_chances(gain, rollout, ahead)
        yield gain, _mean(self.actor.entropy(torch.stack(self.draws)), rollout.alive()[:-1])

    def _through_chances(self, gain: Tensor, rollout: Rollout, ahead: Value) -> Tensor:
        """No gradient passes through a discrete column, but one does through its probability."""
        (of_reward,) = torch.autograd.grad(gain, rollout.reward, retain_graph=True)
        drawn = self.model.predict(
            rollout.obs[:-1].flatten(0, 1), torch.cat(self.actions), self.rng
        )
        with torch.no_grad():
            baseline = (rollout.continues * ahead(rollout.obs[1:])).reshape(-1, 1)
            lift = drawn.continues * ahead(drawn.next_obs) - baseline
        return of_reward.flatten() @ (drawn.prob * lift).sum(-1)


class Rivals:
    """Each discrete action meets a rival, which differs in one column. The model tells what the
    rival would change under the same random draws, and the rollout's gradient what that is worth.
    """

    def __init__(self, actor: CategoricalActor, model: Model, rng: Rng) -> None:
        self.actor, self.model, self.rng = actor, model, rng
        self.actions: list[Tensor] = []
        self.parts: list[Tensor] = []

    def advance(self, obs: Tensor) -> Step:
        with torch.no_grad():
            self.actions.append(self.actor.act(obs, self.rng))
        step = _tracked(self.model.sample(obs, self.actions[-1], self.rng))
        self.parts += [step.next_obs, step.reward, step.continues]
        return step

    def objectives(
        self, gain: Tensor, rollout: Rollout, ahead: Value
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """As `Pathwise.objectives`. One rollout pays for several updates."""
        actor, codec, rng = self.actor, self.actor.actions, self.rng
        obs, alive = rollout.obs[:-1].detach().flatten(0, 1), rollout.alive()[:-1].flatten()
        action = torch.cat(self.actions)
        column = integers(codec.width, (len(obs), 1), rng)
        size, low = actor.sizes[column], codec.low[column]
        turn = 1 + integers(2**30, column.shape, rng) % (size - 1).clamp(min=1)
        other = (action.gather(1, column) - low + turn) % size
        worth = self._worth(gain, obs, action, action.scatter(1, column, other + low), ahead)
        worth = worth * (size[:, 0] - 1) * codec.width * _MINIBATCHES
        place = column * max(codec.sizes) + other.long()
        order = torch.randperm(len(obs), generator=rng, device=rng.device)
        for rows in order.chunk(_MINIBATCHES):
            logits = actor.logits(obs[rows])
            chance = logits.softmax(-1).flatten(1).gather(1, place[rows])[:, 0]
            yield chance @ worth[rows], _mean(actor.entropy(logits), alive[rows])

    def _worth(
        self, gain: Tensor, obs: Tensor, action: Tensor, rival: Tensor, ahead: Value
    ) -> Tensor:
        """What `gain` would rise by, if each row took its rival."""
        slopes = torch.autograd.grad(gain, self.parts, materialize_grads=True)
        of_obs, of_reward, of_continues = (torch.cat(slopes[i::3]) for i in range(3))
        with torch.no_grad():
            ours = self.model.sample(obs, action, self.rng.clone_state())
            theirs = self.model.sample(obs, rival, self.rng)
            reward = theirs.reward - ours.reward
            if columns := self.actor.inputs.codec.categorical:  # which no gradient passes through
                jumped = ours.next_obs.clone()
                jumped[:, columns] = theirs.next_obs[:, columns]
                reward += ours.continues * (ahead(jumped) - ahead(ours.next_obs))
            moved = (of_obs * (theirs.next_obs - ours.next_obs)).sum(-1)
            return moved + of_reward * reward + of_continues * (theirs.continues - ours.continues)


def _tracked(step: Step) -> Step:
    """`step`, with a gradient in each part even where the model gives none."""
    return Step(*(part.requires_grad_() for part in vars(step).values()))


def _mean(numbers: Tensor, weights: Tensor) -> Tensor:
    return (numbers * weights).sum() / weights.sum().clamp(min=1e-30)
