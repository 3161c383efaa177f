"""The settings that the study compares, and one run of each."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import gymnasium as gym
from torch import Tensor

import mbrl_il
from envs.corridor import GAMMA, corridor, corridor_mdp
from envs.distractors import distracted
from mbrl_il.core import Value
from mbrl_il.losses import AdvantageSurrogate, FirstOrderAdvantage
from mbrl_il.runs.evaluation import Evaluator

_EPISODES = 20
_MARKS = {"Pendulum-v1": -200, "CartPole-v1": 475, "Acrobot-v1": -100, "InvertedPendulum-v5": 950}
BOTH = ("likelihood", "advantage")


class _RewardPart(FirstOrderAdvantage):
    def note(self, rows: mbrl_il.Transitions, value: Value) -> Tensor:
        factors = super().note(rows, value)
        factors[:, :-1] = 0
        return factors


def reward_control(problem: mbrl_il.Problem) -> AdvantageSurrogate:
    """The default loss with the same weight on the reward head, and none on the next state."""
    loss = AdvantageSurrogate(problem)
    loss.terms[-1] = _RewardPart(problem)
    return loss


@dataclass(frozen=True)
class Cell:
    """A task and a model. A run passes when it scores `mark` within `steps` real steps."""

    env: Callable[[], gym.Env]
    mark: float
    steps: int
    options: dict[str, Any] = field(default_factory=dict)
    losses: tuple[str, ...] = BOTH


def _corridor(rank: int) -> Cell:
    model = {"class_path": "low-rank", "init_args": {"rank": rank}}
    return Cell(corridor, 0.99, 6000, {"model": model, "gamma": GAMMA, "round_steps": 400})


def _pendulum(
    width: int = 16, *, linear: bool = False, losses: tuple[str, ...] = BOTH, **env: Any
) -> Cell:
    model = {"class_path": "ensemble", "init_args": {"hidden": [width] * 2, "linear": linear}}
    options = {"model": model, "round_steps": 400}
    return Cell(partial(distracted, **env), _MARKS["Pendulum-v1"], 3200, options, losses)


CELLS = {
    **{f"corridor-rank-{rank}": _corridor(rank) for rank in (8, 16, 40)},
    "pendulum": _pendulum(losses=(*BOTH, "control")),
    "discrete": replace(_pendulum(levels=5), steps=4800),
    "stochastic": _pendulum(noise=0.3),
    "width-32": _pendulum(32),
    "distractors-0": _pendulum(count=0),
    "linear-path": _pendulum(linear=True),
    **{name: Cell(partial(gym.make, name), mark, 3000) for name, mark in _MARKS.items()},
}


def trial(name: str, loss: str, seed: int) -> dict[str, Any]:
    """The real steps to the mark (None for a miss), the best score, and the CPU time to train."""
    cell = CELLS[name]
    run = mbrl_il.Run(
        cell.env,
        out=False,
        steps=cell.steps,
        seed=seed,
        loss=reward_control if loss == "control" else loss,
        eval_episodes=0,
        track_regret=False,
        memory=0,
        ignore_useless=False,  # the distractors are there to test the loss
        **cell.options,
    )
    score = _corridor_score if cell.env is corridor else _evaluation(cell, run)
    best, seconds, start = -math.inf, 0.0, time.process_time()
    for _ in run:
        seconds += time.process_time() - start
        best = max(best, score(run.agent))
        if best >= cell.mark:
            break
        start = time.process_time()
    steps = run.system.steps if best >= cell.mark else None
    return {"steps": steps, "best": best, "seconds": seconds, "taken": run.system.steps}


def _corridor_score(agent: mbrl_il.Agent) -> float:
    """The deterministic policy's exact return, as a share of J*."""
    mdp, env = corridor_mdp(), corridor()
    problem = mbrl_il.Problem(env.observation_space, env.action_space)
    actions = problem.actions.index(agent.policy.act(problem.observations.all_rows()))
    return mdp.expected_return(actions.numpy()) / mdp.solve().optimal_return


def _evaluation(cell: Cell, run: mbrl_il.Run) -> Callable[[mbrl_il.Agent], float]:
    evaluator = Evaluator(cell.env(), run.problem, run.system.episode_limit, copy=cell.env)
    return lambda agent: evaluator.score(agent, _EPISODES)["eval/return"]
