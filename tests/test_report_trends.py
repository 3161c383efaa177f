"""The report's real episode, and its paired difference of settings."""

import re
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

import mbrl_il
from tests.run_toys import QUICK
from tests.test_report import Page, stored_run


def trends(path):
    """By title, each chart's lines: their class, and their pieces in the units of the axes."""
    charts = {}
    for figure in re.findall(r"<figure>.*?</figure>", path.read_text()):
        if not (figure := ElementTree.fromstring(figure)).findall("svg/text[.='steps']"):
            continue
        labels = [(t, t.text.replace("−", "-")) for t in figure.iter("text") if t.text != "steps"]
        x = np.array([(t.get("x"), n) for t, n in labels if not t.get("text-anchor")], float)
        y = np.array([(t.get("y"), n) for t, n in labels if t.get("text-anchor")], float)[::-1]
        lines = charts[figure.find("h3").text] = {}
        for group in figure.iter("g"):
            for line in group.iter("polyline"):
                points = np.array([p.split(",") for p in line.get("points").split()], float)
                piece = np.interp(points[:, 0], *x.T), np.interp(points[:, 1] + 4, *y.T)
                lines.setdefault(group.get("class"), []).append(piece)
    return charts


def test_the_last_whole_episode_is_drawn_with_its_forecasts_and_limits(tmp_path):
    rng, level, text = np.random.default_rng(0), 0.0, ["Time,LI 1,FV 2"]
    for row in range(400):
        flow = rng.uniform(-1, 1)
        text.append(f"{row + 9 * (row // 61)},{level:.3f},{flow:.3f}")
        level = 0.8 * level + flow
    (tmp_path / "log.csv").write_text("\n".join(text))
    mbrl_il.train(
        logs=tmp_path / "log.csv",
        log_columns={"time": "Time", "obs": "LI 1", "action": "FV 2"},
        reward=lambda s, a, n: -n[:, 0].abs(),
        limits={"obs_0": (None, 4)},
        out=tmp_path / "run",
        **QUICK | {"learner.updates": 30, "planner.iterations": 1},
    )
    charts = trends(tmp_path / "run/report.html")
    assert list(charts) == ["FV 2 (action_0)", "LI 1 (obs_0)"]
    levels, flows = np.loadtxt(text[306:367], delimiter=",")[:, 1:].T
    [(time, shown)] = charts["LI 1 (obs_0)"]["c0"]
    assert time == pytest.approx(np.arange(61), abs=0.05)
    assert shown == pytest.approx(levels, abs=0.02)
    assert charts["FV 2 (action_0)"]["c0"][0][1][::2] == pytest.approx(flows[:-1], abs=0.02)
    assert charts["LI 1 (obs_0)"]["limit"][0][1] == pytest.approx([4, 4], abs=0.02)
    forecasts = charts["LI 1 (obs_0)"]["c1"]
    assert [round(time[0]) for time, _ in forecasts] == [0, 20, 40]
    for time, predicted in forecasts:  # a step's lag would miss by 0.6 on average
        assert np.abs(predicted - levels[time.round().astype(int)]).mean() < 0.2


def test_many_channels_are_folded_away(tmp_path):
    obs, ones = torch.randn(41, 70, generator=torch.Generator().manual_seed(0)), torch.ones(40)
    rows = mbrl_il.Transitions(obs[:-1], ones[:, None], ones, obs[1:], ones < 0, ones)
    system = mbrl_il.SpacesOnly(Box(-9, 9, (70,)), Box(0, 1, (1,)))
    mbrl_il.train(system, logs=rows, out=tmp_path / "run", **QUICK)
    assert len(trends(tmp_path / "run/report.html")) == 64
    assert "56 of the other 63" in Page(tmp_path / "run/report.html").texts


@pytest.mark.parametrize(
    ("gains", "cells"),
    [
        ([3, 4, 5, 3, 4, 5, 4, 4], ["8", "8", "4 [", "Better."]),
        ([-3, -4, -5, -3, -4, -5, -4, -4], ["8", "0", "−4 [", "Worse."]),
        ([3, -4, 5, -3, 4, -5, 8, 0], ["8", "4", "1 [", "No clear difference."]),
        ([0] * 6, ["6", "0", "0", "The same on every seed."]),
        ([3, 4, 5], ["3", "3", "4", "Too few seeds to tell."]),
        ([], ["0", "0", "–", "Too few seeds to tell."]),
    ],
)
def test_settings_are_compared_seed_by_seed(gains, cells, tmp_path):
    for seed in range(9):  # seeds differ by far more than the settings do
        stored_run(tmp_path / f"b{seed}", [100 * seed], seed=seed, group="default")
    for seed, gain in [*enumerate(gains), (20, 0)]:
        stored_run(tmp_path / f"a{seed}", [100 * seed + gain], seed=seed, group="new")
    texts = Page(mbrl_il.report(tmp_path)).texts
    label, *found = texts[texts.index("Conclusion") + 1 :][:5]
    assert label == "new"
    assert all(text.startswith(start) for text, start in zip(found, cells, strict=True)), found
