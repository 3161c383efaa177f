"""What a run returns: a policy to act with or to export, with its value, model and data."""

import io
from contextlib import redirect_stderr
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor
from torch.distributions import Distribution

from mbrl_il.core import Model, Policy, Value
from mbrl_il.data import Dataset
from mbrl_il.errors import InputError
from mbrl_il.files import write_atomically
from mbrl_il.metrics import Row, describe_return, last_test
from mbrl_il.outliers import Screen
from mbrl_il.problem import Problem
from mbrl_il.randomness import Rng, derive_rng
from mbrl_il.view import View

_LOOP = """
    obs, _ = env.reset()
    state, done = None, False
    while not done:
        action, state = agent.predict(obs, state, episode_start=state is None)
        obs, reward, terminated, truncated, _ = env.step(action)
        done = terminated or truncated"""


@dataclass(eq=False, repr=False)
class Agent:
    """The policy of one round, with its value and model, and the whole run's data and rows.

    `problem` and `data` are plain. The policy, value and model take the states of `view`.
    """

    problem: Problem
    policy: Policy
    value: Value
    model: Model
    round: int = 0
    score: float | None = None  # its mean return: on fresh starts, once the run has ended
    data: Dataset = field(default_factory=Dataset)
    metrics: list[Row] = field(default_factory=list)
    folder: Path | None = None
    view: View = None  # type: ignore[assignment]  # by default, the plain observations

    def __post_init__(self) -> None:
        self.view = self.view or View(self.problem)
        self._rng = derive_rng(0, self.round, "predict", self.problem.device)
        codec = self.problem.observations
        discrete, largest = np.array(codec.sizes) > 0, np.finfo(np.float32).max
        self._low = np.where(discrete, codec.low.numpy(force=True), -largest)
        self._high = np.where(discrete, codec.high.numpy(force=True), largest)

    def __repr__(self) -> str:
        tested = last_test(self.metrics, self.round)
        about = f": {describe_return(tested)}" if tested else ""
        return f"Agent({type(self.policy).__name__} of round {self.round}{about})"

    @property
    def interval(self) -> tuple[float, float] | None:
        """The 95% interval of `score`, or None if its episodes were too few or too alike."""
        tested = last_test(self.metrics, self.round) or {}
        low, high = tested.get("return_low"), tested.get("return_high")
        return None if low is None or high is None else (low, high)

    @property
    def set_aside(self) -> dict[int, str]:
        """The rows of `data` that hold a wild reading, each by its index, with that reading."""
        return Screen(self.data, self.problem).set_aside

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = True,
    ) -> tuple[Any, Any]:
        """The action for one observation, or a batch of each, and the state to pass next time.

        As for SB3's recurrent policies, `state` is None at first, and `episode_start` marks the
        observations that begin an episode. An agent with no memory gives `state` back unchanged.
        """
        rows = self._encode(observation)
        obs = torch.from_numpy(rows.reshape(-1, rows.shape[-1])).to(self.problem.device)
        carried = None
        if self.view.window:
            carried = obs.new_tensor(self._carried(state, episode_start, len(obs)))
        with torch.no_grad():
            chosen, carried = self.step(obs, carried, None if deterministic else self._rng)
        state = state if carried is None else carried.numpy(force=True)
        action = chosen.numpy(force=True)
        return self.problem.actions.decode(action if rows.ndim > 1 else action[0]), state

    def step(self, obs: Tensor, carried: Any, rng: Rng | None = None) -> tuple[Tensor, Any]:
        """`predict` on rows, unchecked: the actions, and what the next step needs. See `View`."""
        view, actions = self.view, self.problem.actions
        state = view.recall(obs, carried)
        chosen = self.policy.act(state, rng)
        if view.window:
            carried = view.carry(state, chosen.clamp(actions.low, actions.high))
        return chosen, carried

    def export(self, path: str | Path) -> Path:
        """Write the deterministic policy for `torch.export.load`, which needs only torch."""
        rows = self.problem.observations.example(8)
        if len(self.data):
            seen = self.data.sample(256, derive_rng(0, device=rows.device.type))
            rows = torch.cat([rows, seen.obs])
        export_policy(self.policy, self.problem, rows, Path(path))
        return Path(path)

    def _carried(self, state: Any, episode_start: Any, count: int) -> np.ndarray:
        if state is None and episode_start is None:
            raise InputError(
                "This agent acts on the last few steps, so `predict` needs the state that it "
                f"returned last time, or `episode_start`. Write the loop like this:\n{_LOOP}"
            )
        shape = count, self.view.carried_width
        try:
            carried = np.zeros(shape) if state is None else np.array(state, float).reshape(shape)
            carried[np.broadcast_to(np.asarray(episode_start, bool).ravel(), count)] = 0
        except (ValueError, TypeError):
            raise InputError(
                f"For {count} observations, `state` must be what `predict` last returned for as "
                f"many, of shape {shape}, and `episode_start` one flag or {count}."
            ) from None
        if not np.isfinite(carried).all():
            raise InputError("`state` holds NaN or infinity, so `predict` did not return it.")
        return carried

    def _encode(self, observation: Any) -> np.ndarray:
        space = self.problem.observation_space
        try:
            rows = self.problem.observations.encode(observation)
        except (ValueError, TypeError, LookupError) as error:
            raise InputError(f"Expected an observation of {space}, or a batch. {error}") from None
        if not ((rows >= self._low) & (rows <= self._high)).all():
            raise InputError(f"The observation {observation} is NaN, infinite or not in {space}.")
        return rows


class _Program(torch.nn.Module):
    """From a batch of observations to one of actions, each shaped like its space."""

    def __init__(self, policy: Policy, problem: Problem) -> None:
        super().__init__()
        self.policy, self.problem = policy, problem

    def forward(self, observations: Any) -> Tensor:
        parts = _leaves(observations, self.problem.observation_space)
        # `copy_`, because a traced `float()` would insist on the example's dtype.
        parts = [torch.empty(part.shape, device=part.device).copy_(part) for part in parts]
        rows = torch.cat([part.reshape(part.shape[0], -1) for part in parts], dim=1)
        codec = self.problem.actions
        action = self.policy.act(rows).clamp(codec.low, codec.high)
        dtype = np.dtype(codec.space.dtype)
        if dtype.kind != "f":
            return codec.structure(action.round()).long()
        return codec.structure(action.half() if dtype == np.float16 else action)


def export_policy(policy: Policy, problem: Problem, rows: Tensor, path: Path) -> None:
    """Trace the policy on two of `rows`, and check it on all of them before writing."""
    program, codec = _Program(policy, problem), problem.observations
    example, name = codec.structure(rows[:2].clone()), type(policy).__name__
    shapes: Any = torch.export.ShapesCollection()
    batch = torch.export.Dim("batch")
    for part in _leaves(example, codec.space):
        shapes[part] = {0: batch}
    unchecked = patch.object(Distribution, "_validate_args", False)  # the checks are untraceable
    with torch.no_grad(), unchecked, redirect_stderr(io.StringIO()):  # a failure prints the graph
        try:
            exported = torch.export.export(program, (example,), dynamic_shapes=shapes, strict=False)
            traced = exported.module()(codec.structure(rows))
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            raise InputError(
                f"torch.export cannot trace the policy {name}. One that searches or branches on "
                f"its input, as mpc's does, runs only through mbrl_il.load. ({cause})"
            ) from error
        if not torch.allclose(traced.float(), program(codec.structure(rows)).float(), atol=1e-5):
            raise InputError(
                f"The policy {name} acts differently once traced, so it is not exported."
            )
    content = io.BytesIO()
    torch.export.save(exported, content)
    write_atomically(path, content.getvalue())


def _leaves(value: Any, space: Space) -> list[Tensor]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        children = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        return [leaf for key, child in children for leaf in _leaves(value[key], child)]
    return [value]
