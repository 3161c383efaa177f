"""Known algorithms, as choices of components. Each takes `train`'s options, which win."""

from typing import Any

import mbrl_il


def dagger(env: Any, **options: Any) -> mbrl_il.Agent:
    """The paper's Algorithm 1 on tables, which is DAgger for system identification.

    Half of the pairs come from the policy's occupancy and half are uniform, so the env's state
    must be settable. The model is the counts, and the planner is exact.
    """
    recipe: dict[str, Any] = {
        "collector": {"class_path": "generative", "init_args": {"distribution": "uniform"}},
        "explore_share": 0.5,
        "learner": "counts",
        "planner": "vi",
        "round_steps": 1000,
    }
    return mbrl_il.train(env, **(recipe | options))


def advantage(env: Any, **options: Any) -> mbrl_il.Agent:
    """What `train` does by default on continuous states, spelt out."""
    recipe: dict[str, Any] = {
        "collector": "episodes",
        "learner": "leader",
        "model": "ensemble",
        "loss": "advantage",
    }
    return mbrl_il.train(env, **(recipe | options))


def pets(env: Any, **options: Any) -> mbrl_il.Agent:
    """After PETS (Chua and others, 2018): a probabilistic ensemble, and a search at every step.

    Unlike the original, the search is short and ends in a learned value.
    """
    return mbrl_il.train(env, **(_on_policy_likelihood("mpc") | options))


def mbpo(env: Any, **options: Any) -> mbrl_il.Agent:
    """After MBPO (Janner and others, 2019): SAC on short rollouts that start from real states.

    Unlike the original, SAC trains once a round and on imagined steps only. It needs Box actions.
    """
    return mbrl_il.train(env, **(_on_policy_likelihood("sac") | options))


def _on_policy_likelihood(planner: str) -> dict[str, Any]:
    return {"model": "ensemble", "loss": "likelihood", "planner": planner, "explore_share": 0.0}
