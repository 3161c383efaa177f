"""A round's row: what its steps and the trackers show, and its evaluation once the env is free."""

import math
import time
import warnings
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from mbrl_il.agent import Agent
from mbrl_il.config.settings import Settings
from mbrl_il.data import Dataset, Transitions
from mbrl_il.gain import Gain
from mbrl_il.masking.rounds import wishing
from mbrl_il.metrics import NOT_MARKOV, Row, json_safe
from mbrl_il.process import seeded
from mbrl_il.randomness import derive_rng
from mbrl_il.regret import Tracker
from mbrl_il.runs.evaluation import TEST_EPISODES, Evaluator, fresh_seed
from mbrl_il.runs.history import History
from mbrl_il.shielding.baseline import BASELINES
from mbrl_il.systems.system import System
from mbrl_il.trainer import Round

_CERTIFIED = "regret", "optimal_high", "return_low"


class RowMaker:
    """Describes each round, and tells the user once of wild rows and of skipped updates."""

    def __init__(self, history: History, settings: Settings, system: System) -> None:
        self.history, self.settings, self.system = history, settings, system
        self.train_seconds = 0.0
        self.named: set[int] = set()  # wild rows
        self._warned = False

    def row(
        self, round: Round, data: Dataset, trackers: dict[str, Tracker], eval_steps: int
    ) -> Row:
        logged, start = self.history.logged, time.perf_counter()
        self.train_seconds += sum(round.seconds.values())
        row: Row = {"round": round.index, "real_steps": self.history.real_steps(len(data))}
        row |= {"eval_steps": eval_steps, "train_seconds": self.train_seconds}
        if logged:
            row["logged_steps"] = min(len(data), logged)
        if len(data) > logged:
            cuts = {len(data) - row["real_steps"] + steps - 1 for steps in self.system.cuts}
            row |= _training_returns(round.data.all(), len(round.batch), cuts)
        if round.set_aside:
            row["set_aside"] = len(round.set_aside)
        screened = replace(round, batch=round.data.latest()), round.data
        # The certificate's proof allows no choice of rows, and counts no reset of a log.
        raw = replace(round, real_steps=max(len(data) - logged, 0)), data
        seed = self.history.seed(self.settings.seed)
        for name, tracker in trackers.items():
            with seeded(rng := derive_rng(seed, round.index, name, self.settings.device)):
                row |= tracker.observe(*(raw if name.startswith("certificate") else screened), rng)
        seconds = round.seconds | {"track": time.perf_counter() - start}
        self._tell(round)
        times = {f"time/{stage}_seconds": spent for stage, spent in seconds.items()}
        return json_safe(row | round.metrics | times)

    def resets(self, data: Dataset) -> int:
        """The real episodes that have begun in `data`."""
        rows = data.all()[self.history.logged :]
        begun = rows.step == 0
        if self.history.told:  # a log need not number its steps
            begun |= (rows.step < 0) & ~rows.follows()
        return int(begun.sum())

    def add_time(self, row: Row, stage: str, seconds: float) -> None:
        """Of a stage of training that follows the round."""
        self.train_seconds += seconds
        row |= {f"time/{stage}_seconds": seconds, "train_seconds": self.train_seconds}

    def add_findings(self, row: Row, findings: Row, *, finite: bool) -> None:
        """Exact regret and the certificate are withheld unless the observation is Markov."""
        row |= findings
        if findings.get("memory/markov", True):
            return
        if "regret/learned" in row:
            exact = ("regret/", "chain/", "return/")
            row |= {key: None for key in row if key.startswith(exact)}
        if self.settings.track_regret and finite:
            row["regret/learned_status"] = NOT_MARKOV
        if self.settings.certificate is not None:
            row |= dict.fromkeys(f"certificate/{key}" for key in _CERTIFIED)
            row |= {"certificate/regret_status": NOT_MARKOV, "certificate/met": False}

    def _tell(self, round: Round) -> None:
        wild = round.set_aside
        if new := [f"row {at + 1}, where {wild[at]}" for at in wild if at not in self.named]:
            more = f"; and {len(new) - 5:,} more, in agent.set_aside" if len(new) > 5 else ""
            listed = "; ".join(new[:5]) + more
            said = f"Wild readings are kept in the data, but not learned from: {listed}."
            warnings.warn(said, stacklevel=2)
            self.named |= wild.keys()
        skipped = [key for key in round.metrics if key.endswith("/skipped_updates")]
        if skipped and not self._warned:
            warnings.warn(
                f"In round {round.index}, updates were skipped because their gradients were not "
                f"finite. The rows count them as {' and '.join(skipped)}.",
                stacklevel=2,
            )
            self._warned = True


@dataclass
class _Entry:
    round: Round
    row: Row
    agent: Agent
    due: bool


class Scoreboard:
    """Holds each round until it is evaluated, since a reset would cut the open training episode."""

    def __init__(self, evaluator: Evaluator, episodes: int | None, agent: Agent) -> None:
        self.evaluator, self.episodes, self.best = evaluator, episodes, agent
        self.seconds, self.record = 0.0, -math.inf  # the best agent's score in the choosing
        self.baseline: Agent | None = None  # which any other must beat
        self._waiting: deque[_Entry] = deque()

    @property
    def rows(self) -> list[Row]:
        return [entry.row for entry in self._waiting]

    def recall(self, rows: list[Row]) -> None:
        """After a resume: the score by which the best agent was chosen."""
        chosen = (row.get("eval/return") for row in rows if row["round"] == self.best.round)
        if (record := next(chosen, self.best.score)) is not None:
            self.record = record
        if usual := [row["baseline/return"] for row in rows if "baseline/return" in row]:
            self.record = max(self.record, usual[-1])

    def add(
        self, round: Round, row: Row, agent: Agent, *, evaluate: bool, baseline: Agent | None = None
    ) -> None:
        self._waiting.append(_Entry(round, row, agent, evaluate))
        self.baseline = baseline
        if self.record == -math.inf or self.episodes == 0:
            if not baseline or row["baseline/beaten"]:
                self.best = agent
            elif self.keeps_baseline or not row.get("baseline/gain", 0) > 0:
                self.best = (
                    baseline  # an earlier winner stands only while the evidence leans its way
                )
        if baseline:
            row["baseline/kept"] = self.keeps_baseline

    @property
    def keeps_baseline(self) -> bool:
        return isinstance(wishing(self.best.policy), BASELINES)

    def evaluate(self) -> None:
        """Score every round that is due. The later of two equal policies has seen more data."""
        evaluated = False
        for entry in self._waiting:
            if entry.due:
                start = time.perf_counter()
                if self.baseline and self.record == -math.inf:
                    self.record = self.evaluator.score(self.baseline, self.episodes)["eval/return"]
                    self.best, entry.row["baseline/return"] = self.baseline, self.record
                entry.row |= self.evaluator.score(entry.agent, self.episodes, self.record)
                entry.row["time/eval_seconds"] = time.perf_counter() - start
                self.seconds += entry.row["time/eval_seconds"]
                entry.agent.score, entry.due, evaluated = entry.row["eval/return"], False, True
                if entry.row["eval/return"] >= self.record:
                    self.best, self.record = entry.agent, entry.row["eval/return"]
            if evaluated:
                entry.row["eval_steps"] = self.evaluator.steps

    def test(self, row: Row, seed: int) -> None:
        """Play the chosen agent again, on fresh starts: its score in the choosing was lucky."""
        start, best = time.perf_counter(), self.best
        first = fresh_seed(seed, best.round)
        found = self.evaluator.test(best, self.episodes or TEST_EPISODES, first)
        if self.baseline:
            usual = self.evaluator.test(self.baseline, self.episodes or TEST_EPISODES, first)
            beaten = not self.keeps_baseline and _beats(
                found, usual, [*best.metrics, *self.rows], best.round
            )
            row |= {"baseline/kept": not beaten, "final/baseline_return": usual["return"]}
            if best.gain:  # real episodes now tell it
                new, old = ((x["return"], x["return_std"], x["episodes"]) for x in (found, usual))
                best = replace(best, gain=Gain.between(new, old, best.gain.steps))
            best, found = (best, found) if beaten else (self.baseline, usual)
        row |= {f"final/{name}": number for name, number in found.items()}
        row |= {"final/round": best.round, "eval_steps": self.evaluator.steps}
        row["time/eval_seconds"] += time.perf_counter() - start
        self.best = replace(best, score=found["return"])

    def release(self, *, unevaluated: bool = False) -> Iterator[tuple[Round, Row]]:
        """The rounds whose rows are final, in order."""
        while self._waiting and (unevaluated or not self._waiting[0].due):
            entry = self._waiting.popleft()
            yield entry.round, entry.row


def _beats(found: Row, usual: Row, rows: list[Row], round: int) -> bool:
    """Whether the agent did better than the baseline on the same starts, and not by luck alone."""
    foretold = any(row["baseline/beaten"] for row in rows if row["round"] == round)
    error = math.hypot(found["return_std"], usual["return_std"]) / math.sqrt(found["episodes"])
    gain = found["return"] - usual["return"]
    return gain > 0 and (foretold or (found["episodes"] > 1 and gain > 2 * error))


def _training_returns(rows: Transitions, fresh: int, cuts: set[int]) -> Row:
    """Of the whole episodes that ended in the last `fresh` of `rows`, and not at `cuts`."""
    new = rows[len(rows) - fresh :]
    ends = ((new.terminated | new.truncated) & (new.step >= 0)).nonzero()[:, 0] + len(rows) - fresh
    returns: dict[bool, list[float]] = {False: [], True: []}
    for end, step in zip(ends.tolist(), rows.step[ends].tolist(), strict=True):
        if end in cuts:
            continue
        episode = slice(max(end - step, 0), end + 1)
        returns[bool(rows.exploratory[episode].any())].append(float(rows.reward[episode].sum()))
    row: Row = {}
    if returns[False]:
        row |= {
            "train/return": float(np.mean(returns[False])),
            "train/episodes": len(returns[False]),
        }
    if returns[True]:
        row["train/exploring_return"] = float(np.mean(returns[True]))
    if len(own := new.reward[~new.exploratory]):
        row["train/reward"] = float(own.mean())
    return row
