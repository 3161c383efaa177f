"""Reward and termination functions that the user gave, in place of the learned ones."""

from dataclasses import replace

import torch
from torch import Tensor

from mbrl_il.data import Transitions
from mbrl_il.errors import InputError
from mbrl_il.problem import Problem, Rule
from mbrl_il.process import as_user


def apply_rules(
    problem: Problem, obs: Tensor, action: Tensor, next_obs: Tensor, reward: Tensor, goes_on: Tensor
) -> tuple[Tensor, Tensor]:
    """Replace predicted rewards and continuation probabilities, wherever a rule is given.

    `obs` and `action` broadcast against `next_obs`. The values are the rule's and the gradients
    stay the model's, so a rule may be a step function or use NumPy. Of a state, it sees
    only the observation. No step goes on from the horizon of a state's clock.
    """
    if problem.reward:
        given = _evaluate(problem, "reward", problem.reward, obs, action, next_obs)
        reward = given + (reward - reward.detach())
    if problem.terminated:
        ended = _evaluate(problem, "terminated", problem.terminated, obs, action, next_obs)
        goes_on = 1 - ended + (goes_on - goes_on.detach())
    if problem.window and problem.window.horizon:
        goes_on = goes_on * ~problem.window.is_last(obs)
    return reward, goes_on


def ruled(problem: Problem, rows: Transitions) -> Transitions:
    """`rows` with the reward and the terminations that the rules give, where there are any."""
    step = rows.obs, rows.action, rows.next_obs, rows.reward, 1.0 * ~rows.terminated
    reward, goes_on = apply_rules(problem, *step)
    return replace(rows, reward=reward, terminated=goes_on < 0.5)


def _evaluate(
    problem: Problem, name: str, rule: Rule, obs: Tensor, action: Tensor, next_obs: Tensor
) -> Tensor:
    shape = next_obs.shape[:-1]
    codecs = problem.plain.observations, problem.actions, problem.plain.observations
    arguments = [
        codec.structure(
            rows.detach()[..., : codec.width].expand(*shape, -1).reshape(-1, codec.width).clone()
        )
        for codec, rows in zip(codecs, (obs, action, next_obs), strict=True)
    ]
    try:
        result = torch.as_tensor(as_user(rule, *arguments), dtype=torch.float32, device=obs.device)
        result = result.reshape(-1).expand(shape.numel()).reshape(shape)
    except Exception as error:
        raise InputError(
            f"The {name} function must take batches of (s, a, s'), as torch tensors with the "
            f"batch axis first, and return one number a row. {type(error).__name__}: {error}"
        ) from error
    if not bool(result.isfinite().all()):
        raise InputError(f"The {name} function returned NaN or infinity.")
    return result
