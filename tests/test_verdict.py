"""The verdict: what it names, what it takes to clear a run, and that all who give it agree."""

import re
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

import mbrl_il
from experiments.verdict.__main__ import HALVES, jobs, truth
from experiments.verdict.tasks import HELD_OUT, TUNING
from mbrl_il import Model, Outcomes, Plan, Planner, Policy, Run, SpacesOnly, Transitions
from mbrl_il.cli import main
from mbrl_il.diagnosis.course import Course
from mbrl_il.policies import ZeroValue
from tests.run_toys import timeless
from tests.test_regret_trackers import Fixed, Line, LineModel


class Law(Policy):
    def __init__(self, law):
        self.law = law

    def act(self, obs, rng=None):
        return self.law(obs)


class Keeps(Planner):
    def __init__(self, law):
        self.law = law

    def update(self, model, data, rng):
        return {}

    def plan(self):
        return Plan(Law(self.law), ZeroValue())


def homing(obs):
    return (-obs).clamp(-1, 1)


def on_line(env=Line, law=homing, model=None, **options):
    """The options of a run with the true model and, by default, the best policy."""
    parts = {"learner": Fixed(model or LineModel(1)), "planner": Keeps(law), "explorer": "uniform"}
    return {"env": env, "steps": 400, "eval_episodes": 0, "out": False} | parts | options


def verdict(*args, **options):
    return mbrl_il.train(**on_line(*args, **options)).verdict


class Shaky(LineModel):
    """Right on average, with noise that the line does not have."""

    def predict(self, obs, action, rng):
        found = super().predict(obs, action, rng)
        noise = torch.tensor([-2.0, 2.0]).expand(len(obs), 2)
        reached = found.next_obs + noise[..., None]
        return Outcomes(noise * 0 + 0.5, reached, found.reward + noise, noise * 0 + 1)


class Costly(Line):
    """Only the action is ever paid for."""

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, -0.1 * float(action[0]) ** 2, *rest


class CostlyModel(LineModel):
    def predict(self, obs, action, rng):
        return Outcomes(obs * 0 + 1, (obs + action)[:, None], -0.1 * action**2, obs * 0 + 1)


class Switched(Line):
    action_space = Discrete(3, start=-1)

    def step(self, action):
        return super().step([action])


@pytest.mark.parametrize(
    ("options", "cause", "words"),
    [
        ({}, "none", "random or idle play"),
        ({"env": Switched, "law": lambda obs: homing(obs).round()}, "none", "gains [0-9]% more"),
        ({"steps": 100}, "steps", "Its 100 steps"),
        ({"law": lambda obs: 0.05 * homing(obs)}, "planner", "a short search"),
        ({"env": Switched, "law": torch.zeros_like}, "planner", "a short search"),
        ({"model": LineModel(-1), "law": lambda obs: -homing(obs)}, "model", r"misses \d+%"),
        ({"model": Shaky(1), "law": torch.zeros_like}, "model", r"misses \d+%"),
        ({"env": Costly, "model": CostlyModel(1), "law": torch.zeros_like}, "exploration", "price"),
        ({"explorer": lambda _: lambda obs: -obs / 4, "explore_share": 1}, "exploration", "varied"),
        ({"explore_share": 1}, "unknown", "took 0 of the 400 steps"),
        ({"track_regret": False}, "unknown", "track_regret"),
    ],
)
def test_each_cause_is_named_with_its_evidence(options, cause, words):
    found = verdict(**options)
    assert found.cause == cause
    assert re.search(words, str(found)) and str(found).endswith(found.advice)


def test_a_flawed_model_is_blamed_only_where_the_policy_is_poor():
    class Dull(LineModel):
        def predict(self, obs, action, rng):
            found = super().predict(obs, action, rng)
            return replace(found, reward=0.3 * found.reward)

    won = mbrl_il.train(**on_line(model=Dull(1)))
    assert won.metrics[-1]["estimate/model_misfit"] > 0.25
    assert won.verdict.cause not in ("model", "planner")
    assert verdict(model=Dull(1), law=torch.zeros_like).cause == "model"


def test_a_step_that_pays_nothing_for_falling_makes_no_clear_win():
    ended = (torch.arange(400) % 10 == 9) & (torch.arange(400) < 100)
    zeros = torch.zeros(400, 1)
    assert not Course.of(
        Transitions(zeros, zeros, 1.0 * ~ended, zeros, ended, zeros[:, 0])
    ).clear_win


def test_a_policy_that_has_only_just_become_good_is_not_cleared():
    class Late(Keeps):
        def update(self, model, data, rng):
            self.law = homing if len(data) >= 400 else torch.zeros_like
            return {}

    assert verdict(planner=Late(torch.zeros_like)).cause == "steps"
    assert verdict(planner=Late(torch.zeros_like), steps=700).cause == "none"


def test_hidden_state_is_named_with_memory_off():
    found = verdict(lambda: mbrl_il.simulators.ActionDelay(Line(), 2), memory=0)
    assert found.cause == "memory" and "2 steps late" in found.evidence and "auto" in found.advice


@pytest.mark.filterwarnings("ignore:Wild readings")
def test_a_slow_fall_that_no_short_search_can_stop_is_not_cleared():
    class Ledge(gym.Env):
        """Pays 1 a step until it has crept over the edge. The action is its speed."""

        observation_space, action_space = Box(-np.inf, np.inf), Box(-1, 1)

        def reset(self, *, seed=None, options=None):
            self.x = np.zeros(1, np.float32)
            return self.x, {}

        def step(self, action):
            self.x = self.x + action
            return self.x, 1.0, bool(abs(self.x[0]) > 1), False, {}

    class LedgeModel(Model):
        def predict(self, obs, action, rng):
            x, ones = obs + action, torch.ones_like(obs)
            return Outcomes(ones, x[:, None], ones, (x.abs() <= 1).float())

    def cause(law):
        return verdict(Ledge, law, LedgeModel(), explore_share=0.2, episode_limit=400).cause

    assert cause(lambda obs: 0 * obs + 0.007) == "planner"
    assert cause(lambda obs: (-obs).clamp(-0.1, 0.1)) != "planner"


def test_a_policy_that_fails_in_the_trial_does_not_end_the_run():
    def one_at_a_time(obs):
        assert len(obs) == 1, "no batches"
        return homing(obs)

    with pytest.warns(UserWarning, match="could not be tried"):
        found = verdict(law=one_at_a_time, rehearse=False)
    assert found.cause == "unknown" and "no batches" in found.evidence


def test_rows_between_trials_say_how_old_their_verdict_is(tmp_path):
    options = on_line(round_steps=20, steps=400)
    rows = mbrl_il.train(**options).metrics
    causes = [row["bottleneck"] for row in rows]
    assert causes == ["steps"] * 9 + ["unknown"] * 6 + ["none"] * 5
    old = [row["verdict/evidence"].startswith("This is as of step 320.") for row in rows[15:]]
    assert old == [False, True, True, True, False]
    # A run that was extended differs only in the row where it first ended.
    mbrl_il.train(**options | {"steps": 340, "out": tmp_path})
    parts = {key: options[key] for key in ("learner", "planner")}
    assert timeless(mbrl_il.resume(tmp_path, steps=400, **parts).metrics[17:]) == timeless(
        rows[17:]
    )


def test_the_agent_the_row_the_command_and_the_page_agree(tmp_path, capsys):
    main(["train", "FrozenLake-v1", "--steps", "600", "--out", str(tmp_path)])
    said, agent = capsys.readouterr().out.splitlines()[-1], mbrl_il.load(tmp_path)
    assert said == str(agent.verdict) == str(mbrl_il.load(tmp_path / "agent.safetensors").verdict)
    assert f"{agent.metrics[agent.round - 1]['regret/learned']:.3g}" in said
    assert agent.verdict.cause == agent.metrics[-1]["bottleneck"] != "unknown"
    assert agent.verdict.headline in (tmp_path / "report.html").read_text()
    with Run.resume(tmp_path) as run:
        assert run.agent.verdict == agent.verdict


def test_told_steps_are_judged_although_all_count_as_exploring():
    options = on_line()
    log = mbrl_il.train(**options).data
    del options["env"], options["steps"]
    run = Run(SpacesOnly(Line.observation_space, Line.action_space), **options)
    assert run.agent.verdict.cause == "unknown"
    run.tell(log)
    assert run.agent.verdict.cause == "none"


def test_the_battery_is_as_large_as_its_page_says():
    assert [len(list(jobs(half, 0))) for half in HALVES] == [171, 75]
    assert len(HELD_OUT) == len(TUNING) == 7 and not HELD_OUT.keys() & TUNING.keys()
    assert [truth("hasty", share) for share in (0.49, 0.5, 0.9)] == ["planner", "between", "solved"]
