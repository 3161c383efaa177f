"""Whether the learned policy is better than the baseline, told without any further real step."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from mbrl_il.core import Model, Policy
from mbrl_il.data import Transitions
from mbrl_il.intervals import MIN_SAMPLES, Estimate
from mbrl_il.nn.networks import inverse, moments
from mbrl_il.nn.rollouts import imagine
from mbrl_il.randomness import Rng
from mbrl_il.shielding.pid import Carrier
from mbrl_il.shielding.posterior import DRAWS, Posterior
from mbrl_il.shielding.shield import DITHER, Shield, distance

_STARTS, _SPACING, _STEPS = 16, 100, 500  # a long episode gives a start every `_SPACING` steps
_DOUBTERS = 0.2  # the share of the posterior's draws that may show no gain
_TRIFLE = 0.005  # of the range of the returns: a gain that any model could get wrong
_NEIGHBOURS, _LEEWAY = 1000, 0.15  # real steps; a share of their range
_BLOCK = 10  # steps
Act = Callable[[Tensor], Tensor]


def imagined_gain(
    posterior: Posterior, model: Model, act: Act, baseline: Policy, rows: Transitions, rng: Rng
) -> Estimate:
    """The return of `act` less the baseline's, from real starts and under the same noise.

    The lower end is a one-sided 95% bound over the starts, in `model`. But the planner exploits
    that model's errors, so it is no higher than a second opinion: most draws of the posterior, in
    which each step earns what the nearest real one did.
    """
    ages, width = rows.ages(), posterior.width
    first = rows[ages % _SPACING == 0][-_STARTS:]
    starts, resets = first.obs, first.step == 0
    ends, cut = bool(rows.terminated.any()), ages[rows.truncated]
    steps = min(int(cut.max()) + 1 if len(cut) else 3 * int(ages.max() + 1), _STEPS)
    shocks, (least, most) = posterior.shocks(steps, rng, len(starts)), rows.reward.aminmax()
    low, high = torch.cat([rows.obs, rows.next_obs]).aminmax(dim=0)
    span = high - low + 1e-4 * high.abs() + 1e-5
    real = rows[:: 1 + len(rows) // _NEIGHBOURS]
    neighbours = torch.cat([real.obs[:, :width], real.action, real.next_obs[:, :width]], -1)
    centre, deviation = moments(neighbours)

    def in_model(act: Act) -> Tensor:
        rollout = imagine(model, act, starts.repeat(DRAWS, 1), steps, rng.clone_state())
        return (rollout.reward * rollout.alive()[:-1]).sum(0).view(DRAWS, -1)

    def in_posterior(play: Act) -> Tensor:
        states, actions = posterior.roll_out(play, starts, None, shocks, (low - span, high + span))
        plain, gain = states[..., :width], inverse(deviation)
        imagined = (torch.cat([plain[:-1], actions, plain[1:]], -1) - centre) * gain
        scaled = (neighbours - centre) * gain
        nearest = [torch.cdist(step.flatten(0, 1), scaled).argmin(-1) for step in imagined]
        reward = real.reward[torch.stack(nearest)].view(actions.shape[:-1])
        if play is act:  # nothing is known of the reward beyond the data
            inside = (states - (low + high) / 2).abs() <= (0.5 + _LEEWAY) * span
            worst = least.clamp(max=0) if ends else least
            reward = reward.where(inside[1:, ..., :width].all(-1), worst)
        if ends:
            step = model.sample(states[:-1].flatten(0, 2), actions.flatten(0, 2), rng.clone_state())
            reward[1:] *= step.continues.view_as(reward)[:-1].cumprod(0)
        return reward.sum(0)

    def gains(returns: Callable[[Act], Tensor]) -> Tensor:
        """[DRAWS, starts]"""
        usual = returns(baseline.act)
        if isinstance(baseline, Carrier):  # away from a reset, take the better of its two forms
            own = returns(baseline.player())
            usual = own.where(resets, own.maximum(usual))
        return (returns(act) - usual).double()

    each = gains(in_model).mean(0)
    mean = float(each.mean())
    if len(starts) < 2:
        return Estimate(mean)
    low_end = mean - _t(len(starts) - 1) * float(each.std()) / math.sqrt(len(starts))
    trifle = _TRIFLE * steps * float(max(most - least, most.abs() * ends, least.abs() * ends))
    trifle += steps * _reward_bias(model, rows[-_SPACING:], rng)
    if low_end > trifle:
        low_end = min(float(gains(in_posterior).mean(1).quantile(_DOUBTERS)), low_end)
    return Estimate(mean, low_end - trifle)


def _reward_bias(model: Model, rows: Transitions, rng: Rng) -> float:
    """How far the model's reward is off for some steps in a row. Noise mostly averages out."""
    found = model.predict(rows.obs, rows.action, rng.clone_state())
    errors = (found.prob * found.reward).sum(-1) - rows.reward
    return float(torch.stack([block.mean() for block in errors.split(_BLOCK)]).abs().mean())


def real_gain(rows: Transitions, shield: Shield) -> Estimate:
    """The return of the newest training episodes less that of the baseline's, by Welch's test."""
    ended = (rows.terminated | rows.truncated) & (rows.step == rows.ages())
    ends = ended.nonzero()[:, 0] + 1

    def totals(column: Tensor) -> np.ndarray:
        summed = torch.cat([column.new_zeros(1), column]).double().cumsum(0)
        return (summed[ends] - summed[ends - 1 - rows.step[ends - 1]]).numpy(force=True)

    returns, lengths = totals(rows.reward), totals(torch.ones_like(rows.reward))
    its_own = totals(distance(shield, rows.obs, rows.action)) <= DITHER * lengths
    recent = ~its_own & (ends > 2 * len(rows) // 3).numpy(force=True)
    if (on_policy := recent & (totals(rows.exploratory) == 0)).sum() >= MIN_SAMPLES:
        recent = on_policy
    new, old = returns[recent], returns[its_own]
    if min(len(new), len(old)) < 2:
        return Estimate(math.nan)
    mean, variances = float(new.mean() - old.mean()), [x.var(ddof=1) / len(x) for x in (new, old)]
    if min(len(new), len(old)) < MIN_SAMPLES and not all(variances):
        return Estimate(mean)  # a few equal returns say nothing of their spread
    total = sum(variances) + 1e-30
    freedom = total**2 / (
        sum(v**2 / (len(x) - 1) for v, x in zip(variances, (new, old), strict=True)) + 1e-60
    )
    margin = _t(max(freedom, 1), 0.975) * math.sqrt(total)
    return Estimate(mean, mean - margin)


def _t(freedom: float, level: float = 0.95) -> float:
    from scipy.special import stdtrit  # slow to load

    return float(stdtrit(freedom, level))
