"""Which components a problem gets, and with which options.

A constructor's signature lists a component's settings. Those that suit any problem have their
default there, and `supplied` fills in the others from `options`, so that a user's subclass gets
them too. Only the choice of a table reads the step budget, so a run that is extended goes on as a
longer one would have.
"""

import math
from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Any

from mbrl_il.recipe import DISCRETE_ACTIONS, OPTIONS, RECIPE

if TYPE_CHECKING:  # `--help` lists the names, and must not wait for torch
    from mbrl_il.problem import Problem

# Import paths, so that a component loads only when it is used.
NAMES: dict[str, dict[str, str]] = {
    "model": {
        "ensemble": "mbrl_il.models.ensemble.Ensemble",
        "table": "mbrl_il.models.learned_table.FullTable",
        "low-rank": "mbrl_il.models.learned_table.LowRankTable",
        "mixture": "mbrl_il.simulators.mixture.SimulatorMixture",
    },
    "loss": {
        "advantage": "mbrl_il.losses.AdvantageSurrogate",
        "likelihood": "mbrl_il.losses.Likelihood",
        "l1": "mbrl_il.losses.L1",
        "squared-advantage": "mbrl_il.losses.SquaredAdvantage",
        "first-order": "mbrl_il.losses.FirstOrderAdvantage",
    },
    "learner": {
        "counts": "mbrl_il.learners.counts.CountLearner",
        "leader": "mbrl_il.learners.leader.FollowTheLeader",
        "ogd": "mbrl_il.learners.online.OnlineGradientDescent",
        "eg": "mbrl_il.learners.online.ExponentiatedGradient",
    },
    "planner": {
        "vi": "mbrl_il.planners.table.ValueIteration",
        "table-fqi": "mbrl_il.planners.table.TableFittedQ",
        "fqi": "mbrl_il.planners.fitted_q.FittedQ",
        "gradient": "mbrl_il.planners.gradient.GradientPlanner",
        "mpc": "mbrl_il.planners.mpc.ModelPredictive",
    },
    "collector": {
        "episodes": "mbrl_il.collectors.episodes.EpisodeCollector",
        "generative": "mbrl_il.collectors.generative.GenerativeCollector",
    },
    "explorer": {
        "uniform": "mbrl_il.collectors.episodes.Uniform",
        "noisy": "mbrl_il.collectors.episodes.Noisy",
        "rare-pairs": "mbrl_il.collectors.rare_pairs.RarePairs",
        "curious": "mbrl_il.collectors.episodes.Curious",
    },
}
SB3_NAMES = ("ppo", "dqn", "sac", "a2c", "td3")  # planners too
PART_NAMES = {"model": "ensemble", "loss": "advantage"}  # when only their options are given
# fmt: off
# Each applies where the SB3 algorithm has a parameter of that name.
_SB3 = {
    "on_policy_options": {"batch_size": 1024, "n_epochs": 4, "learning_rate": 5e-3},
    "off_policy_options": {
        "batch_size": 256, "learning_rate": 5e-3, "learning_starts": 0, "train_freq": 1,
        "gradient_steps": 4, "ent_coef": "auto_0.01", "target_update_interval": 1, "tau": 0.05,
        "exploration_initial_eps": 0.1, "exploration_final_eps": 0.1,
    },
}
_FITTED_Q = {"base_iterations": 30, "growth": 0.5, "horizon": 12, "rollouts": 64, "rate": 0.01}
# fmt: on
_TABLE_ADVANTAGE = 100.0


def options(problem: "Problem") -> dict[str, dict[str, Any]]:
    """The options that depend on the problem, under the name that a component is `tuned_as`."""
    observations, actions = problem.observations, problem.actions
    special = DISCRETE_ACTIONS if actions.finite else {}
    chosen = {name: usual | special.get(name, {}) for name, usual in OPTIONS.items()}
    if problem.suits_table():
        chosen["advantage"] = {"weight": _TABLE_ADVANTAGE}
    columns = len(problem.plain.observations.continuous)
    # Each further column gives a network more ways to learn its rows by heart.
    decay = chosen["leader"]["decay"] * max(1, columns / RECIPE.lightly_decayed) ** 2
    chosen["leader"]["decay"] = min(decay, RECIPE.most_decay)
    hidden = [capacity(observations.feature_width)] * 2
    chosen["sb3"] = _SB3 | {"hidden": hidden, "normed_critic": hidden[0] > RECIPE.narrowest}
    return chosen | {"fqi": chosen["gradient"] | _FITTED_Q, "mpc": {"guide": chosen["gradient"]}}


def capacity(features: int, rows: int = 0) -> int:
    """The width of a hidden layer, which follows the observation's features and the data.

    Narrow layers are quick, and few rows can fit no more. Widths are multiples of 32, which suit
    a processor's vectors.
    """
    wanted = max(RECIPE.units_per_feature * features, RECIPE.units_per_root_row * math.sqrt(rows))
    return min(max(32 * int(wanted / 32), RECIPE.narrowest), 2 * RECIPE.narrowest)


def discount(episode_limit: int | None) -> float:
    """γ, for an effective horizon of a fifth of the env's own time limit, from 100 to 200 steps."""
    return 1 - 1 / min(max((episode_limit or 0) / 5, 100), 200)


def supplied(constructor: Callable[..., None]) -> Callable[..., None]:
    """Gives a constructor the `options` of its class, for each that is left out or None."""

    @wraps(constructor)
    def with_defaults(self: Any, problem: "Problem", **given: Any) -> None:
        usual = options(problem)[self.tuned_as]
        given |= {name: value for name, value in usual.items() if given.get(name) is None}
        constructor(self, problem, **given)

    return with_defaults


def short_name(path: str) -> str | None:
    """Of the shipped component with this import path, in whichever module of ours it is or was."""
    package, _, name = path.replace(":", ".").rpartition(".")
    shipped = (pair for names in NAMES.values() for pair in names.items())
    found = (short for short, known in shipped if known.rpartition(".")[2] == name)
    return next(found, None) if package.startswith("mbrl_il.") else None


def default_names(problem: "Problem", steps: int) -> dict[str, str]:
    """The short name for each slot that the user leaves open."""
    if problem.suits_table(steps):
        learner, planner, explorer = "counts", "vi", "rare-pairs"
    else:
        learner, planner, explorer = "leader", "gradient", "curious"
    return {"learner": learner, "planner": planner, "collector": "episodes", "explorer": explorer}


def round_schedule(table: bool) -> Callable[[int], int]:
    """Rounds grow with the data, because the model changes less with each new step."""
    if table:
        return lambda steps: 50 * max(1, steps // 5000)
    return lambda steps: 50 * min(max(1, min(steps // RECIPE.few_rows, 5), steps // 5000), 20)


def log_rounds(rows: int, one_shot: bool) -> int:
    """How many rounds learn from stored steps. Counts need one; networks improve with each.

    A very long log needs fewer, as each of its rounds makes the most updates that a round can.
    """
    return 1 if one_shot else min(max(min(rows // 50, 2_000_000 // rows), 10), 40)
