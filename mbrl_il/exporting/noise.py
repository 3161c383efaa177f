"""Turns a policy's draws from its generator into operations that a file can hold."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mbrl_il.randomness import Rng, uniform

_SHIFTS = 32


class Untraceable(Exception):
    """No way of tracing can succeed."""


class Noise(TorchFunctionMode):
    """Inside it, `rand`, `randn` and `randint` with the generator `rng` need no generator."""

    def __init__(self, rng: Rng | None) -> None:
        super().__init__()
        self.rng = rng
        if rng:
            self.shifts = uniform((_SHIFTS,), rng.clone_state())

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if kwargs.get("generator") is None:
            return func(*args, **kwargs)
        if kwargs["generator"] is not self.rng:
            raise Untraceable("it draws from a generator of its own")
        if func is torch.randint:
            low, high, shape = (0, *args)[-3:]
            return (self._uniform(shape) * (high - low)).long() + low
        if func not in (torch.rand, torch.randn):
            return func(*args, **kwargs | {"generator": None})
        shape = args[0] if isinstance(args[0], tuple | list) else args
        if func is torch.rand:
            return self._uniform(shape)
        radius = (-2 * (1 - self._uniform(shape)).log()).sqrt()  # Box and Muller (1958)
        return radius * (2 * math.pi * self._uniform(shape)).cos()

    def _uniform(self, shape: Any) -> Tensor:
        """onnxruntime starts `rand` from the same seed in every session of a process, so that a
        file that is opened for each episode would repeat its noise. Dropout's stream goes on, and
        a uniform number stays uniform under any shift modulo 1.
        """
        drawn = torch.rand(shape, device=self.shifts.device)
        _, kept = torch.native_dropout(self.shifts, 0.5, True)  # only its mask is never removed
        shifted = drawn + (kept.float() * self.shifts).sum()
        return shifted - shifted.floor()
