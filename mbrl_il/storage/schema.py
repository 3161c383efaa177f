"""What is stored of each shipped class, and under which names.

These names are the format; classes and attributes are free to move and to be renamed. An entry is
`name`, or `name=attribute` where the code calls it something else. `name{}` stands for one entry a
layer. What `config.yaml` rebuilds needs only what it learns. What an agent holds is listed whole,
so that its file describes it whatever the defaults have become.
"""

import pkgutil
from collections.abc import Callable
from typing import Any

_ORACLE = "network loss values parameters"
_ACTOR = "inputs network actions"
_ACTOR_CRITIC = "inputs actor critic far_critic optimiser temperature ema=ema_policy"
_DENSE = "problem width reward"
# fmt: off
KINDS: dict[str, tuple[str, str]] = {
    # Records
    "plan": ("core:Plan", "policy value"),
    "outcomes": ("core:Outcomes", "prob next_obs reward continues"),
    "step": ("core:Step", "next_obs reward continues"),
    "transitions": ("data:Transitions", "obs action reward next_obs terminated weight truncated "
                    "step exploratory notes"),
    # Networks
    "mlp": ("nn.networks:MLP", "depth normed weight{} bias{}"),
    "normaliser": ("nn.networks:Normaliser", "codec gain offset limit"),
    "adam": ("nn.networks:Adam", "parameters means squares counts=steps typical_norm skipped"),
    "simplex": ("models.trainable:Simplex", "weight gain"),
    # Policies and values
    "uniform-policy": ("policies:UniformPolicy", "actions"),
    "table-policy": ("policies:TablePolicy", "observations actions table greedy"),
    "external-policy": ("policies:ExternalPolicy", "observations actions source"),
    "plain-policy": ("policies:PlainPolicy", "width policy"),
    "expert-policy": ("simulators.expert:_Foreign", "observations actions"),
    "gaussian-actor": ("nn.actor_critic:GaussianActor", f"{_ACTOR} gain"),
    "categorical-actor": ("nn.actor_critic:CategoricalActor", f"{_ACTOR} sizes padding"),
    "greedy-actor": ("planners.fitted_q:GreedyActor", f"{_ACTOR} choices"),
    "ema-policy": ("nn.actor_critic:EMAPolicy", "latest mean"),
    "search-policy": ("planners.mpc:SearchPolicy", "actions gamma model guide horizon candidates "
                      "refinements particles elite_share least_distance"),
    "sb3-policy": ("planners.sb3:SB3Policy", "adapter network"),
    "adapter": ("planners.sb3:Adapter", "inputs actions observation_space action_space"),
    "zero-value": ("policies:ZeroValue", ""),
    "table-value": ("policies:TableValue", "observations table"),
    "value-network": ("nn.actor_critic:ValueNetwork", "inputs network mean scale"),
    # Models
    "count-table": ("models.table:CountTable", "problem typical_reward keys counts reward_sums"),
    "full-table": ("models.learned_table:FullTable", f"{_DENSE} rows"),
    "low-rank-table": ("models.learned_table:LowRankTable", f"{_DENSE} blends shared"),
    "ensemble": ("models.ensemble:Ensemble", "problem members classes heads obs_inputs "
                 "action_inputs network linear target_mean target_scale target_gain low high "
                 "end_weight end_reward limits spread_weight min_log_std max_log_std spread_offset "
                 "trains_spread weighs_spread learns_ends grows skill wrapping target_weight"),
    "limits": ("models.endings:Limits", "edges slopes found"),
    "skill": ("models.skill:Skill", "sums trust doubts"),
    "wrapping": ("models.wrapping:Wrapping", "period frequency middle found"),
    "mixture": ("models.mixture:Mixture", "problem blend models"),
    "simulator-mixture": ("simulators.mixture:SimulatorMixture", "problem blend models"),
    "given-models": ("models.mixture:_Shared", "given"),
    "stepped-env": ("simulators.mixture:_SteppedEnv", "problem stepper"),
    "env-model": ("simulators.env_model:EnvModel", "problem"),
    "pulled-model": ("relabelling:PulledModel", "model pull"),
    "pull": ("relabelling:Pull", "achieved desired radius strength"),
    # Action masks
    "masked-policy": ("masking.policy:MaskedPolicy", "policy masks ranking greedy"),
    "masked-model": ("masking.model:MaskedModel", "model masks ranking cost"),
    "table-ranking": ("masking.ranking:TableRanking", "problem ranks"),
    "lookahead": ("masking.ranking:Lookahead", "problem model value"),
    "learned-masks": ("masking.learning:LearnedMasks", "problem table network"),
    "mask-table": ("masking.learning:MaskTable", "problem shares"),
    "mask-network": ("masking.learning:MaskNetwork", "inputs network gain"),
    "mask-learner": ("masking.learning:MaskLearner", "network optimiser"),
    # Losses
    "weighted-sum": ("losses:WeightedSum", "terms"),
    "advantage-surrogate": ("losses:AdvantageSurrogate", "terms"),
    "first-order-advantage": ("losses:FirstOrderAdvantage", ""),
    "squared-advantage": ("losses:SquaredAdvantage", ""),
    "likelihood": ("losses:Likelihood", ""),
    "l1": ("losses:L1", ""),
    # Learners
    "count-learner": ("learners.counts:CountLearner", "table counted edition"),
    "oracle-learner": ("learners.leader:OracleLearner", _ORACLE),
    "follow-the-leader": ("learners.leader:FollowTheLeader", f"{_ORACLE} optimiser"),
    "online-gradient-descent": ("learners.online:OnlineGradientDescent",
                                f"{_ORACLE} centres norms"),
    "exponentiated-gradient": ("learners.online:ExponentiatedGradient",
                               f"{_ORACLE} steps norms means"),
    "primed-learner": ("simulators.head_start:PrimedLearner", "learner prior"),
    "prior": ("simulators.head_start:Prior", "rows offsets"),
    # Planners
    "value-iteration": ("planners.table:ValueIteration", "policy values"),
    "table-fitted-q": ("planners.table:TableFittedQ", "policy values q"),
    "critic": ("nn.actor_critic:Critic", "value optimiser start_value error"),
    "gradient-planner": ("planners.gradient:GradientPlanner", _ACTOR_CRITIC),
    "fitted-q": ("planners.fitted_q:FittedQ", _ACTOR_CRITIC),
    "model-predictive": ("planners.mpc:ModelPredictive", "guide model"),
    "sb3-planner": ("planners.sb3:SB3Planner", "adapter critic parameters variables policy"),
    "primed-planner": ("simulators.head_start:PrimedPlanner", "planner prior"),
    "brought-policy": ("simulators.expert:BroughtPolicy", ""),
    # Collectors and explorers
    "episode-collector": ("collectors.episodes:EpisodeCollector", "explorer taken lead exploring"),
    "generative-collector": ("collectors.generative:GenerativeCollector", "explorer table_states "
                             "lead"),
    "uniform": ("collectors.episodes:Uniform", ""),
    "noisy": ("collectors.episodes:Noisy", ""),
    "given": ("collectors.episodes:Given", "given"),
    "curious": ("collectors.episodes:Curious", ""),
    "rare-pairs": ("collectors.rare_pairs:RarePairs", "counted visits values"),
    # The baseline and the limits
    "surrogate": ("shielding.surrogate:Surrogate", "centre gain fine_gain weight bias network"),
    "baseline-copy": ("shielding.baseline:BaselineCopy", "problem memory linear middle radius ends "
                      "past ages surrogate"),
    "baseline-table": ("shielding.baseline:BaselineTable", "observations table"),
    "pid": ("shielding.pid:PID", "actions windowed width memory_width middle half centre direct "
            "integral bias anti_windup error"),
    "anti-windup": ("shielding.pid:AntiWindup", "late freezes tracks low high"),
    "borrowed": ("shielding.borrowed:Borrowed", "policy problem ignored"),
    "borrowed-with-memory": ("shielding.borrowed:BorrowedWithMemory", "borrowed windowed "
                             "memory_width"),
    "env-terms": ("shielding.borrowed:EnvTerms", "observations actions squashed"),
    "copier": ("shielding.baseline:Copier", "copy alone rows error copy_error"),
    "bounds": ("shielding.limits:Bounds", "signs edges"),
    "learned-excess": ("shielding.limits:LearnedExcess", "copies"),
    "posterior": ("shielding.posterior:Posterior", "problem width centre frequencies phases noise "
                  "weights offsets spread ceiling"),
    "look-ahead": ("shielding.shield:LookAhead", "posterior backup excess shocks steps unit kept"),
    "shield": ("shielding.shield:Shield", "actions backup reach look_ahead"),
    "shielded-policy": ("shielding.shield:ShieldedPolicy", "policy shield"),
    "shielded-model": ("shielding.models:ShieldedModel", "model shield margin penalty"),
    "limited-model": ("shielding.models:LimitedModel", "model width excess room cost"),
    "limited-planner": ("shielding.planners:LimitedPlanner", "planner excess excess_rows"),
    "shielded-planner": ("shielding.planners:ShieldedPlanner", "planner excess excess_rows copier "
                         "shield margin found"),
    # Logs alone
    "table-copy": ("offline.policies:TableCopy", "problem table"),
    "fitted-copy": ("offline.policies:FittedCopy", "problem middle swing centre gain weights "
                    "network rest radius"),
    "cautious": ("offline.policies:Cautious", "copy policy reach middle half gain"),
    "cautious-with-memory": ("offline.policies:CautiousWithMemory", "windowed problem ignored "
                             "memory_width"),
    # Trackers
    "harmless": ("regret.tracker:Harmless", "tracker failure"),
    "exact-tracker": ("regret.exact:ExactTracker", "rounds sums maxima stride past_sampled "
                      "past_values"),
    "online-loss": ("regret.estimates:OnlineLoss", "tickets rows errors"),
    "return-gap-tracker": ("regret.estimates:ReturnGapTracker", "real_steps starts episodes "
                           "recent begun last_step value_span reward_span"),
    "symptoms": ("regret.symptoms:Symptoms", "measured_at novelty found gaps"),
    "certificate": ("regret.certificate:Certificate", "optimistic pessimistic actions"),
}
# fmt: on
_KIND_OF = {f"mbrl_il.{path}": kind for kind, (path, _) in KINDS.items()}


def class_of(kind: str) -> type:
    return pkgutil.resolve_name(f"mbrl_il.{KINDS[kind][0]}")


def kind_of(cls: type) -> tuple[str | None, bool]:
    """The kind of the nearest class that has one, and whether that is `cls` itself."""
    kinds = [_KIND_OF.get(f"{base.__module__}:{base.__qualname__}") for base in cls.__mro__]
    return next(filter(None, kinds), None), kinds[0] is not None


def entries(kind: str | None, layers: Callable[[], Any]) -> dict[str, str]:
    """The attribute behind each entry of `kind`."""
    words = KINDS[kind][1].split() if kind else []
    names = [word for word in words if "{}" not in word]
    if layered := [word for word in words if "{}" in word]:
        names += [word.format(layer) for layer in range(layers() or 0) for word in layered]
    return {name.partition("=")[0]: name.rpartition("=")[2] for name in names}
