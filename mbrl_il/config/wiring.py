"""Builds the components from what the user names."""

import copy
import inspect
import json
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from mbrl_il import defaults
from mbrl_il.collectors.episodes import Given
from mbrl_il.config.options import check_options, choices, keywords, takes_any_keyword
from mbrl_il.config.settings import SLOTS, Settings
from mbrl_il.core import Collector, Explorer, Model, ModelLearner, Planner, Policy
from mbrl_il.errors import InputError, MbrlError
from mbrl_il.goals import Goal
from mbrl_il.imports import import_path, path_of
from mbrl_il.learners.leader import OracleLearner
from mbrl_il.policies import PlainPolicy
from mbrl_il.problem import Problem
from mbrl_il.process import seeded
from mbrl_il.randomness import derive_rng
from mbrl_il.regret import Tracker, default_trackers
from mbrl_il.rules import apply_rules
from mbrl_il.systems.system import time_limit

_CONTRACTS: dict[str, Any] = {
    "learner": ModelLearner,
    "model": Model,
    "loss": Callable,
    "planner": Planner,
    "collector": Collector,
    "explorer": Explorer,
    "certificate": Tracker,
}
_CERTIFICATE = "mbrl_il.regret.certificate.Certificate"
_AMPLE_VISITS = 20  # to each pair, with which a table needs no generalisation
_PARTS = {"learner": ("model", "loss"), "collector": ("explorer", "explore_share")}


def make_problem(settings: Settings, env: Any) -> Problem:
    """The problem that `env` poses, with the user's rules tried once."""
    if torch.get_default_dtype() != torch.float32:  # all threads share it, so we leave it alone
        raise InputError(
            f"torch's default dtype is {torch.get_default_dtype()}, and training needs float32. "
            "Call torch.set_default_dtype(torch.float32) first."
        )
    try:
        rng = derive_rng(0, device=settings.device)
    except RuntimeError as error:
        cause = str(error).partition(". ")[0]
        raise InputError(f"The device {settings.device!r} cannot be used. {cause}") from error
    rules = [settings.reward, settings.terminated]
    reward, terminated = (import_path(rule) if isinstance(rule, str) else rule for rule in rules)
    spaces = copy.deepcopy((env.observation_space, env.action_space))  # ours to seed
    problem = Problem(*spaces, reward=reward, terminated=terminated, device=settings.device)
    gamma = defaults.discount(time_limit(env)) if settings.gamma is None else settings.gamma
    problem = replace(problem, gamma=gamma)
    if settings.relabel_goals and not reward:
        problem = replace(problem, goal=Goal.of(env, problem.observations))
    # A prime number of rows, so that a rule that mistakes the batch axis does not pass by luck.
    obs, action = problem.observations.example(13), problem.actions.sample((13,), rng)
    apply_rules(problem, obs, action, obs, action[:, 0], action[:, 0])
    return problem


def fill_defaults(settings: Settings, problem: Problem, budget: int) -> Settings:
    """Make every choice that is open, so that the config holds all that decides the run."""
    names: dict[str, Any] = defaults.default_names(problem, budget)
    if settings.model is not None:
        names["learner"] = "leader"
    names["round_steps"] = "table" if problem.suits_table(budget) else "network"
    names["quantities"] = _may_count(settings, problem, budget)
    explorer = names.pop("explorer")
    if settings.baseline is not None and explorer == "curious":
        explorer = "noisy"  # the unknown is where a limit that nobody listed lies
    filled = replace(settings, **_merged(settings, names))
    factory, options = _resolve("collector", filled.collector)
    if "explorer" not in options and _takes(factory, "explorer"):
        filled = replace(filled, **_merged(filled, {"explorer": explorer}))
    return replace(filled, gamma=problem.gamma, **complete_components(filled.options(), problem))


def _may_count(settings: Settings, problem: Problem, budget: int) -> bool:
    """Whether to look for quantities: not if anything was chosen for the spaces as they are."""
    named = (
        _name_and_options("", getattr(settings, slot))[0] for slot in SLOTS if slot != "explorer"
    )
    bound = settings.baseline, settings.limits, settings.simulator, settings.certificate
    ample = 0 < _AMPLE_VISITS * problem.pairs <= budget
    logs_alone = settings.logs is not None and not settings.steps
    return not (ample or logs_alone) and all(choice is None for choice in (*named, *bound))


def complete_components(config: dict[str, Any], problem: Problem) -> dict[str, Any]:
    """The components of `config`, each shipped one by its short name and with all its options."""
    apart = {name for parts in _PARTS.values() for name in parts if config.get(name) is not None}
    # A discount that the user chose holds for the actor from the first round.
    warms_up = config.get("gamma") is None and not problem.actions.finite
    chosen = {"short_sighted": warms_up}
    return {slot: _complete(slot, config.get(slot), problem, apart, chosen) for slot in SLOTS}


def _complete(slot: str, spec: Any, problem: Problem, apart: set[str], chosen: dict) -> Any:
    """`apart` names the parts that the run's own options give, and `chosen` the defaults that
    follow from them.
    """
    name, given = _name_and_options(slot, spec)
    name = defaults.short_name(name if isinstance(name, str) else path_of(name) or "") or name
    if not (_is_sb3(slot, name) or (isinstance(name, str) and name in defaults.NAMES[slot])):
        return spec
    factory, left_out = _resolve(slot, name)[0], (*SLOTS, *apart, "problem", "algorithm", "options")
    usual = {key: each.default for key, each in keywords(factory).items() if key not in left_out}
    usual |= _tuned(factory, problem) | {key: chosen[key] for key in chosen if key in usual}
    if issubclass(factory, OracleLearner):
        loss = {"init_args": {"weight": factory.advantage_weight}}
        parts = {"model": factory.default_model(problem), "loss": loss}
        usual |= {key: part for key, part in parts.items() if key not in apart}
    options = usual | _stated(factory, given, problem)
    for key in options.keys() & SLOTS:
        options[key] = _complete(key, options[key], problem, set(), chosen)
    return {"class_path": name, "init_args": options} if options else name


def _tuned(factory: Any, problem: Problem) -> dict[str, Any]:
    return defaults.options(problem).get(getattr(factory, "tuned_as", ""), {})


def _stated(factory: Any, options: dict[str, Any], problem: Problem) -> dict[str, Any]:
    """`options`, less those whose None asks for the problem's default."""
    tuned = _tuned(factory, problem)
    return {key: value for key, value in options.items() if value is not None or key not in tuned}


def build_components(settings: Settings, problem: Problem, env: Any) -> dict[str, Any]:
    """The collector, the learner, the planner, and the trackers by name."""
    built = {}
    for slot in ("collector", "learner", "planner"):
        parts = {name: getattr(settings, name) for name in _PARTS.get(slot, ())}
        given = {name: part for name, part in parts.items() if part is not None}
        with seeded(derive_rng(settings.seed, 0, slot, settings.device)):
            built[slot] = build(slot, getattr(settings, slot), problem, **given)
    with seeded(derive_rng(settings.seed, 0, "trackers", settings.device)):
        chosen = default_trackers(env, problem) if settings.track_regret else []
    trackers = {f"tracker {index}": tracker for index, tracker in enumerate(chosen)}
    if problem.window:  # the certificate's proof needs a Markov observation
        return built | {"trackers": trackers}
    if isinstance(options := settings.certificate, dict):
        # Named by its options, so that a run resumed with others starts it afresh.
        spec = {"class_path": _CERTIFICATE, "init_args": options}
        trackers[f"certificate {json.dumps(options, default=str)}"] = build(
            "certificate", spec, problem
        )
    elif options is not None:
        trackers["certificate"] = build("certificate", options, problem)
    return built | {"trackers": trackers}


def shipped_only(settings: Settings) -> bool:
    """Whether every component is named by one of our short names, so that all the code is ours."""

    def ours(slot: str, spec: Any) -> bool:
        if isinstance(spec, dict):
            return all(ours(slot if k == "class_path" else k, part) for k, part in spec.items())
        if slot not in SLOTS:
            return isinstance(spec, str | int | float | None) or (
                isinstance(spec, list | tuple) and all(ours(slot, part) for part in spec)
            )
        return spec is None or (isinstance(spec, str) and spec in defaults.NAMES[slot])

    options = {name: getattr(settings, name) for name in (*SLOTS, "certificate")}
    return ours("", options) and settings.simulator is None


def build(slot: str, spec: Any, problem: Problem, **parts: Any) -> Any:
    """A component from a short name, an import path, a class, a function of the problem, or a
    mapping of `class_path` and `init_args`. `parts` are further options, or components in turn.
    """
    factory, options = _resolve(slot, spec)
    name = getattr(factory, "__name__", type(factory).__name__)
    if _is_built(slot, factory):
        if options or parts:
            raise InputError(f"The {slot} {name} is already built, so it takes no options.")
        made = factory
    else:
        options = {key: _nested(key, part, problem) for key, part in (options | parts).items()}
        options = check_options(factory, _stated(factory, options, problem), f"The {slot} {name}")
        try:
            made = factory(problem, **options)
        except MbrlError:
            raise
        except Exception as error:
            raise InputError(
                f"The {slot} {name}(problem, ...) could not be built. "
                f"{type(error).__name__}: {error}{_hint(slot)}"
            ) from error
    if slot == "explorer" and not isinstance(made, Explorer) and (callable(made) or _acts(made)):
        if problem.window and isinstance(made, Policy):  # as a function does, it gets no past
            made = PlainPolicy(problem, build(slot, spec, problem.plain).given)
        made = Given(problem, made)
    if not isinstance(made, _CONTRACTS.get(slot, object)):
        raise InputError(
            f"The {slot} must be a {_CONTRACTS[slot].__name__}, but {name} gave an object of "
            f"type {type(made).__name__}.{_hint(slot)}"
        )
    return made


def _merged(settings: Settings, names: dict[str, Any]) -> dict[str, Any]:
    """The defaults for the slots that are open, or that have options but no name."""
    merged = {}
    for slot, name in names.items():
        given = getattr(settings, slot)
        if given is None:
            merged[slot] = name
        elif isinstance(given, dict) and "class_path" not in given:
            merged[slot] = {"class_path": name} | given
    return merged


def _name_and_options(slot: str, spec: Any) -> tuple[Any, dict[str, Any]]:
    if not isinstance(spec, dict):
        return spec, {}
    options = spec.get("init_args") or {}
    if spec.keys() - {"class_path", "init_args"} or not isinstance(options, dict):
        raise InputError(f"The {slot} takes class_path and a mapping init_args, not {spec}.")
    return spec.get("class_path", defaults.PART_NAMES.get(slot)), options


def _resolve(slot: str, spec: Any) -> tuple[Any, dict[str, Any]]:
    """What to call, and with which options."""
    spec, options = _name_and_options(slot, spec)
    if isinstance(spec, str) and not _is_sb3(slot, spec):
        known = defaults.NAMES.get(slot, {})
        if spec not in known and "." not in spec and ":" not in spec:
            offer = choices(spec, [*known, *(defaults.SB3_NAMES if slot == "planner" else ())])
            raise InputError(f"There is no {slot} {spec!r}. {offer} Name your own as module.Class.")
        spec = import_path(known.get(spec, spec))
    if _is_sb3(slot, spec):
        planner = import_path("mbrl_il.planners.sb3.SB3Planner")
        ours = {key: option for key, option in options.items() if key in keywords(planner)}
        theirs = {key: options[key] for key in options if key not in ours}
        return planner, ours | {"algorithm": spec, "options": ours.get("options", {}) | theirs}
    return spec, options


def _is_sb3(slot: str, spec: Any) -> bool:
    if isinstance(spec, str):
        return slot == "planner" and spec in defaults.SB3_NAMES
    base = sys.modules.get("stable_baselines3.common.base_class")  # loaded if `spec` is theirs
    return bool(base and isinstance(spec, type) and issubclass(spec, base.BaseAlgorithm))


def _is_built(slot: str, spec: Any) -> bool:
    if isinstance(spec, type):
        return False
    if slot == "loss" and callable(spec):  # a factory can be called with the problem alone
        try:
            inspect.signature(getattr(spec, "forward", spec)).bind("problem")
        except TypeError:
            return True
        return False
    return not callable(spec) or isinstance(spec, Model) or _acts(spec)


def _acts(candidate: Any) -> bool:
    return isinstance(candidate, Policy) or hasattr(candidate, "predict")


def _takes(factory: Any, name: str) -> bool:
    if not callable(factory):
        return False
    return name in keywords(factory) or (isinstance(factory, type) and takes_any_keyword(factory))


def _nested(name: str, option: Any, problem: Problem) -> Any:
    if name in SLOTS and option is not None:
        return build(name, option, problem)
    if isinstance(option, dict) and "class_path" in option:
        return build(name, option, problem)
    if isinstance(option, list):
        return [_nested(name, each, problem) for each in option]
    return option


def _hint(slot: str) -> str:
    if slot != "explorer":
        return ""
    return " For a function from an observation to an action, pass `lambda problem: function`."
