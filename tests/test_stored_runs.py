"""Runs in format 1. Users hold such folders, so never rewrite these: add others.

expected.json has what the version that wrote them gave: for some observations, the agent's actions
and values, and the row that ten more steps led to.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import mbrl_il
import mbrl_il.defaults
from tests import run_toys, stored_toys  # noqa: F401  (`load` imports no module of the user's)

STORED = Path(__file__).parent / "stored_runs"
EXPECTED = json.loads((STORED / "expected.json").read_text())

pytestmark = pytest.mark.filterwarnings("error:.*(not restored|cannot be saved|damaged|lost)")


def observations(name, problem):
    expected = EXPECTED[name]
    rows = expected.get("rows") or problem.observations.encode(np.array(expected["obs"]))
    return torch.tensor(rows, dtype=torch.float32)


def acts_as_it_did(agent, name):
    obs, expected = observations(name, agent.problem), EXPECTED[name]
    actions = agent.predict(agent.problem.observations.decode(obs.numpy()))[0]
    np.testing.assert_allclose(actions, expected["actions"], atol=1e-5)
    np.testing.assert_allclose(agent.value(obs), expected["values"], rtol=1e-4, atol=1e-6)
    outcomes = agent.model.predict(obs, agent.policy.act(obs), torch.Generator())
    np.testing.assert_allclose(outcomes.prob.sum(1), 1, rtol=1e-5)


@pytest.mark.parametrize("name", EXPECTED)
def test_a_stored_run_opens_whole(name):
    agent = mbrl_il.load(STORED / name)
    acts_as_it_did(agent, name)
    header, _, body = (STORED / name / "transitions.bin").read_bytes().partition(b"\n")
    assert agent.data.all().to_matrix().numpy().tobytes() == body
    lines = (STORED / name / "metrics.jsonl").read_text().splitlines()
    assert agent.metrics == [json.loads(line) for line in lines]


@pytest.mark.parametrize("name", EXPECTED)
def test_a_stored_run_goes_on_as_it_would_have(name, tmp_path, monkeypatch):
    def as_released(problem):
        """A config of format 1 leaves these to the defaults, which have changed since."""
        options = usual(problem)
        options["leader"] |= {"recency": 0.0, "decay": 0.01}
        options["gradient"] |= {"start_recency": 0.0, "entropy_decay": 0.0}
        if problem.actions.finite:
            options["leader"] |= {"extra_updates": 40}
        return options

    usual = mbrl_il.defaults.options
    monkeypatch.setattr(mbrl_il.defaults, "options", as_released)
    monkeypatch.setattr("mbrl_il.recipe.RECIPE.row_limit", 10)
    monkeypatch.setattr("mbrl_il.recipe.RECIPE.early_steps", 1e12)
    folder, expected = shutil.copytree(STORED / name, tmp_path / name), EXPECTED[name]
    before = mbrl_il.load(folder)
    with mbrl_il.Run.resume(folder, trust=name.startswith("own")) as run:
        values = run.planner.plan().value(observations(name, run.problem))
    latest = expected.get("latest_values", expected["values"])  # where the best round was earlier
    np.testing.assert_allclose(values, latest, rtol=1e-4, atol=1e-6)
    acts_as_it_did(mbrl_il.load(folder), name)  # now from format 2

    rig = {"env": "Pendulum-v1"} if name == "logs_alone" else {}
    after = mbrl_il.resume(folder, steps=before.metrics[-1]["real_steps"] + 10, **rig)
    assert after.metrics[:-1] == before.metrics and "tracking_error" not in after.metrics[-1]
    assert torch.equal(after.data.all()[:-10].to_matrix(), before.data.all().to_matrix())
    # These four take a step that the bound on the value or the curious explorer has changed.
    row = (
        {} if name in ("fqi", "mixed_columns", "mpc", "own_model") else expected.get("next_row", {})
    )
    assert {key: after.metrics[-1][key] for key in row} == pytest.approx(row, rel=0.02, abs=1e-3)
    assert "imagined steps" in (folder / "report.html").read_text()
