"""What a run returns: a policy to act with or to export, with its value, model and data."""

import warnings
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mbrl_il.core import Model, Plan, Policy, Value
from mbrl_il.data import Dataset
from mbrl_il.errors import InputError
from mbrl_il.exporting import Program, export, is_onnx
from mbrl_il.gain import Gain
from mbrl_il.masking.policy import MaskedPolicy
from mbrl_il.masking.rounds import wishing
from mbrl_il.masks import encode_mask, example_masks, first_legal, offers_choice
from mbrl_il.metrics import Row, describe_return, last_test
from mbrl_il.outliers import Screen
from mbrl_il.problem import Problem
from mbrl_il.randomness import Rng, derive_rng
from mbrl_il.shielding.pid import Carrier
from mbrl_il.verdict import UNJUDGED, Verdict
from mbrl_il.view import View

_LOOP = """
    obs, _ = env.reset()
    state, done = None, False
    while not done:
        action, state = agent.predict(obs, state, episode_start=state is None)
        obs, reward, terminated, truncated, _ = env.step(action)
        done = terminated or truncated"""
_UNCOUNTED = (
    "This agent counts the steps to its episode's end. With no `state` or `episode_start`, it acts "
    f"as it would halfway there. Write the loop like this:\n{_LOOP}"
)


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
    gain: Gain | None = None  # over the baseline, or else the controller that wrote the logs
    last_verdict: Verdict = UNJUDGED  # for its file, which holds no rows

    def __post_init__(self) -> None:
        self.view = self.view or View(self.problem)
        self._rng = derive_rng(0, self.round, "predict", self.problem.device)
        self.carried_width = self.view.carried_width
        if isinstance(self.policy, Carrier):
            self.carried_width = self.policy.memory_width
        self._exported_rng: Rng | None = None
        codec = self.problem.observations
        discrete, largest = np.array(codec.sizes) > 0, np.finfo(np.float32).max
        self._low = np.where(discrete, codec.low.numpy(force=True), -largest)
        self._high = np.where(discrete, codec.high.numpy(force=True), largest)

    def __repr__(self) -> str:
        tested = last_test(self.metrics, self.round)
        about = f": {describe_return(tested)}" if tested else ""
        return f"Agent({self._name} of round {self.round}{about})"

    @property
    def interval(self) -> tuple[float, float] | None:
        """The 95% interval of `score`, or None if its episodes were too few or too alike."""
        tested = last_test(self.metrics, self.round) or {}
        low, high = tested.get("return_low"), tested.get("return_high")
        return None if low is None or high is None else (low, high)

    @property
    def verdict(self) -> Verdict:
        """What holds the run back, with the evidence and the next thing to try."""
        return Verdict.of(self.metrics) if self.metrics else self.last_verdict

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
        action_masks: Any = None,
    ) -> tuple[Any, Any]:
        """The action for one observation, or a batch of each, and the state to pass next time.

        As for SB3's recurrent policies, `state` is None at first, and `episode_start` marks the
        observations that begin an episode. An agent with no memory gives `state` back unchanged.
        `action_masks` are as for sb3-contrib. Without them, any masks that were learned apply.
        """
        rows = self._encode(observation)
        obs = torch.from_numpy(rows.reshape(-1, rows.shape[-1])).to(self.problem.device)
        carried = None
        only_counts = self.view.only_counts and not isinstance(self.policy, Carrier)
        if uncounted := state is None and episode_start is None and only_counts:
            warnings.warn(_UNCOUNTED, stacklevel=2)
            carried = self.view.midway(obs)
        elif self.carried_width:
            carried = obs.new_tensor(self._carried(state, episode_start, len(obs)))
        mask = None if action_masks is None else self._masks(action_masks, len(obs))
        with torch.no_grad():
            chosen, carried = self.step(obs, carried, None if deterministic else self._rng, mask)
        state = state if carried is None or uncounted else carried.numpy(force=True)
        action = chosen.numpy(force=True)
        return self.problem.actions.decode(action if rows.ndim > 1 else action[0]), state

    def step(
        self, obs: Tensor, carried: Any, rng: Rng | None = None, mask: Tensor | None = None
    ) -> tuple[Tensor, Any]:
        """`predict` on rows, unchecked: the actions, and what the next step needs. See `View`."""
        view, actions = self.view, self.problem.actions
        if isinstance(self.policy, Carrier):  # it has its own memory, not the window
            chosen, carried = self.policy.step(obs, carried)
            return chosen if mask is None else first_legal(chosen, mask, actions), carried
        state = view.recall(obs, carried)
        chosen = self.policy.act(state, rng) if mask is None else self._masked.act(state, rng, mask)
        if view.window:
            carried = view.carry(state, chosen.clamp(actions.low, actions.high))
        return chosen, carried

    def export(self, path: str | Path, *, mask_input: bool = False) -> Path:
        """Write the policy, as ONNX or for `torch.export.load`, as the suffix says.

        With `mask_input`, the file requires an action mask. Otherwise any learned masks apply, and
        the ONNX file of an agent that has them also takes a mask if it is given one.
        """
        rows = self.problem.observations.example(8)
        if len(self.data):
            seen = self.data.sample(256, derive_rng(0, device=rows.device.type))
            rows = torch.cat([rows, seen.obs])
        examples = {"obs": rows}
        if self.carried_width:
            begun = rows.new_zeros(len(rows), self.carried_width)
            with torch.no_grad():
                examples["state"] = self.step(rows.roll(1, 0), begun)[1]
        optional = not mask_input and is_onnx(path) and isinstance(self.policy, MaskedPolicy)
        if mask_input or optional:
            examples["action_mask"] = example_masks(len(rows), self.problem.actions)
            self._masked  # noqa: B018  (it must not be built while tracing)

        def step(obs: Tensor, state: Any = None, action_mask: Any = None) -> tuple[Tensor, Any]:
            return self.step(obs, state, rng, action_mask)

        rng, left_out = self._exported_rng, ["action_mask"] if optional else []
        options: dict[str, Any] = {"name": self._name, "optional": left_out, "rng": rng}
        view = None if isinstance(self.policy, Carrier) else self.view
        return export(Program(step, self.problem, examples, view=view, **options), path)

    @property
    def _name(self) -> str:
        return type(wishing(self.policy)).__name__

    @cached_property
    def _masked(self) -> MaskedPolicy:
        return MaskedPolicy.of(self.view.problem, Plan(self.policy, self.value), self.model)

    def _masks(self, given: Any, count: int) -> Tensor:
        flags = np.atleast_2d(encode_mask(given, self.problem.actions))
        if len(flags) not in (1, count):
            raise InputError(f"There are {len(flags)} action masks for {count} observations.")
        if not offers_choice(flags, self.problem.actions).all():
            raise InputError("An action mask leaves no action to choose.")
        return torch.from_numpy(flags).to(self.problem.device).expand(count, -1)

    def _carried(self, state: Any, episode_start: Any, count: int) -> np.ndarray:
        remembers = self.view.window or isinstance(self.policy, Carrier)
        if state is None and episode_start is None and remembers:
            raise InputError(
                "This agent acts on the last few steps, so `predict` needs the state that it "
                f"returned last time, or `episode_start`. Write the loop like this:\n{_LOOP}"
            )
        shape = count, self.carried_width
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
