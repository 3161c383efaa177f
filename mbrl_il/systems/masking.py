"""Reads an env's action masks, in each of the ways that envs give them."""

import inspect
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from mbrl_il.errors import InputError
from mbrl_il.masks import encode_mask
from mbrl_il.spaces import Codec
from mbrl_il.states import has_method, layers


class MaskReader:
    """Gives flags [width], or None where the env shows no mask. `call` runs the env's code.

    Attributes:
        holder: The outermost layer with sb3-contrib's `action_masks()`.
        function: The env's `action_mask(obs)`, which tells of any state, as the taxi's does.
        last: The latest observation whose info held a mask, and that mask.
    """

    def __init__(self, env: gym.Env, actions: Codec, call: Callable[..., Any]) -> None:
        self.actions, self.call = actions, call
        # Statically, because a rig's `__getattr__` may answer to any name.
        named = ((x, inspect.getattr_static(x, "action_masks", None)) for x in layers(env))
        self.holder = next((layer for layer, found in named if found is not None), None)
        tellers: Any = (layer for layer in layers(env) if has_method(layer, "action_mask", 1))
        self.function = next((layer.action_mask for layer in tellers), None)
        self.last: tuple[Any, np.ndarray] | None = None
        firsts = np.cumsum((0, *actions.sizes[:-1])) - actions.low.numpy(force=True)
        self._shifts = firsts.astype(int).tolist() if actions.finite else []

    def allows(self, mask: np.ndarray, action: np.ndarray) -> bool:
        """For one action, as a row."""
        return all(
            mask[int(value) + shift] for value, shift in zip(action, self._shifts, strict=True)
        )

    def after_reset(self, obs: Any, info: Any) -> np.ndarray | None:
        return self._both(self._in_info(obs, info))

    def after_step(self, obs: Any, info: Any) -> np.ndarray | None:
        if type(info) is dict and not ("action_mask" in info or self.last or self.holder):
            return None  # most envs, at every step
        given = self._in_info(obs, info)
        if given is None and self.last:  # it shows a mask only where something is masked
            given = np.ones_like(self.last[1])
        return self._both(given)

    def after_setting(self, obs: Any) -> np.ndarray | None:
        """A state that was set comes with no info."""
        if not self.last:
            return self._both(None)
        shown, its_mask = self.last
        # A wrapper may have changed the observation or the mask since `function` saw them.
        if self.function and np.array_equal(self._ask(self.function, shown), its_mask):
            return self._both(self._ask(self.function, obs))
        if self.holder is None:
            raise InputError(
                "The mask of a state that was set is not known, since only reset() and step() "
                "give an info. Give the env action_masks(), or start from resets."
            )
        return self._both(None)

    def table(self, observations: Codec) -> Tensor | None:
        """The mask of every state of a `Discrete` space [S, width], if the env can tell them."""
        if self.function is None:
            return None
        states = observations.decode(observations.all_rows().numpy(force=True)).tolist()
        table = np.stack([self._ask(self.function, state) for state in states])
        ended = ~table.any(1, keepdims=True)  # no episode goes on from such a state
        return torch.from_numpy(table | ended).to(observations.device)

    def _in_info(self, obs: Any, info: Any) -> np.ndarray | None:
        if (given := info.get("action_mask") if isinstance(info, dict) else None) is None:
            return None
        self.last = obs, self._one(given)
        return self.last[1]

    def _both(self, given: np.ndarray | None) -> np.ndarray | None:
        own = None if self.holder is None else self._ask(_current, self.holder)
        return own if given is None else given if own is None else own & given

    def _ask(self, function: Callable[[Any], Any], argument: Any) -> Any:
        try:
            mask = self.call(function, argument)
        except Exception as error:
            raise InputError(f"Asking for it raised {type(error).__name__}: {error}") from error
        return None if mask is None else self._one(mask)

    def _one(self, mask: Any) -> np.ndarray:
        flags = encode_mask(mask, self.actions)
        if flags.size != flags.shape[-1]:
            raise InputError(f"One env has one action mask, not {len(flags)}.")
        return flags.reshape(-1)


def _current(holder: Any) -> Any:
    masks = holder.action_masks
    return masks() if callable(masks) else masks
