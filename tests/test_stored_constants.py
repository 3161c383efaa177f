"""An agent's file describes its networks, so retuning the code does not change a stored agent."""

import sys
from dataclasses import asdict

import pytest
import torch

import mbrl_il
import mbrl_il.planners.mpc
from mbrl_il.recipe import RECIPE
from mbrl_il.storage.saved_agent import pack_agent
from tests.test_stored_runs import EXPECTED, STORED, observations

PACKAGES = ("mbrl_il.nn.", "mbrl_il.models.", "mbrl_il.planners.")


def outputs(agent, obs):
    rng = torch.Generator().manual_seed(0)
    far = obs if agent.problem.observations.categorical else torch.cat([obs, 100 * obs])
    with torch.no_grad():
        actions = [agent.policy.act(far), agent.policy.act(far, rng)]
        outcomes = agent.model.predict(far, actions[0], rng)
        return [*actions, agent.value(far), *vars(outcomes).values()]


@pytest.mark.parametrize("name", [name for name in EXPECTED if not name.startswith("own")])
def test_no_constant_of_the_code_changes_a_stored_agent(name, tmp_path, monkeypatch):
    agent = mbrl_il.load(STORED / name)
    (tmp_path / "agent.safetensors").write_bytes(pack_agent(agent)[0])
    obs = observations(name, agent.problem)
    expected = outputs(agent, obs)
    for module in [each for path, each in sys.modules.items() if path.startswith(PACKAGES)]:
        for constant, number in list(vars(module).items()):
            if constant.isupper() and type(number) in (int, float):
                monkeypatch.setattr(module, constant, 2 * number)
    for field, number in asdict(RECIPE).items():
        monkeypatch.setattr(RECIPE, field, 2 * number)
    for path in (STORED / name, tmp_path / "agent.safetensors"):  # formats 1 and 2
        torch.testing.assert_close(outputs(mbrl_il.load(path), obs), expected, rtol=0, atol=0)
