import json
from html.parser import HTMLParser

import numpy as np
import pytest
import scipy.stats
import torch

import mbrl_il
from mbrl_il import CountLearner
from mbrl_il.intervals import interquartile_mean
from mbrl_il.randomness import categorical
from mbrl_il.reports.single import rollout_errors
from tests.run_toys import QUICK, Scripted, Slider


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), set(), []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)
        assert not any("nan" in text for name, text in attributes if name in ("points", "cy"))

    def handle_data(self, text):
        self.texts.append(text)


class Deaf(CountLearner):
    """Learns nothing after its first few steps."""

    def update(self, data, value, rng):
        if not self.counted:
            self.table, self.counted = self.table.added(data.all()[:3]), 3
        return {}


def stored_run(folder, returns, key="eval/return", **config):
    folder.mkdir(parents=True)
    (folder / "config.yaml").write_text(json.dumps({"env": "Task-v0"} | config))
    rows = [
        {"round": i, "real_steps": 10 * i, "train_seconds": i / 2, key: score}
        for i, score in enumerate(returns, 1)
    ]
    (folder / "metrics.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))


@pytest.mark.parametrize(
    ("options", "sentence"),
    [
        ({"learner": Deaf, "explorer": "uniform"}, "The model holds this run back."),
        ({"planner": Scripted, "explorer": "uniform"}, "The planner holds this run back."),
        (
            {"explorer": lambda _: lambda obs: 0, "explore_share": 1},
            "Too little exploration holds this run back.",
        ),
        ({}, "Nothing measurable holds this run back."),
    ],
)
def test_the_sentence_names_what_was_broken(options, sentence, tmp_path):
    lake = {"kwargs": {"is_slippery": False}, "steps": 3000, "round_steps": 500}
    mbrl_il.train("FrozenLake-v1", out=tmp_path, eval_episodes=1, **lake, **options)
    assert sentence in Page(tmp_path / "report.html").texts


def test_the_bottleneck_of_an_older_run_clears_nothing(tmp_path):
    stored_run(tmp_path / "run", ["none"] * 5, "bottleneck")
    texts = Page(mbrl_il.report(tmp_path)).texts
    assert texts[texts.index("Task-v0") + 1] == "It is not known how good this policy is."


@pytest.mark.parametrize(
    ("low", "high", "claim"),
    [(1, 5, "Better than"), (-1, 5, "Not shown to beat"), (None, -1, "Worse than")],
)
def test_the_gain_follows_the_verdict(low, high, claim, tmp_path):
    stored_run(tmp_path / "run", [])
    gain = {"gain/mean": 3, "gain/low": low, "gain/high": high, "gain/steps": 100}
    row = {"round": 1, "real_steps": 0} | gain
    (tmp_path / "run" / "metrics.jsonl").write_text(f"{json.dumps(row)}\n")
    texts = Page(mbrl_il.report(tmp_path)).texts
    headline, figures = texts[texts.index("Task-v0") + 4 :][:2]
    assert headline == f"{claim} the logged controller." and "+3 in 100 steps" in figures


@pytest.mark.parametrize(
    ("key", "headline"),
    [("train/return", "Training return 7"), ("eval/return", "Return not measured")],
)
def test_an_untested_run_does_not_lead_with_the_score_that_chose_it(key, headline, tmp_path):
    stored_run(tmp_path / "run", [9, 7, None], key)
    texts = Page(mbrl_il.report(tmp_path)).texts
    first, basis, *_ = texts[texts.index("Task-v0") + 4 :]  # after the verdict
    assert first == headline and "has not been tested" in basis


def test_a_page_has_every_panel_and_needs_nothing_else(tmp_path):
    agent = mbrl_il.train(Slider, steps=100, out=tmp_path, eval_episodes=2, **QUICK)
    page = Page(tmp_path / "report.html")
    subtitle, *verdict = page.texts[page.texts.index(tmp_path.name, 3) + 1 :][:4]
    assert " ".join(verdict) == str(agent.verdict)
    headline = next(text for text in page.texts if text.startswith("Return "))
    assert "loss advantage · planner gradient ·" in subtitle and "iterations" not in subtitle
    shown = float(headline.removeprefix("Return ").replace("−", "-"))
    assert shown == pytest.approx(agent.metrics[-1]["final/return"], rel=0.01)
    titles = "Against real steps, Against training time, Imagined against real return, "
    titles += "One-step error, Multi-step error, imagined steps, Time by phase, Regret"
    assert set(titles.split(", ")) <= set(page.texts)
    assert not page.tags & {"script", "link", "img"} and not page.attributes & {"src", "href"}


def test_names_stay_text(tmp_path):
    name = '"><img src onerror>&amp;'
    for seed in (0, 1):
        stored_run(
            tmp_path / f"{name}{seed}", [1, 2], env=name, seed=seed, group=name, learner=name
        )
    for folder in (tmp_path, tmp_path / f"{name}0"):
        page = Page(mbrl_il.report(folder))
        assert "img" not in page.tags and "onerror" not in page.attributes
        assert f"{name}0" in page.texts and name in page.texts


def test_runs_that_differ_only_in_seed_are_pooled(tmp_path):
    for seed, last in enumerate([0, 10, 20, 1000]):
        stored_run(tmp_path / f"a{seed}", [0, last], seed=seed, planner="vi")
    stored_run(tmp_path / "b", [9, 7, None], seed=0, planner="fqi")
    stored_run(tmp_path / "stopped", [], seed=0, planner="mpc")
    texts = Page(mbrl_il.report(tmp_path)).texts
    cells = texts[texts.index("Training seconds") + 1 :]
    assert cells[5:9] == ["planner fqi", "1", "7", "30"]
    assert cells[:2] == ["planner vi", "4"] and cells[2] == "15"  # too few for an interval


def test_labels_name_components_and_only_the_options_that_differ(tmp_path):
    def component(name, **options):
        return {"class_path": name, "init_args": {"rate": 0.1} | options}

    planners = component("a", horizon=4), component("a", horizon=8), component("b", horizon=2)
    for i, planner in enumerate(planners):
        stored_run(tmp_path / str(i), [1], planner=planner, learner=component("leader"))
    texts = Page(mbrl_il.report(tmp_path)).texts
    assert "They differ in planner, planner.horizon." in texts
    labels = texts[texts.index("Training seconds") + 1 :][:15:5]
    assert labels == ["planner a, planner.horizon 4", "planner a, planner.horizon 8", "planner b"]


def test_long_labels_are_cut_and_their_runs_kept_apart(tmp_path):
    for seed, values in enumerate(["1111111", "2222222", "2222223"]):
        options = dict(zip("abcdefg", map(int, values), strict=True))
        stored_run(tmp_path / values, [1], seed=seed, **options)
    texts = Page(mbrl_il.report(tmp_path)).texts
    assert "They differ in a, b, c, d and 3 more." in texts
    assert len({text for text in texts if text.startswith("a 2, b 2, c 2, d 2 and 3 more")}) == 2


def test_a_comparison_says_which_return_it_shows_and_of_how_many_runs(tmp_path):
    for seed in range(10):
        stored_run(tmp_path / f"a{seed}", [0, seed], "train/return", seed=seed)
    stored_run(tmp_path / "b", [50], "train/exploring_return", seed=10)
    texts = Page(mbrl_il.report(tmp_path)).texts
    _, _, measure, _, _, _, seeds, cell = texts[texts.index("Settings") :][:8]
    assert (measure, seeds) == ("On-policy training return", "10 of 11")
    assert cell.startswith("4.5 [")
    assert texts[texts.index("b") :][2:4] == ["50", "Training return with exploration"]


def test_the_interquartile_mean_and_its_interval():
    rng = np.random.default_rng(0)
    for count in (1, 3, 4, 10, 11):
        scores = rng.normal(size=count)
        assert interquartile_mean(scores).mean == pytest.approx(scipy.stats.trim_mean(scores, 0.25))
    found = map(interquartile_mean, rng.normal(size=(100, 20)))
    low, high = np.transpose([(each.low, each.high) for each in found])
    assert np.mean((low < 0) & (high > 0)) >= 0.93 and np.median(high - low) < 1.3


def test_rollout_error_grows_with_a_bias_and_not_with_the_models_noise():
    class Drifting(mbrl_il.Model):
        def __init__(self, moves):
            self.moves = torch.tensor(moves)

        def predict(self, obs, action, rng):
            ones = torch.ones(len(obs), 1)
            move = self.moves[categorical(ones.expand(-1, len(self.moves)), rng)]
            return mbrl_il.Outcomes(ones, (obs + move[:, None])[:, None], ones, ones)

    count, ones = torch.arange(100.0)[:, None], torch.ones(100)
    rows = mbrl_il.Transitions(count, count, ones, count + 1, ones < 0, ones)
    problem, unit = (
        mbrl_il.Problem(Slider.observation_space, Slider().action_space),
        count.std(correction=0),
    )
    biased, still = rollout_errors(Drifting([1.5]), rows, problem)
    np.testing.assert_allclose(biased * float(unit), 0.5 * np.arange(1, 21), rtol=1e-4)
    np.testing.assert_allclose(still * float(unit), np.arange(1, 21), rtol=1e-4)
    assert rollout_errors(Drifting([-1.0, 3.0]), rows, problem).model[-1] < biased[-1] / 2
