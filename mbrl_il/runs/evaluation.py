"""Scores the deterministic policy on the real system, apart from the training data."""

import math
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from mbrl_il.agent import Agent
from mbrl_il.config import layout
from mbrl_il.config.settings import UNWRITTEN
from mbrl_il.core import Metrics
from mbrl_il.data import Dataset
from mbrl_il.errors import EnvError, InputError
from mbrl_il.files import writing
from mbrl_il.intervals import episode_mean
from mbrl_il.masks import stack_masks
from mbrl_il.metrics import finite
from mbrl_il.outliers import episode_returns
from mbrl_il.problem import Problem
from mbrl_il.process import computing
from mbrl_il.randomness import derive_rng, draw_seed
from mbrl_il.shielding.limits import Limits
from mbrl_il.states import is_bare
from mbrl_il.storage.journal import Journal
from mbrl_il.storage.saved_agent import load_trusted, stored_config
from mbrl_il.storage.signature import require_trust
from mbrl_il.systems.making import copier, fingerprint
from mbrl_il.systems.signals import sigterm_as_exit
from mbrl_il.systems.system import HeldEnv, System, episode_limit, is_simulator

FIRST_SEED = 10_000
TEST_EPISODES, _REAL_TEST_EPISODES = 100, 20
_FIRST_EPISODES, _MOST_EPISODES, _MOST_FINITE_EPISODES = 10, 20, 320
_IDENTICAL_EPISODES = 40
_MOST_COPIES = 20
_MOST_SEEN = 20_000
_STANDARD_ERRORS = 2


def fresh_seed(seed: int, round: int) -> int:
    """The first of a run of reset seeds that played no part in choosing the agent of `round`."""
    return 100 * FIRST_SEED + draw_seed(derive_rng(seed, round, "fresh starts")) // 2


class Evaluator:
    """Plays episodes of at most `limit` steps, each from a reset seed of its own.

    With `copy`, they run side by side on the envs that it makes, and `env` is left alone.
    `seen` holds training steps, which help to tell a wild reward from a rare one.
    """

    def __init__(
        self,
        env: gym.Env,
        problem: Problem,
        limit: int,
        *,
        copy: Callable[[], gym.Env] | None = None,
        seen: Dataset | None = None,
    ) -> None:
        self.problem, self.limit, self.copy, self.seen = problem, limit, copy, seen
        # Only Gymnasium's own simulators are known to have no faulty sensor.
        self.screens = not copy and not (is_simulator(env) and is_bare(env))
        self.systems = [] if copy else [System(env, problem, limit=limit, keeps=self.screens)]
        self.earlier_steps = 0
        self.limits: Limits | None = None
        self._crossings = 0  # steps, since the last score or test began
        # Where states are numbered: the last policy's [state, action] pairs, and its episodes as
        # [number, return, length, states]. Plain lists, so that a checkpoint can hold them.
        self.last: dict[str, list] = {"actions": [], "episodes": []}

    @property
    def steps(self) -> int:
        return self.earlier_steps + sum(system.steps for system in self.systems)

    @torch.no_grad()
    def score(self, agent: Agent, episodes: int | None, best: float = -math.inf) -> Metrics:
        """The mean return from reset seeds 10000 and up, by which rounds are compared.

        With `episodes` None, it plays only those that could change the ranking.
        """
        act, self._crossings = _Actor(agent), 0
        known = {} if episodes or agent.view.window else self._unchanged(act)
        count = episodes or _FIRST_EPISODES
        most = episodes or (_MOST_FINITE_EPISODES if self.problem.pairs else _MOST_EPISODES)
        while True:
            known |= self._play(act, [number for number in range(count) if number not in known])
            played = [known[number][:2] for number in range(count)]
            if count >= most or not _undecided(played, best):
                break
            count *= 2
        if act.memory and not episodes:
            self.last = {
                "actions": [[state, action[0].tolist()] for state, action in act.memory.items()],
                "episodes": [[number, *episode] for number, episode in known.items()],
            }
        returns, lengths = np.array(played).T
        return {
            "eval/return": float(returns.mean()),
            "eval/return_std": float(returns.std()),
            "eval/length": float(lengths.mean()),
            "eval/episodes": count,
            **({"eval/crossings": self._crossings} if self.limits else {}),
        }

    @torch.no_grad()
    def test(self, agent: Agent, episodes: int, first_seed: int) -> dict[str, Any]:
        """The mean return from reset seeds `first_seed` and up, with its 95% interval."""
        numbers = range(first_seed - FIRST_SEED, first_seed - FIRST_SEED + episodes)
        self._crossings = 0
        played = self._play(_Actor(agent), list(numbers))
        returns, lengths = np.array([episode[:2] for episode in played.values()]).T
        found = episode_mean(returns.tolist())
        return {
            "return": found.mean,
            "return_low": finite(found.low),
            "return_high": finite(found.high),
            "return_std": float(returns.std()),
            "length": float(lengths.mean()),
            "episodes": episodes,
            **({"crossings": self._crossings} if self.limits else {}),
        }

    def close(self) -> None:
        for system in self.systems if self.copy else ():
            system.env.close()

    def _unchanged(self, act: "_Actor") -> dict[int, tuple]:
        """The last policy's episodes that this one would play in the same way."""
        before = dict(self.last["actions"])
        if not before:
            return {}
        states, masks = zip(*map(_state_and_mask, before), strict=True)
        act.memory = {key: [one] for key, one in zip(before, act(states, masks), strict=True)}
        changed = {state for state in before if act.memory[state][0].tolist() != before[state]}
        if changed and not self.copy:
            return {}  # keeping only some would bias the mean, if the env ignores its seed
        episodes = self.last["episodes"]
        return {number: tuple(rest) for number, *rest in episodes if changed.isdisjoint(rest[-1])}

    def _play(self, act: "_Actor", episodes: list[int]) -> dict[int, tuple]:
        """The return, the length and the numbered states of each episode."""
        if not episodes:
            return {}
        # A remembered action costs nothing, so numbered states gain nothing from copies.
        numbered = isinstance(self.problem.observation_space, gym.spaces.Discrete)
        remember = numbered and not act.view.window
        width = min(len(episodes), _MOST_COPIES) if self.copy and not remember else 1
        while self.copy and len(self.systems) < width:
            self.systems.append(System(self.copy(), self.problem, limit=self.limit, keeps=False))
        played, rows = {}, []
        for first in range(0, len(episodes), width):
            group, act.visited = episodes[first : first + width], set()
            act.begin(len(group))
            returns = self._play_together(act.remembered if remember else act, group)
            for number, total, system in zip(group, returns, self.systems, strict=False):
                played[number] = (total, system.episode_step, sorted(act.visited, key=str))
                rows += [system.take()] if self.screens else []
        if rows:
            seen = self.seen.all()[-_MOST_SEEN:] if self.seen else None
            sound = episode_returns(rows, seen, self.problem)
            played = {n: (total, *played[n][1:]) for n, total in zip(episodes, sound, strict=True)}
        return played

    def _play_together(self, act: Callable, episodes: list[int]) -> list[float]:
        systems, returns = self.systems[: len(episodes)], [0.0] * len(episodes)
        try:
            for system, number in zip(systems, episodes, strict=True):
                system.reset(FIRST_SEED + number)
            live = list(enumerate(systems))
            while live := [(i, system) for i, system in live if system.obs is not None]:
                shown, masks = [s.shown for _, s in live], [s.legal_flags() for _, s in live]
                actions = act(shown, masks, [i for i, _ in live])
                before = self._shown(live) if self.limits else None
                for (i, system), action in zip(live, actions, strict=True):
                    returns[i] += system.send(action)
                if self.limits and before is not None:
                    sent = before.new_tensor(self.problem.actions.encode(actions))
                    crossed = self.limits.crossed(before, sent, self._shown(live))
                    self._crossings += int(crossed.any(-1).sum())
        except EnvError as error:
            raise EnvError(f"Evaluation stopped. {error}") from error
        return returns

    def _shown(self, live: list[tuple[int, System]]) -> torch.Tensor:
        rows = [self.problem.observations.encode(system.shown) for _, system in live]
        return torch.from_numpy(np.array(rows)).to(self.problem.device)


class _Actor:
    """A policy in the env's own terms, from a list of observations to their actions."""

    def __init__(self, agent: Agent) -> None:
        self.agent, self.problem, self.view = agent, agent.problem, agent.view
        self.memory: dict[int | str, Sequence] = {}  # by `_key`
        self.visited: set[int | str] = set()

    def begin(self, episodes: int) -> None:
        self._carried = torch.zeros(episodes, self.agent.carried_width, device=self.problem.device)

    def __call__(
        self, observations: Sequence, masks: Sequence, episodes: Sequence[int] = ()
    ) -> np.ndarray:
        rows = np.array([self.problem.observations.encode(obs) for obs in observations])
        if not np.isfinite(rows).all():
            raise EnvError("In evaluation, the env returned NaN or infinity in an observation.")
        obs = torch.from_numpy(rows).to(self.problem.device)
        mask = stack_masks(masks, self.problem.actions)
        if self.view.window:
            carried = self._carried[episodes]
            chosen, self._carried[episodes] = self.agent.step(obs, carried, mask=mask)
        else:
            chosen, _ = self.agent.step(obs, None, mask=mask)
        actions = chosen.numpy(force=True)
        if not np.isfinite(actions).all():
            raise InputError("The policy chose NaN or infinity, which was not sent to the env.")
        return self.problem.actions.decode(actions)

    def remembered(self, observations: list, masks: list, episodes: Sequence[int]) -> Sequence:
        self.visited.add(key := _key(int(observations[0]), masks[0]))
        if key not in self.memory:
            self.memory[key] = list(self(observations, masks))
        return self.memory[key]


def _key(state: int, mask: np.ndarray | None) -> int | str:
    """All that decides an action, in a form that a checkpoint can hold."""
    return state if mask is None else f"{state} {mask.tobytes().hex()}"


def _state_and_mask(key: int | str) -> tuple[int, np.ndarray | None]:
    state, _, mask = str(key).partition(" ")
    return int(state), np.frombuffer(bytes.fromhex(mask), bool) if mask else None


def _undecided(played: list[tuple[float, int]], best: float) -> bool:
    """Whether more episodes could change how their mean compares with `best`."""
    returns = np.array(played)[:, 0]
    if len(set(played)) == 1:  # no noise, or luck, which must not make a new best
        return returns[0] > best and len(played) < _IDENTICAL_EPISODES
    error = returns.std(ddof=1) / math.sqrt(len(returns))
    return returns.mean() + _STANDARD_ERRORS * error >= best


def evaluate_folder(
    folder: Path,
    *,
    env: str | None = None,
    kwargs: dict[str, Any] | None = None,
    episodes: int | None = None,
    seed: int | None = None,
    video: str | None = None,
    trust: bool = False,
) -> dict[str, Any]:
    """`Evaluator.test` of a run's agent, in its own env unless `env` or `kwargs` say otherwise."""
    config, as_trained = stored_config(folder), not (env or kwargs)
    used = {} if env else {"env": config.get("env")}
    if env in (None, config.get("env")):
        used["kwargs"] = config.get("kwargs")
    source, kwargs = env or used["env"], (used.get("kwargs") or {}) | (kwargs or {})
    if not isinstance(source, str) or UNWRITTEN in kwargs:
        raise InputError("This run's env was a Python object. Name it with --env.")
    limits = config.get("limits")
    limits = None if isinstance(limits, dict) and UNWRITTEN in limits else limits
    require_trust(folder, used | {"limits": limits}, trust)
    agent = load_trusted(folder, trust=trust)
    first = fresh_seed(config.get("seed") or 0, agent.round) if seed is None else seed
    kwargs |= {"render_mode": "rgb_array"} if video else {}
    real = config.get("real_system") if as_trained else None
    with sigterm_as_exit(), closing(HeldEnv(source, kwargs, real)) as held:
        agent.problem.require_spaces(held.env)
        if as_trained:
            (journal := Journal(folder / layout.TRANSITIONS, agent.problem)).read()
            journal.require_env(fingerprint(held.env))
        limit = config.get("episode_limit") or episode_limit(held.env)
        played = Filmed(held.env, Path(video)) if video else held.env
        copy = copier(held.env, source, kwargs)
        episodes = episodes or (_REAL_TEST_EPISODES if held.real else TEST_EPISODES)
        with computing(1):
            evaluator = Evaluator(played, agent.problem, limit, copy=copy, seen=agent.data)
            evaluator.limits = Limits(agent.problem, limits) if limits else None
            test = evaluator.test(agent, episodes, first)
        if isinstance(played, Filmed):
            played.finish()
    return test


class Filmed(gym.Wrapper):
    """Writes the first episode of an env that renders as `rgb_array` to an .mp4 or .gif file."""

    def __init__(self, env: gym.Env, path: Path) -> None:
        super().__init__(env)
        if path.suffix.lower() not in (".mp4", ".gif"):
            raise InputError(f"A video must end in .mp4 or .gif, not {path.name}.")
        if "rgb_array" not in env.metadata.get("render_modes", ()):
            raise InputError("The env cannot be filmed: it does not render as rgb_array.")
        rate = env.metadata.get("render_fps", 30)
        gif = path.suffix.lower() == ".gif"
        timing = (
            {"duration": 1000 / rate, "loop": 0} if gif else {"fps": rate, "macro_block_size": 2}
        )
        try:
            import imageio.v2

            with writing(path):
                self._writer = imageio.v2.get_writer(path, **timing)
        except ImportError:
            raise InputError('Videos need the video extra: pip install ".[video]".') from None
        self._path, self._episodes = path, 0

    def reset(self, **kwargs: Any) -> Any:
        self._episodes += 1
        return self._with_frame(self.env.reset(**kwargs))

    def step(self, action: Any) -> Any:
        return self._with_frame(self.env.step(action))

    def finish(self) -> None:
        with writing(self._path):
            self._writer.close()

    def _with_frame(self, result: Any) -> Any:
        if self._episodes == 1:
            frame: Any = self.env.render()
            self._writer.append_data(frame)
        return result
