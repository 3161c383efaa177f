"""Plays rounds on made-up rows, so that what cannot work fails before any real step."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from mbrl_il.collectors.episodes import EpisodeCollector, Given
from mbrl_il.config.settings import SLOTS, Settings
from mbrl_il.config.wiring import build_components, shipped_only
from mbrl_il.core import Collector, Explorer, ModelLearner, Planner
from mbrl_il.data import Dataset
from mbrl_il.defaults import default_names
from mbrl_il.errors import InputError
from mbrl_il.policies import ExternalPolicy
from mbrl_il.problem import Problem
from mbrl_il.randomness import derive_rng, uniform
from mbrl_il.storage.capture import Anchors, Capture
from mbrl_il.systems.system import System
from mbrl_il.trainer import run_rounds

_ROUNDS = 2  # the second is the first to act on what was learned
_FEW_STEPS = 12
_LEAST_EFFORT = {"updates": 1, "iterations": 1, "imagined_steps": 1}
_STATEFUL = (torch.nn.Module, Collector, Explorer, ModelLearner, Planner)


def rehearse(settings: Settings, problem: Problem, built: dict[str, Any], steps: int) -> None:
    """Run spare copies of the `built` components for rounds of `steps`."""
    env = _MadeUp(problem.plain)
    specs = {slot: _spare(getattr(settings, slot)) for slot in SLOTS}
    # Other collectors need the real env, and the user's own controller may have a memory.
    if type(own := built["collector"]) is not EpisodeCollector or isinstance(own.explorer, Given):
        specs |= {"collector": "episodes", "explorer": None}
    if isinstance(built["planner"].plan().policy, ExternalPolicy):
        specs["planner"] = _spare(default_names(problem, 0)["planner"])
    with _blamed():
        plain = replace(settings, track_regret=False, certificate=None, **specs)
        spare = build_components(plain, problem, env)
    if share_state(spare, built):
        try:
            spare = copy.deepcopy(spare)
        except Exception:
            return  # better unrehearsed than trained on made-up rows
    collector, learner, planner = (spare[slot] for slot in ("collector", "learner", "planner"))
    steps = _FEW_STEPS if shipped_only(settings) else steps
    collector.system = System(env, problem)
    parts = collector, learner, planner, Dataset()
    with _blamed():
        for round in run_rounds(*parts, steps=_ROUNDS * steps, round_steps=lambda _: steps, seed=0):
            with torch.no_grad():
                problem.actions.decode(
                    round.plan.policy.act(round.data.latest().obs).numpy(force=True)
                )
        Capture().encode([learner, planner])


@contextmanager
def _blamed() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise InputError(
            "A rehearsal on made-up rows failed, so no real step was taken. (If the rehearsal is "
            f"itself at fault, pass rehearse=False.) {type(error).__name__}: {error}"
        ) from error


def _spare(spec: Any) -> Any:
    """A copy of a component's options, in which a shipped one is asked for the least effort."""
    if isinstance(spec, list):
        return list(map(_spare, spec))
    if not isinstance(spec, dict):
        return spec
    spec = {key: _spare(part) for key, part in spec.items()}
    if isinstance(name := spec.get("class_path"), str) and name.isalnum():
        options = spec.get("init_args") or {}
        options |= {key: least for key, least in _LEAST_EFFORT.items() if key in options}
    return spec


def share_state(first: dict[str, Any], second: dict[str, Any]) -> bool:
    """Whether two builds of the components do, as the user gave an object and not its maker."""
    return bool(_addresses(first) & _addresses(second))


def _addresses(components: dict[str, Any]) -> set[int]:
    """Of what training could change."""
    addresses = set()
    system = getattr(components["collector"], "system", None)  # which all of them share
    for part in Anchors(components, {"system": system}).objects.values():
        if isinstance(part, torch.Tensor) and not part.is_sparse:
            addresses.add(part.untyped_storage().data_ptr())
        elif isinstance(part, np.ndarray):
            addresses.add(part.ctypes.data)
        elif isinstance(part, _STATEFUL):
            addresses.add(id(part))
    return addresses - {0}


class _MadeUp(gym.Env):
    """Shows random observations near an example of the space. Some episodes terminate."""

    def __init__(self, problem: Problem) -> None:
        self.observation_space, self.action_space = problem.observation_space, problem.action_space
        self.codec, self.rng = problem.observations, derive_rng(0, device=problem.device)
        self.steps = 0

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        return self._shown(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        self.steps += 1
        reward = float(uniform((), self.rng))
        return self._shown(), reward, self.steps % 10 == 5, self.steps % 10 == 0, {}

    def _shown(self) -> Any:
        codec = self.codec
        (example,), share = codec.example(1), uniform((codec.width,), self.rng)
        inward = torch.where(example < codec.high, codec.high, codec.low) - example
        row = example + 0.1 * share * inward.clamp(-1, 1)
        row[codec.categorical] = codec.sample((), self.rng)[codec.categorical]
        return codec.decode(row.numpy(force=True))
