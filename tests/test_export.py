"""Exported files, as the program on a rig runs them."""

import re
import subprocess
import sys
import zipfile
from functools import cache, partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from gymnasium import spaces

import mbrl_il
from mbrl_il.cli import main
from mbrl_il.errors import InputError
from tests.run_toys import QUICK, Echo, Slider, nothing

STORED = Path(__file__).parent / "stored_runs"
OURS = ["network", "many_actuators", "discrete", "mixed_columns", "fqi", "table"]
BRIEF = {"steps": 20, "episode_limit": 5, "out": False, "track_regret": False, "rehearse": False}
WILD = [np.nan, np.inf, -np.inf, 3e38, -3e38, 1e9, -7.0, 0.5]
ALONE = """
import sys
sys.modules.update(torch=None, mbrl_il=None, onnx=None, gymnasium=None)
import numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
print(session.run(["action"], {"obs": numpy.float32([[0.6, 0.8, 3.0]])})[0].item())
"""


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def fast_exporter_only(request, monkeypatch):
    """A shipped policy that needed the slow one would make every `ask` wait for seconds."""
    if not re.search("newer_exporter|refused", request.node.name):
        monkeypatch.setattr(torch.onnx, "export", partial(older_only, torch.onnx.export))


def older_only(export, *args, dynamo, **options):
    assert not dynamo
    return export(*args, dynamo=dynamo, **options)


def opened(agent, name="policy.onnx"):
    """The exported file as a function from arrays to a list of arrays."""
    path = agent.export(name)
    if name.endswith(".pt2"):
        module = torch.export.load(path).module()

        def call(*inputs):
            outputs = module(*map(torch.tensor, inputs))
            return [each.numpy() for each in (outputs if len(inputs) > 1 else [outputs])]

        return call
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    names = [each.name for each in session.get_inputs()]
    return lambda *inputs: session.run(None, dict(zip(names, inputs, strict=True)))


def shaped(rows, space):
    return np.float32(rows).reshape(len(rows), *((-1,) if space.shape is None else space.shape))


def agent_of(act, observations=None, actions=None):
    class Own(mbrl_il.Policy):
        def act(self, obs, rng=None):
            return act(obs)

    box = spaces.Box(-1, 1, (1,))
    return mbrl_il.Agent(mbrl_il.Problem(observations or box, actions or box), Own(), nothing, None)


@cache
def remembering(kind):
    if kind == "table":
        return mbrl_il.train("FrozenLake-v1", memory=1, eval_episodes=0, **BRIEF | {"steps": 200})
    return mbrl_il.train(Slider(discrete=kind == "discrete"), memory=3, **BRIEF, **QUICK)


@pytest.mark.parametrize("name", [*OURS, "ppo", "a2c", "dqn", "sac", "td3"])
def test_every_shipped_policy_acts_as_predict_does_at_any_batch_size(name):
    agent = mbrl_il.load(STORED / name)
    policy, codec = opened(agent), agent.problem.observations
    for size in (1, 2, 7, 300):
        rows = np.resize(agent.data.all().obs.numpy(), (size, codec.width))
        wanted = agent.predict(codec.decode(rows))[0]
        (found,) = policy(shaped(rows, codec.space))
        np.testing.assert_allclose(found, wanted, atol=1e-5, rtol=0, strict=True)


@pytest.mark.parametrize(
    ("observations", "actions"),
    [
        (spaces.Discrete(3, start=10), spaces.MultiDiscrete([[2, 3]], start=[[-1, 4]])),
        (spaces.Box(-1, 1, (2, 3)), spaces.Box(2, 3, (1, 2))),
        (spaces.Tuple([spaces.Discrete(2), spaces.MultiBinary(2)]), spaces.Discrete(2, start=-1)),
        (spaces.Dict(b=spaces.Box(0, 1, (2,)), a=spaces.Discrete(3)), spaces.MultiBinary(2)),
        (spaces.Box(-9, 9, (), np.float64), spaces.Box(0.1, 0.3, (), np.float64)),
        (spaces.Box(0, 9, (2,), np.int32), spaces.Box(0, 200, (2,), np.uint8)),
        (spaces.MultiDiscrete([2, 3]), spaces.Box(-0.1, 0.3, (2,), np.float16)),
    ],
)
def test_every_space_is_exported_and_no_input_gives_an_action_outside_it(observations, actions):
    quick = {} if mbrl_il.Problem(observations, actions).pairs else QUICK
    agent = mbrl_il.train(Echo(observations, actions), **BRIEF, **quick)
    policy, codec, rows = opened(agent), agent.problem.observations, agent.data.all().obs.numpy()
    wanted = agent.predict(codec.decode(rows))[0]
    np.testing.assert_allclose(policy(shaped(rows, observations))[0], wanted, 0, 1e-5, strict=True)
    wild = np.random.default_rng(0).choice(WILD, (200, codec.width))
    (found,) = policy(shaped(wild, observations))
    assert gym.vector.utils.batch_space(actions, 200).contains(found)


def test_a_reading_far_from_zero_loses_no_precision():
    warm = gym.wrappers.TransformObservation(Slider(), lambda x: x + 330, spaces.Box(0, 400, (1,)))
    agent = mbrl_il.train(warm, **BRIEF | {"steps": 60})
    rows = agent.data.all().obs.numpy()
    np.testing.assert_allclose(opened(agent)(rows)[0], agent.predict(rows)[0], 0, 2e-6)


@pytest.mark.parametrize("name", ["policy.onnx", "policy.pt2"])
def test_a_policys_own_nan_or_excess_never_leaves_the_file(name):
    agent = agent_of(lambda obs: obs.log(), actions=spaces.Box(-2, 4, (1,)))
    (found,) = opened(agent, name)(np.float32([[-1], [0], [1], [1e9]]))
    assert found.tolist() == [[1], [-2], [0], [4]]


@pytest.mark.parametrize(
    ("kind", "name"),
    [("box", "p.onnx"), ("discrete", "p.onnx"), ("table", "p.onnx"), ("box", "p.pt2")],
)
def test_memory_is_carried_as_predict_carries_it_and_recovers_from_anything(kind, name):
    agent = remembering(kind)
    policy, space = opened(agent, name), agent.problem.observation_space
    rows = shaped(agent.data.all().obs[:12].numpy(), space)

    def played(observations, state):
        actions = []
        for obs in observations:
            action, state = policy(obs[None], state)
            assert np.isfinite(state).all() and agent.problem.action_space.contains(action[0])
            actions.append(action[0])
        return np.array(actions), state

    wanted, state = [], None
    for obs in rows:
        action, state = agent.predict(obs, state, state is None)
        wanted.append(action)
    found, carried = played(rows, np.zeros_like(state))
    np.testing.assert_allclose(found, wanted, atol=1e-5)
    np.testing.assert_allclose(carried, state, atol=1e-5)
    # A failed reading counts as the last good one.
    failed, held = rows.copy(), rows.copy()
    failed[4], held[4] = np.nan, rows[3]
    np.testing.assert_array_equal(played(failed, 0 * state)[0], played(held, 0 * state)[0])
    for wild in WILD:
        _, poisoned = played(np.full_like(rows[:2], wild), np.full_like(state, wild))
        _, later = played(np.concatenate([rows] * 4), poisoned)
        assert np.abs(later).max() < 20


def test_the_command_writes_a_file_that_needs_only_onnxruntime():
    assert main(["export", str(STORED / "network"), "Policy.ONNX", "--trust"]) == 0
    assert [path.name for path in Path().iterdir()] == ["Policy.ONNX"]
    printed = subprocess.check_output([sys.executable, "-c", ALONE, "Policy.ONNX"])
    wanted = mbrl_il.load(STORED / "network").predict([0.6, 0.8, 3.0])[0]
    assert float(printed) == pytest.approx(wanted.item(), abs=1e-5)


def test_an_operation_that_only_the_newer_exporter_knows_is_exported():
    (found,) = opened(agent_of(torch.atanh))(np.float32([[0.5], [0.0]]))
    np.testing.assert_allclose(found, [[0.5493061], [0]], atol=1e-6)
    assert b".py" not in Path("policy.onnx").read_bytes()


def test_no_file_holds_a_path_or_source_text():
    agent = mbrl_il.load(STORED / "network")
    with zipfile.ZipFile(agent.export("policy.pt2")) as archive:
        contents = [archive.read(name) for name in archive.namelist()]
    for content in (*contents, agent.export("policy.onnx").read_bytes()):
        for secret in (str(Path(mbrl_il.__file__).parent), sys.prefix, ".py\\", "self.network"):
            assert secret.encode() not in content


@pytest.mark.parametrize(
    "agent",
    [
        lambda: mbrl_il.load(STORED / "mpc"),
        lambda: agent_of(lambda obs: obs if obs.sum() > -100 else -obs),
        lambda: agent_of(lambda obs: torch.from_numpy(np.sin(obs.numpy()))),
    ],
)
def test_what_cannot_be_traced_is_refused_quietly_and_leaves_the_old_file(agent, capfd):
    Path("policy.onnx").write_text("in use")
    with pytest.raises(InputError, match="cannot trace|acts differently"):
        agent().export("policy.onnx")
    assert Path("policy.onnx").read_text() == "in use" and capfd.readouterr() == ("", "")


def test_an_unknown_suffix_is_refused():
    with pytest.raises(InputError, match=r"\.onnx for ONNX, or in \.pt2"):
        agent_of(torch.sin).export("policy.tflite")
