"""Tasks from other people's packages, and the classical controllers that set their marks.

They need or-gym-inventory, gym-electric-motor and gymnasium-robotics.
"""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from scipy.optimize import minimize

_MOTOR = "Cont-CC-PMSM-v0"


def inventory() -> gym.Env:
    return gym.make("or_gym_inventory:or_gym_inventory/InvManagementLostSales-v0")


def motor() -> gym.Env:
    options: dict[str, Any] = {"visualization": (), "disable_env_checker": True}
    return gym.make(f"gym_electric_motor:{_MOTOR}", max_episode_steps=200, **options)


def reach() -> gym.Env:
    return gym.make("gymnasium_robotics:FetchReach-v4")


def base_stock_return(seeds: range) -> float:
    """Each stage orders up to a level of its stock and open orders, tuned on other seeds."""
    env = inventory()
    chain: Any = env.unwrapped

    def mean_return(levels: np.ndarray, seeds: range) -> float:
        def order(obs: np.ndarray) -> np.ndarray:
            now, leads = chain.period, enumerate(chain.lead_time)
            due = [chain.R[max(now - lead, 0) : now, stage].sum() for stage, lead in leads]
            return (levels - obs[: len(due)] - due).round().clip(0, chain.supply_capacity)

        return _mean_return(env, lambda: order, seeds)

    usual = chain.dist_param["mu"] * (chain.lead_time + 1.0)  # the demand until an order arrives
    options = {"maxfev": 80}
    best = minimize(
        lambda x: -mean_return(x, range(30)), usual, method="Nelder-Mead", options=options
    )
    return mean_return(best.x, seeds)


def pi_return(seeds: range) -> float:
    """Of the current controller that the motor's package designs and tunes."""
    from gem_controllers import GemController

    env = motor()
    controller = GemController.make(env.unwrapped, _MOTOR, block_diagram=False)

    def begin() -> Callable[[Any], Any]:
        controller.reset()
        return lambda obs: controller.control(*obs)

    return _mean_return(env, begin, seeds)


def _mean_return(env: gym.Env, begin: Callable[[], Callable[[Any], Any]], seeds: range) -> float:
    total = 0.0
    for seed in seeds:
        act, obs, done = begin(), env.reset(seed=seed)[0], False
        while not done:
            obs, reward, terminated, truncated, _ = env.step(act(obs))
            total, done = total + float(reward), terminated or truncated
    return total / len(seeds)


if __name__ == "__main__":
    starts = range(10_000, 10_020)  # those of the race
    print(f"Base stock: {base_stock_return(starts):.1f}. PI control: {pi_return(starts):.2f}.")
