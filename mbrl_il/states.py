"""What the layers of an env do to it, and how to save, restore and set its state.

An env or a wrapper gives access by defining `save_state()` and `restore_state(state)`, or
`set_observation(obs)`, or all three. A wrapper that does so speaks for everything inside it.
Gymnasium's toy text, classic control and MuJoCo envs need no such methods.
"""

import copy
import inspect
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import wrappers

from mbrl_il.errors import InputError

_BOOKKEEPING = (
    wrappers.TimeLimit,
    wrappers.OrderEnforcing,
    wrappers.PassiveEnvChecker,
    wrappers.RecordEpisodeStatistics,
)
_WATCHERS = (
    *_BOOKKEEPING,
    gym.Env,
    gym.Wrapper,
    wrappers.HumanRendering,
    wrappers.RecordVideo,
    wrappers.RenderCollection,
)
_MONITOR = "stable_baselines3.common.monitor"  # a watcher too; importing it would load torch
_WITH_MEMORY = (
    wrappers.Autoreset,
    wrappers.DelayObservation,
    wrappers.FrameStackObservation,
    wrappers.NormalizeObservation,
    wrappers.NormalizeReward,
    wrappers.StickyAction,
    wrappers.TimeAwareObservation,
)


def layers(env: gym.Env) -> Iterator[gym.Env]:
    """The wrappers from the outside in, and then the env itself."""
    while isinstance(env, gym.Wrapper):
        yield env
        env = env.env
    yield env


def is_bare(env: gym.Env) -> bool:
    """Whether `env` holds none of the user's code, and its wrappers only keep books."""
    *outer, inner = layers(env)
    return is_shipped(type(inner)) and all(type(layer) in _BOOKKEEPING for layer in outer)


def families(env: gym.Env) -> list[str]:
    """Gymnasium's and our classes that `env` is of. A user's own `PendulumEnv` is not one."""
    return [kind.__name__ for kind in type(env).__mro__ if is_shipped(kind)]


def is_shipped(definition: Any) -> bool:
    return getattr(definition, "__module__", "").startswith(("gymnasium.", "mbrl_il."))


def declaration(kind: type) -> bool | None:
    """The `metadata["exact_table"]` of this very class. A subclass does not inherit the promise."""
    metadata = vars(kind).get("metadata")
    return metadata.get("exact_table") if isinstance(metadata, dict) else None


def overrider(layer: gym.Env, *methods: str) -> type | None:
    """A class of `layer` whose `methods` may change what the env, or its first `step`, does.

    Any override may, unless it is a known watcher's or the layer's class declares otherwise.
    Trying it out would spend real steps, and would miss a change that comes late or seldom.
    """
    if vars(layer).keys() & methods:  # patched on the object
        return type(layer)
    if declaration(type(layer)):
        return None
    kinds = [k for k in type(layer).__mro__ if k not in _WATCHERS and k.__module__ != _MONITOR]
    if not isinstance(layer, gym.Wrapper):  # the first class to define `step` is the env itself
        kinds = kinds[: max((i for i, k in enumerate(kinds) if "step" in vars(k)), default=0)]
    return next((kind for kind in kinds if vars(kind).keys() & methods), None)


class StateAccess:
    """An env's state, reached through its wrappers. Reset the env once before using it.

    `why_not_restorable` and `why_not_settable` are empty where that kind of access exists.
    `by_attributes` says that it goes through attributes which one of Gymnasium's classes keeps.
    Restoring or setting a state restarts the time limit's count, which is no part of the state.
    Wrappers of the classes `besides` are left to the caller.
    """

    def __init__(self, env: gym.Env, *, besides: type | tuple[type, ...] = ()) -> None:
        stack = [layer for layer in layers(env) if not isinstance(layer, besides)]
        self._clocks: list[Any] = [
            layer for layer in stack if isinstance(layer, wrappers.TimeLimit)
        ]
        own = [layer for layer in stack if _can_restore(layer) or _can_set(layer)]
        inner: Any = own[0] if own else stack[-1]
        self._state: Any = inner if own else _adapter(inner)
        self.by_attributes = isinstance(self._state, _Attributes)
        name = type(inner).__name__
        self.why_not_restorable = self.why_not_settable = ""
        if not _can_restore(self._state):
            self.why_not_restorable = f"{name} has no save_state() and restore_state(state)"
        if not _can_set(self._state):
            self.why_not_settable = f"{name} has no set_observation(obs)"
        elif not own and _observes_differently(inner):
            self.why_not_settable = f"{name} has observations of its own, and no set_observation"
        for wrapper in stack[: stack.index(inner)]:
            self._check_wrapper(wrapper)

    def save(self) -> Any:
        _require(self.why_not_restorable)
        return self._state.save_state()

    def restore(self, state: Any) -> None:
        _require(self.why_not_restorable)
        self._state.restore_state(state)
        self.restart_clock()

    def set_observation(self, obs: Any) -> Any:
        """Enter the state nearest to `obs`, and return the observation that it shows."""
        _require(self.why_not_settable)
        shown = self._state.set_observation(obs)
        self.restart_clock()
        return obs if shown is None else shown

    def determines_state(self, obs: Any) -> bool:
        """False for an observation that has lost part of the state, such as a clipped velocity."""
        return not isinstance(self._state, _Joints) or not self._state.is_clipped(obs)

    def restart_clock(self) -> None:
        for clock in self._clocks:
            clock._elapsed_steps = 0

    def _check_wrapper(self, wrapper: Any) -> None:
        name = type(wrapper).__name__
        reshapes = wrapper.observation_space != wrapper.env.observation_space
        transforms = isinstance(wrapper, gym.ObservationWrapper)
        if isinstance(wrapper, _WITH_MEMORY) or (reshapes and not transforms):
            reason = f"the wrapper {name} has a state of its own, and no methods to set it"
            self.why_not_restorable = self.why_not_settable = reason
        elif transforms:
            self.why_not_settable = f"the wrapper {name} changes the observations"


def _observes_differently(env: gym.Env) -> bool:
    readers = [getattr(type(env), name, None) for name in ("_get_obs", "_get_ob")]
    return any(reader and not is_shipped(reader) for reader in readers)


def _can_restore(thing: Any) -> bool:
    return has_method(thing, "save_state", 0) and has_method(thing, "restore_state", 1)


def _can_set(thing: Any) -> bool:
    return has_method(thing, "set_observation", 1)


def has_method(thing: Any, name: str, arguments: int) -> bool:
    """A flag, a `save_state(path)` or an answer of `__getattr__` has our name by chance."""
    if not inspect.isroutine(inspect.getattr_static(thing, name, None)):
        return False
    try:
        inspect.signature(getattr(thing, name)).bind(*[None] * arguments)
    except TypeError:
        return False
    except ValueError:  # a compiled method may not tell its signature
        pass
    return True


def _require(reason: str) -> None:
    if reason:
        raise InputError(f"The env's state cannot be set: {reason}.")


class _Attributes:
    """A state that lies in a few attributes."""

    names: tuple[str, ...] = ("state",)

    def __init__(self, env: Any) -> None:
        self.env = env

    def save_state(self) -> Any:
        return {name: copy.copy(getattr(self.env, name)) for name in self.names}

    def restore_state(self, state: Any) -> None:
        for name, value in state.items():
            setattr(self.env, name, copy.copy(value))


class _Table(_Attributes):
    names = ("s",)

    def set_observation(self, obs: Any) -> None:
        self.env.s = int(obs)


class _FickleTaxi(_Attributes):
    names = ("s", "fickle_step")


class _Blackjack(_Attributes):
    names = ("player", "dealer")

    def set_observation(self, obs: Any) -> Any:
        total, shown, usable_ace = map(int, obs)
        hidden = min(int(self.env.np_random.integers(1, 14)), 10)
        self.env.dealer = [shown, hidden]
        self.env.player = [1, total - 11] if usable_ace else [total // 2, total - total // 2]
        return self.env._get_obs()


class _Vector(_Attributes):
    def set_observation(self, obs: Any) -> None:
        self.env.state = np.array(obs, dtype=np.float64)


class _CartPole(_Vector):
    names = ("state", "steps_beyond_terminated")

    def set_observation(self, obs: Any) -> None:
        super().set_observation(obs)
        self.env.steps_beyond_terminated = None  # or the step that ends an episode pays nothing


class _Angles(_Attributes):
    """Observes the cosine and sine of each angle, and then the angular velocities."""

    def set_observation(self, obs: Any) -> Any:
        obs = np.array(obs, dtype=np.float64)
        split = 2 * len(obs) // 3
        angles = np.arctan2(obs[1:split:2], obs[:split:2])
        self.env.state = np.concatenate([angles, obs[split:]])
        obs[:split:2], obs[1:split:2] = np.cos(angles), np.sin(angles)
        return obs.astype(np.float32)


class _Physics:
    """All of MuJoCo's data: Ant and Humanoid read quantities left over from the last step."""

    def __init__(self, env: Any) -> None:
        self.env = env

    def save_state(self) -> Any:
        return copy.copy(self.env.data)

    def restore_state(self, state: Any) -> None:
        import mujoco

        mujoco.mj_copyData(self.env.data, self.env.model, state)


class _Joints(_Physics):
    """Observes the joint positions, less the first `skipped`, and then their velocities."""

    skipped = 0
    max_velocity = np.inf

    def set_observation(self, obs: Any) -> Any:
        import mujoco

        mujoco.mj_resetData(self.env.model, self.env.data)  # forget the solver's warm start
        self.env.set_state(*self._joints(np.asarray(obs, dtype=np.float64)))

    def is_clipped(self, obs: Any) -> bool:
        return bool(np.abs(self._joints(np.asarray(obs))[1]).max() >= self.max_velocity)

    def _joints(self, obs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        model = self.env.model
        hides = getattr(self.env, "_exclude_current_positions_from_observation", False)
        full = np.concatenate([self.env.init_qpos[: self.skipped * hides], obs])
        return full[: model.nq], full[model.nq : model.nq + model.nv]


class _Planar(_Joints):
    skipped = 1


class _Legged(_Planar):
    max_velocity = 10


class _Roaming(_Joints):
    skipped = 2


class _AngledJoints(_Joints):
    def set_observation(self, obs: Any) -> Any:
        super().set_observation(obs)
        return self.env._get_obs()


class _DoublePendulum(_AngledJoints):
    max_velocity = 10

    def _joints(self, obs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.array([obs[0], *np.arctan2(obs[1:3], obs[3:5])]), obs[5:8]


class _Reacher(_AngledJoints):
    def _joints(self, obs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.array([*np.arctan2(obs[2:4], obs[:2]), *obs[4:6]]), np.array([*obs[6:8], 0, 0])


# By class name, so that an env family's package is imported only by those who use it.
_ADAPTERS: dict[str, type] = {
    "BlackjackEnv": _Blackjack,
    "CartPoleEnv": _CartPole,
    "MountainCarEnv": _Vector,
    "Continuous_MountainCarEnv": _Vector,
    "PendulumEnv": _Angles,
    "AcrobotEnv": _Angles,
    "MujocoEnv": _Physics,
    "InvertedPendulumEnv": _Joints,
    "InvertedDoublePendulumEnv": _DoublePendulum,
    "ReacherEnv": _Reacher,
    "HalfCheetahEnv": _Planar,
    "HopperEnv": _Legged,
    "Walker2dEnv": _Legged,
    "SwimmerEnv": _Roaming,
    "AntEnv": _Roaming,
    "HumanoidEnv": _Roaming,
    "HumanoidStandupEnv": _Roaming,
    "FrozenLakeEnv": _Table,
    "CliffWalkingEnv": _Table,
    "TaxiEnv": _Table,
    "TableEnv": _Table,
}


def _adapter(env: Any) -> Any:
    family = next(filter(_ADAPTERS.__contains__, families(env)), None)
    if family == "TaxiEnv" and env.fickle_passenger:
        return _FickleTaxi(env)
    return _ADAPTERS[family](env) if family else None
