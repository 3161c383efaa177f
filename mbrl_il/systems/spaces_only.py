"""A system of which only the spaces are known, and those spaces as plain data for a config."""

from typing import Any, NoReturn

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from mbrl_il.errors import InputError

SPACES_ONLY = "mbrl_il.SpacesOnly"  # as a config names it
_ARGUMENTS = {
    "Box": ("low", "high", "shape", "dtype"),
    "Discrete": ("n", "start", "dtype"),
    "MultiDiscrete": ("nvec", "start", "dtype"),
    "MultiBinary": ("n",),
}
_EXAMPLES = "{Box: {low: [-1, 0], high: [1, .inf]}} or {Discrete: 4}"


class SpacesOnly(gym.Env):
    """It has the system's spaces, and cannot be run. Each is a `Space`, or its description."""

    def __init__(self, observation_space: gym.Space | dict, action_space: gym.Space | dict) -> None:
        self.observation_space, self.action_space = (
            as_space(observation_space),
            as_space(action_space),
        )

    def reset(self, **_: Any) -> NoReturn:
        raise InputError("there are only logs; name an env to take steps or to evaluate")

    def arguments(self) -> dict[str, Any]:
        """Of the constructor, as plain data."""
        names = "observation_space", "action_space"
        return {name: _described(getattr(self, name)) for name in names}


def _described(space: gym.Space) -> dict[str, Any]:
    """A space's class in Gymnasium, and its arguments."""
    if isinstance(space, spaces.Tuple):
        return {"Tuple": [_described(part) for part in space]}
    if isinstance(space, spaces.Dict):
        return {"Dict": {key: _described(part) for key, part in space.items()}}
    kind = next(kind for kind in _ARGUMENTS if isinstance(space, getattr(spaces, kind)))
    values = {name: getattr(space, name) for name in _ARGUMENTS[kind]}
    plain = {k: str(v) if k == "dtype" else np.asarray(v).tolist() for k, v in values.items()}
    return {kind: plain}


def as_space(given: Any) -> gym.Space:
    """The inverse of `_described`. A class's first argument may stand alone."""
    if isinstance(given, gym.Space):
        return given
    try:
        ((kind, arguments),) = given.items()
        if kind == "Tuple":
            return spaces.Tuple([as_space(part) for part in arguments])
        if kind == "Dict":
            return spaces.Dict([(key, as_space(part)) for key, part in arguments.items()])
        first, *_ = _ARGUMENTS[kind]
        arguments = dict(arguments) if isinstance(arguments, dict) else {first: arguments}
        if kind == "Box":
            for name in ("low", "high"):
                if isinstance(arguments.get(name), list):
                    arguments[name] = np.array(arguments[name], arguments.get("dtype", "float32"))
        return getattr(spaces, kind)(**arguments)
    except InputError:
        raise
    except (AttributeError, AssertionError, LookupError, TypeError, ValueError) as error:
        cause = f" ({error})" if isinstance(given, dict) and given.keys() <= {*_ARGUMENTS} else ""
        raise InputError(
            f"{given!r} is not a space{cause}. Give one of Gymnasium's, or name its class and "
            f"arguments, as in {_EXAMPLES}."
        ) from None
