"""Replays a round's gradient steps as a CUDA graph.

A step is hundreds of tiny kernels, and a GPU runs them faster than Python can launch them.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

import torch
from torch import Tensor

from mbrl_il.core import Model
from mbrl_il.problem import Problem
from mbrl_il.process import shipped_only
from mbrl_il.randomness import Rng

Result = TypeVar("Result")


class _Thread(threading.local):
    def __init__(self) -> None:
        self.streams: dict[torch.device, torch.cuda.Stream] = {}
        self.graphs: dict[torch.device, torch.cuda.CUDAGraph] = {}  # the next one reuses its memory


_thread = _Thread()


def suits_graphs(problem: Problem, model: Model) -> bool:
    """Whether a step is on a GPU, runs only our code, and copies nothing from the host."""
    rules = problem.reward or problem.terminated
    plain = shipped_only() and not rules and not problem.observations.categorical
    return (
        plain
        and getattr(type(model), "replayable", False)
        and torch.device(problem.device).type == "cuda"
    )


class Replayed(Generic[Result]):
    """Calls `step` with a rate. Once `ready` says so, a graph of it is replayed in its place.

    From then on, `step` must do the same operations on the same tensors, and read none back.
    """

    def __init__(self, step: Callable[[Tensor], Result], rng: Rng, ready: Callable[[], bool]):
        self.step, self.rng, self.ready = step, rng, ready
        self.graph: torch.cuda.CUDAGraph | None = None
        self.warm = False

    def __call__(self, rate: Tensor) -> Result:
        if self.graph is None:
            if not self.ready():
                return self.step(rate)
            with _side_stream(rate.device):
                if not self.warm:  # libraries set themselves up on first use, which no graph can
                    self.warm = True
                    return self.step(rate)
                self.graph = self._capture(rate)
        self.rate.copy_(rate)
        self.graph.replay()
        return self.result

    def _capture(self, rate: Tensor) -> torch.cuda.CUDAGraph:
        graph, earlier = torch.cuda.CUDAGraph(), _thread.graphs.get(rate.device)
        graph.register_generator_state(self.rng)
        self.rate = rate.clone()
        # Not `torch.cuda.graph`, which empties every cache and takes longer than the round.
        graph.capture_begin(earlier.pool() if earlier else None, "thread_local")
        try:
            self.result = self.step(self.rate)
        finally:
            graph.capture_end()
        _thread.graphs[rate.device] = graph
        return graph


@contextmanager
def _side_stream(device: torch.device) -> Iterator[None]:
    """The default stream cannot be captured."""
    if device not in _thread.streams:
        _thread.streams[device] = torch.cuda.Stream(device)
    usual, side = torch.cuda.current_stream(device), _thread.streams[device]
    side.wait_stream(usual)
    try:
        with torch.cuda.stream(side):
            yield
    finally:
        usual.wait_stream(side)
