"""Chooses how far a policy may leave the controller that wrote the logs."""

import torch
from torch import Tensor

from mbrl_il.core import Policy
from mbrl_il.data import Transitions
from mbrl_il.gain import Gain
from mbrl_il.offline.behaviour import Behaviour
from mbrl_il.offline.policies import Cautious, CautiousWithMemory
from mbrl_il.shielding.replay import Replay, Returns, player
from mbrl_il.view import View

_SPREADS = (0.5, 1.5, 4.0)  # that a continuous action may lie from the copy's
_SUPPORTS = (0.3, 0.1, 0.02)  # that a discrete one needs
_RARE = 0.01  # of the rows, at either end of a column
_LOSS_AVERSION = 4.0
_ALIKE = 0.9  # of the best gain, at which the planner's own policy will do


class Caution:
    """The policies between the logged controller's copy and a planner's own. `rows` are plain.

    Attributes:
        best: Which of the behaviour's copies they start from.
    """

    def __init__(self, behaviour: Behaviour, rows: Transitions) -> None:
        self.behaviour, self.actions = behaviour, behaviour.copies[0].problem.actions
        self.cover(rows)
        self.best = int(behaviour.spreads.sum(1).argmin())

    def cover(self, rows: Transitions) -> None:
        """Keep to the states of `rows`. A rare excursion may have been a near miss."""
        self.seen = rows.obs.quantile(rows.obs.new_tensor([_RARE, 1 - _RARE]), 0)

    def copy(self, view: View, index: int | None = None) -> Policy:
        return self._blend(None, view, 0, index)

    def policy(self, own: Policy, view: View, level: float | None) -> Policy:
        """At a `level` of 0 the copy acts alone, and with None `own` does."""
        return own if level is None else self._blend(own if level else None, view, level)

    def reach(self, level: float) -> Tensor:
        """As `Cautious` takes it. An action that never varied stays the copy's."""
        found, actions = self.behaviour, self.actions
        if actions.finite:
            return torch.where(found.varied, level, 2.0)
        return level * found.spreads[self.best] * found.varied * (actions.high - actions.low)

    def levels(self) -> list[float | None]:
        """From the copy on. None is last, if the logs tried actions all over their range."""
        found, finite = self.behaviour, self.actions.finite
        free = 2 * _SPREADS[-1] * found.spread >= 1
        blends = (_SUPPORTS if finite else _SPREADS) if found.varied.any() else ()
        return [0, *blends, *[None] * bool(free.all())]

    def choose_copy(self, view: View, replay: Replay) -> tuple[Returns, Returns]:
        """Take the simplest of those that play as well as any. If the actions never varied, no
        other return than the real one can be believed, so it must match that instead.

        Gives its returns, and those that the controller would have with no dither. They are the
        closest copy's, unless that plays worse than the controller did.
        """
        indices, real = range(len(self.behaviour.copies)), replay.real
        played = replay.play([player(self.copy(view, index)) for index in indices])
        scores = [float(each.least.mean()) for each in played]
        if len(real) and not self.behaviour.varied.any():
            scores = [-float((each.least[:, : len(real)] - real).abs().mean()) for each in played]
        self.best = next(i for i in indices if scores[i] >= max(scores) - replay.trifle)
        closest = played[int(self.behaviour.spreads.sum(1).argmin())]
        drifts = closest.likely[:, : len(real)].mean() < real.mean() - replay.trifle
        return played[self.best], played[self.best] if drifts else closest

    def choose(
        self, own: Policy, view: View, replay: Replay, *, free: bool = False
    ) -> tuple[float | None, Gain]:
        """The level that is worth the most, or None if `own` is `free`, and the gain there.

        The logs cannot tell whether their dither belongs to the controller, so the gain's interval
        also holds over the controller without it.
        """
        usual, undithered = self.choose_copy(view, replay)
        levels = [0, None] if free else self.levels()
        acts = [player(self.policy(own, view, level)) for level in levels[1:]]
        played = [usual, *replay.play(acts)] if acts else [usual]
        worths = [_worth(each, usual) for each in played]
        best = worths.index(max(worths)) if max(worths) > replay.trifle else 0
        if levels[-1] is None:
            floor = min(each.mean() for each in (usual.least, replay.real) if len(each))
            own_gain, best_gain = (played[index].least.mean() - floor for index in (-1, best))
            best = -1 if free or own_gain >= _ALIKE * best_gain else best
        return levels[best], replay.gain(played[best], [undithered], over_real=True)

    def _blend(
        self, own: Policy | None, view: View, level: float, index: int | None = None
    ) -> Policy:
        copy = self.behaviour.copies[self.best if index is None else index]
        blend = Cautious(copy, own, self.reach(level), self.seen)
        return CautiousWithMemory(blend, view) if copy.problem.window else blend


def _worth(own: Returns, usual: Returns) -> float:
    gains = (own.least - usual.least).mean(1)
    return float(gains.where(gains > 0, _LOSS_AVERSION * gains).mean())
