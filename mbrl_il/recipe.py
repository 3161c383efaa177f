"""The record of the main tuned numbers of the default agent on networks.

`OPTIONS` holds those that a user can set, under the name that a component is `tuned_as`, and
`RECIPE` the rest. `experiments/ablations.py` can measure what each is worth.
"""

from dataclasses import dataclass
from typing import Any

# fmt: off
OPTIONS: dict[str, dict[str, Any]] = {
    # A network's draws make the gradient of the model-advantage noisy; a table takes more.
    "advantage": {"weight": 10.0},
    "leader": {"rate": 0.01, "decay": 0.05, "recency": 2 / 3, "extra_updates": 100},
    "gradient": {
        "base_iterations": 30, "growth": 0.5, "horizon": 12, "rollouts": 64, "rate": 0.015,
        "start_recency": 1.0, "carried": 0.5, "range_penalty": True,
        "target_entropy": -0.7, "entropy_decay": 3e-4, "ema": 0.25,
    },
}
# A choice among a few actions needs a less precise model than a continuous one, but a value that
# shows where the best choice changes.
DISCRETE_ACTIONS: dict[str, dict[str, Any]] = {
    "leader": {"extra_updates": 25},
    "gradient": {
        "base_iterations": 8, "growth": 1.0, "horizon": 8, "rollouts": 128, "rate": 0.007,
        "carried": 0.8, "sharp_critic": True, "target_entropy": -0.5, "entropy_decay": 0.0,
        "normed_critic": False, "start_recency": 0.0,
    },
}
# fmt: on


@dataclass(slots=True)
class Recipe:
    """Each number is read where it is used, so that an ablation can change it."""

    # Schedules
    few_rows: int = 400  # from here rounds grow, and rates, margins and curiosity fade
    fresh_rounds: float = 16  # input scales and the EMA settle once the data holds more than this
    narrowest: int = 64  # units of a hidden layer, which grows to twice that
    units_per_feature: float = 9
    units_per_root_row: float = 2.5
    # Inputs
    input_limit: float = 10  # deviations; keeps predictions bounded far from the data
    spike: float = 3  # the largest feature of a column that mostly rests
    spikes_at_once: float = 1  # where more such columns spike in a row, each is scaled down
    # The model
    model_layers: int = 3
    lightly_decayed: float = 24  # observed numbers; with more, weight decay grows with their square
    most_decay: float = 0.2
    least_log_std: float = -7  # of standardised targets
    most_log_std: float = 1.0
    spread_offset: float = 1.0  # so that an untrained network predicts a wide spread
    first_margin: float = 0.5  # how far predictions may leave the data's range, as a share of it
    least_margin: float = 0.1
    resting_spread_weight: float = 0.01  # a spike's spread has gradients far larger than all others
    skill_prior: float = 20  # rows for which each prediction counts as having come true
    skill_kept: float = 0.9  # of that evidence, from one round to the next
    skill_clip: float = 3  # deviations, so that a few jumps do not decide
    limit_chance: float = 0.02  # that terminations at random show any limit
    unclipped: float = 0.9  # the share of rows whose value gradient the loss keeps whole
    # The actor
    output_gain: float = 3  # lets an action reach its limits in few updates
    row_limit: float = 5  # times the typical gradient of a row
    first_temperature: float = 0.01
    temperature_rate: float = 0.05
    most_entropy_decay: float = 0.9
    first_horizon: float = 30  # of the warm-up, as 1 / (1 − γ)
    steps_per_horizon: float = 25  # real steps that add 1 to that
    early_steps: float = 30  # a state this far into its episode starts half as many rollouts
    discrete_minibatches: int = 2
    # The critic
    trace: float = 0.95  # λ
    critic_rate: float = 0.025
    critic_minibatches: int = 3  # of one pass
    popart_rate: float = 0.2
    sharp_gain: float = 2
    critic_refits: int = 200  # updates that restore V once it gets layer normalisation
    # The uncertainty penalty
    calibration_rows: int = 1000  # with fewer, the members disagree nearly everywhere
    asked_every: int = 4  # steps, since asking every member costs as much as that many steps
    tolerated: float = 3  # times the disagreement that real steps reach
    disagreement_hazard: float = 0.05
    poor: float = 0.05  # a quantile of the rewards: a halted rollout's, and the base of `pittance`
    most_ranged_columns: int = 6  # with more, nearly every new state is beyond the range in one
    # Collection
    least_slack: float = 25  # steps that a policy may run ahead of its share
    relative_slack: float = 0.05  # or this share of all the steps so far
    remembered: int = 512  # real states that novelty is measured against
    dropped: float = 0.9  # of curious candidates; the most novel of all is mostly the most ruinous
    pittance: float = 0.05  # of the range of the rewards; a step that pays no more is unpaid
    blind: float = 0.05  # the share of the reward's variance that the state must decide, to guide
    shortest_cut: int = 50  # steps
    steps_per_cut_step: int = 100  # real steps that add 1 to that: a better policy gets further
    least_late: int = 300  # steps that must lie past the cut
    late_share: float = 0.2  # and their share of all
    near: float = 0.3  # of a range; a reading this near an extreme has shown it
    witnesses: int = 5  # the latest whole episodes, which show how one usually goes
    same_course: float = 0.9  # a correlation; a system that falls by chance does so at other times
    # Goals
    kept_goals: float = 0.2  # the share of the rows that keep their goal
    goal_reach: float = 1.25  # of the way to another row's goal, at most; past 1 it is that goal
    far_goal: float = 0.8  # a quantile of the distance to the goal
    unexplained_reward: float = 0.05  # of the real rewards' variance, at most


RECIPE = Recipe()
