"""Runs written by version 0.1.0. Users hold such folders, so never rewrite these: add others."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import mbrl_il

STORED = Path(__file__).parent / "stored_runs"
EXPECTED = json.loads((STORED / "expected.json").read_text())

pytestmark = pytest.mark.filterwarnings("error:.*not restored")


@pytest.mark.parametrize("name", EXPECTED)
def test_a_stored_run_acts_as_it_did(name):
    agent, expected = mbrl_il.load(STORED / name), EXPECTED[name]
    obs = np.array(expected["obs"])
    np.testing.assert_allclose(agent.predict(obs)[0], expected["actions"], atol=1e-5)
    values = agent.value(torch.from_numpy(agent.problem.observations.encode(obs)))
    np.testing.assert_allclose(values, expected["values"], rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("name", EXPECTED)
def test_a_stored_planner_goes_on_from_the_values_that_it_had(name, tmp_path):
    folder = shutil.copytree(STORED / name, tmp_path / name)
    run, expected = mbrl_il.Run.resume(folder), EXPECTED[name]
    obs = torch.from_numpy(run.problem.observations.encode(np.array(expected["obs"])))
    latest = expected.get("latest_values", expected["values"])  # where the best round was earlier
    np.testing.assert_allclose(run.planner.plan().value(obs), latest, rtol=1e-4, atol=1e-6)
    assert not list(run)


@pytest.mark.parametrize("name", EXPECTED)
def test_a_stored_run_resumes(name, tmp_path):
    folder = shutil.copytree(STORED / name, tmp_path / name)
    before = mbrl_il.load(folder)
    after = mbrl_il.resume(folder, steps=len(before.data) + 10)
    assert after.metrics[:-1] == before.metrics and "tracking_error" not in after.metrics[-1]
    assert torch.equal(after.data.all()[:-10].to_matrix(), before.data.all().to_matrix())
    assert "imagined steps" in (folder / "report.html").read_text()
