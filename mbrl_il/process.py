"""The settings of the process that a run changes, and how the user's own are put back.

Each change is a swap: a function that exchanges a setting with the one it holds. So the user's
code can be called from deep inside a round, by undoing this thread's swaps and redoing them.
"""

import os
import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from mbrl_il.randomness import Rng, draw_seed


class _Thread(threading.local):
    swaps: tuple[Callable[[], None], ...] = ()
    shipped_only = False  # whether the components that run here are all ours
    generator: Rng | None = None  # of new weights; None for torch's global one


class _Process:
    """What the threads share. A fork starts afresh, as the others' turns would never end."""

    def __init__(self) -> None:
        self.generators = threading.RLock()
        self.thread_counts: dict[object, int] = {}  # the user's, for each computation under way


_thread, _process = _Thread(), _Process()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _Process.__init__(_process))


@contextmanager
def computing(threads: int, *, shipped_only: bool = False) -> Iterator[None]:
    """Use `threads` torch threads with gradients on and autocast off, whatever the caller has."""
    ticket, before = object(), _thread.shipped_only
    # A new thread starts with the count that was set last, which may be another run's.
    users = next(iter(list(_process.thread_counts.values())), torch.get_num_threads())
    _process.thread_counts[ticket] = users
    if not _thread.swaps and torch.get_num_threads() != users:
        torch.set_num_threads(users)
    _thread.shipped_only = shipped_only
    try:
        with _swapped(_torch_modes, _set_torch_modes, (threads, True, False)):
            yield
    finally:
        _thread.shipped_only = before
        _process.thread_counts.pop(ticket, None)


@contextmanager
def seeded(rng: Rng) -> Iterator[None]:
    """Make a step of the algorithm repeatable. Our own components need no global generator."""
    if not _thread.shipped_only:
        with borrowed_globals(rng):
            yield
        return
    # Denormal numbers are very slow, but flushing them breaks other people's code. The threads
    # of a pool would keep the flag for good.
    flush = _flushes() or torch.get_num_threads() == 1
    with (
        _swapped(_generator, _set_generator, torch.Generator().manual_seed(draw_seed(rng))),
        _swapped(_flushes, torch.set_flush_denormal, flush),
    ):
        yield


@contextmanager
def borrowed_globals(rng: Rng) -> Iterator[None]:
    """Seed the global generators for code that insists on them. Threads take turns at this."""
    seed, lock, held = draw_seed(rng), _process.generators, False
    gpus = [rng.device] if rng.device.type == "cuda" else []

    def hold(wanted: bool) -> None:
        nonlocal held
        (lock.acquire if wanted else lock.release)()
        held = wanted

    def read() -> list:
        states = [random.getstate(), np.random.get_state(legacy=False)]  # noqa: NPY002
        return [*states, torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus)]

    def write(states: list | None) -> None:
        if states is None:
            random.seed(seed)
            np.random.seed(seed)  # noqa: NPY002
            devices = [torch.device("cpu"), *gpus]
            states = [torch.Generator(d).manual_seed(seed).get_state() for d in devices]
        else:
            random.setstate(states.pop(0))
            np.random.set_state(states.pop(0))  # noqa: NPY002
        torch.set_rng_state(states[0])
        for gpu, state in zip(gpus, states[1:], strict=True):
            torch.cuda.set_rng_state(state, gpu)

    with (
        _swapped(lambda: held, hold, True),
        _swapped(read, write, None),
        _swapped(_generator, _set_generator, None),
    ):
        yield


def as_user(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call the user's code with the process as the user left it."""
    swaps, _thread.swaps = _thread.swaps, ()
    for swap in reversed(swaps):
        swap()
    try:
        return function(*args, **kwargs)
    finally:
        for swap in swaps:
            swap()
        _thread.swaps = swaps


def shipped_only() -> bool:
    """Whether the components that run in this thread are all ours."""
    return _thread.shipped_only


def initial_normal(*shape: int) -> torch.Tensor:
    """Random numbers for a constructor, which is given no generator."""
    return torch.randn(shape, generator=_thread.generator)


@contextmanager
def _swapped(read: Callable[[], Any], write: Callable[[Any], Any], value: Any) -> Iterator[None]:
    def swap() -> None:
        nonlocal value
        wanted, value = value, read()
        write(wanted)

    outer = _thread.swaps
    swap()
    _thread.swaps = (*outer, swap)
    try:
        yield
    finally:
        _thread.swaps = outer
        swap()


def _torch_modes() -> tuple[int, bool, bool]:
    return torch.get_num_threads(), torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")


def _set_torch_modes(modes: tuple[int, bool, bool]) -> None:
    torch.set_num_threads(modes[0])
    torch.set_grad_enabled(modes[1])
    torch.set_autocast_enabled("cpu", modes[2])


def _flushes() -> bool:
    return sys.float_info.min / 2 == 0


def _generator() -> Rng | None:
    return _thread.generator


def _set_generator(generator: Rng | None) -> None:
    _thread.generator = generator
