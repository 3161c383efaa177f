"""Candidate simulators: how to name one, and how to make an env differ from the real one."""

import itertools
import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Real
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from mbrl_il.agent import Agent
from mbrl_il.config.layout import CONFIG
from mbrl_il.config.options import check_options, choices
from mbrl_il.core import Model
from mbrl_il.errors import InputError, MbrlError
from mbrl_il.outliers import sound_rows
from mbrl_il.policies import UniformPolicy
from mbrl_il.problem import Problem
from mbrl_il.randomness import derive_rng
from mbrl_il.simulators.model_env import ModelEnv
from mbrl_il.spaces import action_codec
from mbrl_il.states import StateAccess, families
from mbrl_il.storage.saved_agent import load
from mbrl_il.systems.making import make_env, names_simulator
from mbrl_il.systems.system import System, episode_limit
from mbrl_il.tabular import FiniteMDP, NoTableError, OutcomeTable

MAX_CANDIDATES = 2000
_GROUPS = ("kwargs", "parameters", "scale")
# Only the attributes that `step` reads. Others, such as Acrobot's LINK_LENGTH_2, change nothing.
_CLASSIC = {
    "CartPoleEnv": "gravity masscart masspole length force_mag tau",
    "PendulumEnv": "g m l dt max_speed max_torque",
    "AcrobotEnv": "LINK_LENGTH_1 LINK_MASS_1 LINK_MASS_2 LINK_COM_POS_1 LINK_COM_POS_2 LINK_MOI "
    "MAX_VEL_1 MAX_VEL_2 dt torque_noise_max",
    "MountainCarEnv": "force gravity max_speed",
    "Continuous_MountainCarEnv": "power max_speed",
}
_POSITIVE = {"m", "l", "dt", "tau", "length", "masscart", "masspole", "mass", "LINK_MOI"}
# Each parameter's array in the model, and the kind of element that has one.
_MUJOCO = {
    "mass": ("body_mass", "body"),
    "friction": ("geom_friction", "geom"),
    "damping": ("dof_damping", "joint"),
    "armature": ("dof_armature", "joint"),
    "frictionloss": ("dof_frictionloss", "joint"),
    "stiffness": ("jnt_stiffness", "joint"),
    "gear": ("actuator_gear", "actuator"),
}
MAX_DELAY = 100
_TRIED = 8  # states considered as each pair's false successor


def perturbed(
    env: Any,
    *,
    kwargs: dict | None = None,
    parameters: dict | None = None,
    scale: dict | None = None,
    action_noise: float = 0.0,
    action_delay: int = 0,
    transition_noise: float = 0.0,
    seed: int = 0,
) -> gym.Env:
    """A new env that differs from `env`, an id or a function that makes one, as stated.

    Args:
        kwargs: Arguments of the env's constructor.
        parameters: New values of physical parameters, such as `{"m": 1.2}`.
        scale: Factors on physical parameters, such as `{"mass.torso": 1.2}`.
        action_noise: See `ActionNoise`.
        action_delay: Steps before an action takes effect.
        transition_noise: ε_P, for an env with a table. See `with_transition_noise`.
        seed: Chooses where the transition noise leads.
    """
    if isinstance(env, gym.Env) and (parameters or scale):
        raise InputError("To change parameters, give an id or a function, not an env in use.")
    made = make_env(env, kwargs)
    _change_parameters(made, parameters or {}, relative=False)
    _change_parameters(made, scale or {}, relative=True)
    if transition_noise:
        noisy = with_transition_noise(FiniteMDP.from_env(made), transition_noise, seed)
        made = noisy.to_env(episode_limit(made))
    made = ActionNoise(made, action_noise) if action_noise else made
    return ActionDelay(made, action_delay) if action_delay else made


def grid(env: Any = None, **axes: Any) -> dict[str, dict[str, Any]]:
    """A named candidate for each combination. Give `perturbed`'s options, with lists of values:

    grid("Pendulum-v1", parameters={"m": [0.8, 1.0, 1.2]}, action_delay=[0, 1])
    """
    paths: dict[tuple[str, ...], Any] = {}
    for option, given in axes.items():
        if option in _GROUPS and isinstance(given, Mapping):
            paths |= {(option, name): _listed(values) for name, values in given.items()}
        else:
            paths[(option,)] = _listed(given)
    if not 0 < (size := math.prod(map(len, paths.values()))) <= MAX_CANDIDATES:
        raise InputError(f"The grid has {size} points; 1 to {MAX_CANDIDATES} are supported.")
    candidates = {}
    for point in itertools.product(*paths.values()):
        spec: dict[str, Any] = {"env": env}
        labels = []
        for (path, values), value in zip(paths.items(), point, strict=True):
            (spec.setdefault(path[0], {}) if path[1:] else spec)[path[-1]] = value
            if len(values) > 1 or size == 1:
                shown = f"{value:.10g}" if isinstance(value, float) else value
                labels.append(f"{path[-1]}{'*' if path[0] == 'scale' else '='}{shown}")
        candidates[" ".join(labels)] = spec
    return candidates


def loaded(spec: Any) -> Any:
    """The agent of a run folder. Anything else is returned as it is."""
    is_run = isinstance(spec, Path) or (isinstance(spec, str) and Path(spec, CONFIG).is_file())
    return load(spec) if is_run else spec


def make_simulator(spec: Any, real: Any = None, kwargs: dict | None = None) -> gym.Env | Model:
    """From an env, id or factory; `perturbed`'s options; a model, agent or run; or a FiniteMDP.

    Options that name no env perturb `real`, made with `kwargs`, if that is the id of one of
    Gymnasium's own simulators. Any other env could have a real system behind it.
    """
    spec = loaded(spec)
    if isinstance(spec, Agent):
        return _remembering(spec) if spec.view.window else spec.model
    if isinstance(spec, Model):
        return spec
    if isinstance(spec, FiniteMDP):
        return spec.to_env()
    if isinstance(spec, Mapping):
        options = check_options(perturbed, spec, "A simulator")
        if options.get("env") is None:
            if not names_simulator(real):
                raise InputError("Name the env that it perturbs, with the key `env` or --base.")
            options |= {"env": real, "kwargs": (kwargs or {}) | (options.get("kwargs") or {})}
        return perturbed(**options)
    return make_env(spec)


def _remembering(agent: Agent) -> gym.Env:
    """An agent's model with memory must be played from a start, so that it has a past."""
    if not len(agent.data):
        raise InputError("A model with memory needs its episodes' starts. Give the run's folder.")
    rows = sound_rows(agent.data.all(), agent.problem)
    env = ModelEnv(agent.model, agent.view, rows.obs[rows.ages() == 0])
    return gym.wrappers.TimeLimit(env, int(rows.ages().max()) + 1)


def checked_simulator(
    simulator: gym.Env | Model, problem: Problem, real: gym.Env
) -> gym.Env | Model:
    """Refuse one that has other spaces, cannot step, or is the real env. Box limits may vary."""
    if isinstance(simulator, Model):
        problem.require_spaces(getattr(simulator, "problem", problem))
        return simulator
    if simulator.unwrapped is real.unwrapped:
        raise InputError("It is the real env itself, so its steps would be real. Make another.")
    problem.require_spaces(simulator)
    system = System(simulator, problem)
    system.reset(0)
    system.step(problem.actions.sample((1,), derive_rng(0, device=problem.device)))
    return simulator


def known_table(
    simulator: gym.Env | Model, problem: Problem, start: Any = None
) -> FiniteMDP | None:
    """The table of a model, or of an env that is known to follow one."""
    if isinstance(simulator, Model):
        return FiniteMDP.from_model(simulator, problem, start)
    try:
        return FiniteMDP.from_known_env(simulator, problem.gamma, start=start)
    except NoTableError:
        return None


@contextmanager
def blaming(label: str) -> Iterator[None]:
    """Says which simulator an error is about, lest it be taken for the real system's."""
    try:
        yield
    except MbrlError as error:
        raise type(error)(f"{label}: {error}") from error


def _listed(values: Any) -> list:
    many = isinstance(values, Iterable) and not isinstance(values, str)
    return [getattr(value, "item", lambda v=value: v)() for value in (values if many else [values])]


def _change_parameters(env: gym.Env, changes: Mapping[str, float], *, relative: bool) -> None:
    """Set parameters of `env` in place, or multiply them if `relative`."""
    inner: Any = env.unwrapped
    kinds = families(inner)
    classic = [name for kind in kinds for name in _CLASSIC.get(kind, "").split()]
    for name, number in changes.items():
        if not isinstance(number, Real) or not math.isfinite(number):
            raise InputError(f"The parameter {name!r} must be a finite number, not {number!r}.")
        physical = name in classic or "MujocoEnv" in kinds  # a user's own `m` may be a slope
        if number <= 0 and physical and str(name).partition(".")[0] in _POSITIVE:
            raise InputError(f"The parameter {name!r} must be above 0, not {number}.")
        if "MujocoEnv" in kinds:
            _change_physics(inner.model, name, float(number), relative)
        else:
            _change_attribute(inner, classic, name, number, relative)
    if "CartPoleEnv" in kinds and changes.keys() & {"masspole", "masscart", "length"}:
        inner.total_mass = inner.masspole + inner.masscart  # it caches these two
        inner.polemass_length = inner.masspole * inner.length


def _change_attribute(env: Any, classic: list[str], name: str, number: Any, relative: bool) -> None:
    known = list(classic)
    if not type(env).__module__.startswith("gymnasium."):
        known += [k for k, v in (vars(type(env)) | vars(env)).items() if isinstance(v, Real)]
    if name not in known:
        offer = choices(name, known) if known else "Give its constructor's arguments as kwargs."
        raise InputError(f"{type(env).__name__} has no parameter {name!r}. {offer}")
    setattr(env, name, _changed(name, getattr(env, name), number, relative))


def _change_physics(model: Any, name: str, number: float, relative: bool) -> None:
    import mujoco

    if name == "gravity":  # downward, as in classic control
        model.opt.gravity[2] = -_changed(name, -model.opt.gravity[2], number, relative)
        return
    quantity, _, part = str(name).partition(".")
    if quantity not in _MUJOCO:
        offer = choices(quantity, ["gravity", *_MUJOCO])
        raise InputError(f"MuJoCo envs have no parameter {quantity!r}. {offer}")
    if number < 0 and quantity != "gear":
        raise InputError(f"The parameter {name!r} must be at least 0, not {number}.")
    array_name, element = _MUJOCO[quantity]
    array = getattr(model, array_name)
    array = array[:, 0] if array.ndim == 2 else array  # sliding friction; the gear's ratio
    owners = model.dof_jntid if array_name.startswith("dof") else np.arange(len(array))
    chosen = array > 0 if quantity == "mass" else np.ones(len(array), bool)
    if part:
        names = [getattr(model, element)(owner).name for owner in owners]
        if part not in names:
            offer = choices(part, filter(None, dict.fromkeys(names)))
            raise InputError(f"The model has no {element} {part!r}. {offer}")
        chosen &= np.array(names) == part
    after = _changed(name, array[chosen], number, relative)
    if quantity == "mass":  # the same shape, of another density
        model.body_inertia[chosen] *= (after / array[chosen])[:, None]
    array[chosen] = after
    mujoco.mj_setConst(model, mujoco.MjData(model))  # what the compiler derived from them


def _changed(name: str, before: Any, number: Any, relative: bool) -> Any:
    if not np.size(before) or (relative and not np.any(before)):
        raise InputError(f"The parameter {name!r} is 0 in this env, so this would change nothing.")
    return before * number if relative else number


class ActionNoise(gym.ActionWrapper):
    """Disturbs each action, with noise from the env's own generator, which `reset` seeds.

    Args:
        scale: For a Box, the noise's deviation as a share of half the range. For discrete
            actions, the probability that a uniform action takes the chosen one's place.
    """

    def __init__(self, env: gym.Env, scale: float) -> None:
        super().__init__(env)
        if not 0 <= scale <= 1:
            raise InputError(f"action_noise must be between 0 and 1, not {scale}.")
        self.scale, self.codec = scale, action_codec(env.action_space)
        self.low, self.high = self.codec.low.numpy(), self.codec.high.numpy()

    def action(self, action: Any) -> Any:
        rng, codec = self.np_random, self.codec
        if codec.finite:
            swapped = rng.random() < self.scale
            return codec.decode(self.low + rng.integers(codec.sizes)) if swapped else action
        noise = self.scale * (self.high - self.low) / 2 * rng.standard_normal(codec.width)
        return codec.decode((codec.encode(action) + noise).clip(self.low, self.high))


class ActionDelay(gym.Wrapper):
    """Applies each action `steps` steps late. Until then it applies `idle`.

    Args:
        idle: By default the middle of the action space.
    """

    def __init__(self, env: gym.Env, steps: int, idle: Any = None) -> None:
        super().__init__(env)
        if steps not in range(MAX_DELAY + 1):
            raise InputError(f"action_delay must be 0 to {MAX_DELAY} whole steps, not {steps}.")
        codec = action_codec(env.action_space)
        middle = codec.decode(UniformPolicy(codec).act(codec.low[None])[0].numpy())
        self.steps, self.idle = int(steps), middle if idle is None else idle
        self.recall([])

    def recall(self, actions: list) -> None:
        """Act as if `actions`, oldest first, were all that the episode has seen so far."""
        padded = [self.idle] * self.steps + actions
        self.memory = deque(padded[len(padded) - self.steps :])

    def save_state(self) -> Any:
        return list(self.memory), StateAccess(self.env).save()

    def restore_state(self, state: Any) -> None:
        self.recall(state[0])
        StateAccess(self.env).restore(state[1])

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        self.recall([])
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> tuple:
        self.memory.append(np.array(action)[()])  # a copy, as callers may reuse their array
        return self.env.step(self.memory.popleft())


def with_transition_noise(mdp: FiniteMDP, epsilon: float, seed: int = 0) -> FiniteMDP:
    """A copy in which ‖P − P̂‖₁ is exactly `epsilon` for each pair, so that ε_P = `epsilon`.

    Each pair leaks probability to one random state, the same for every `epsilon`. Entering a
    terminal state ends the episode and pays what it does elsewhere. Any other false step pays
    what the pair's true steps pay. The rows of terminal states are left alone.
    """
    if not 0 <= epsilon <= 2:
        raise InputError(f"transition_noise is an L1 distance, from 0 to 2, not {epsilon}.")
    table, pair, pairs = mdp.outcomes, mdp.outcomes.pair, np.arange(mdp.rewards.size)
    terminal = np.bincount(table.next_state, table.terminated, mdp.states) > 0
    terminal &= mdp.start == 0
    live = ~terminal[pairs // mdp.actions]

    first = np.random.default_rng(seed).integers(mdp.states, size=(len(pairs), 1))
    tried = (first + np.arange(_TRIED)) % mdp.states
    direct = mdp.transitions[pairs.repeat(_TRIED), tried.ravel()].reshape(tried.shape)
    overlap: np.ndarray = np.where(terminal[tried], mdp.ends.reshape(-1, 1), direct)
    target, room = tried[pairs, overlap.argmin(1)], 2 * (1 - overlap.min(1))
    if (short := live & (room < epsilon - 1e-12)).any():
        state, action = divmod(int(short.argmax()), mdp.actions)
        raise InputError(
            f"State {state}, action {action} has room for a transition_noise of "
            f"{room[short.argmax()]:.3g}, not {epsilon}."
        )
    leak = live * np.minimum(epsilon / room.clip(min=1e-300), 1)

    ending, going_on = (table.prob * live[pair] * f for f in (table.terminated, ~table.terminated))
    end_reward = _mean_reward(table, table.next_state, ending, mdp.states)
    step_reward = _mean_reward(table, pair, going_on, len(pairs))
    reward = np.where(terminal[target], end_reward[target], step_reward)
    kept = table.prob * (1 - leak[pair]), table.next_state, table.reward, table.terminated
    added = leak, target, reward, terminal[target]
    columns = (np.insert(a, table.offsets[1:], b) for a, b in zip(kept, added, strict=True))
    offsets = table.offsets + np.arange(len(table.offsets))
    noisy = OutcomeTable(mdp.states, mdp.actions, offsets, *columns)
    return FiniteMDP.from_outcomes(noisy, mdp.gamma, mdp.start)


def _mean_reward(table: OutcomeTable, group: np.ndarray, mass: np.ndarray, size: int) -> np.ndarray:
    """Of each group's entries; the mean over all entries for a group that has none."""
    total, overall = np.bincount(group, mass, size), mass @ table.reward / (mass.sum() or 1)
    sums = np.bincount(group, mass * table.reward, size)
    return np.divide(sums, total, out=np.full(size, overall), where=total > 0)
