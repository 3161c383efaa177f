import gymnasium as gym
import numpy as np
import pytest
import torch

from envs.corridor import corridor, corridor_mdp
from envs.distractors import distracted
from experiments.loss_study.__main__ import main
from experiments.loss_study.cells import reward_control
from experiments.loss_study.summary import Median
from mbrl_il import FiniteMDP, FullTable, LowRankTable, Problem
from mbrl_il.errors import InputError
from mbrl_il.losses import AdvantageSurrogate
from tests.test_losses import SMOOTH, random_rows, total


def test_the_corridor_has_its_optimal_return():
    solution = FiniteMDP.from_env(corridor(), gamma=0.9).solve()
    assert solution.optimal_return == pytest.approx(4.0793, abs=1e-4)
    assert corridor_mdp().expected_return(np.zeros(40)) < 0.02


def test_distractors_are_chaotic_and_leave_the_task_alone():
    plain, env = gym.make("Pendulum-v1"), distracted(count=20)
    seen = [env.reset(seed=3)[0]]
    assert np.array_equal(seen[0][:3], plain.reset(seed=3)[0])
    nearby = env.state + 1e-6
    for _ in range(80):
        obs, reward, *_ = env.step(np.ones(1, np.float32))
        expected, expected_reward, *_ = plain.step(np.ones(1, np.float32))
        assert np.array_equal(obs[:3], expected) and reward == expected_reward
        assert obs in env.observation_space
        nearby = np.sin(env.mixing @ nearby)
    assert np.abs(nearby - env.state).max() > 0.5
    assert np.array_equal(env.reset(seed=3)[0], seen[0])


def test_a_low_rank_table_has_that_rank():
    env = corridor()
    model = LowRankTable(Problem(env.observation_space, env.action_space), rank=3)
    torch.nn.init.normal_(model.blends.weight, std=0.3, generator=torch.Generator().manual_seed(0))
    prob = model.probabilities(torch.arange(80)).detach()
    assert torch.linalg.matrix_rank(prob) == 3
    assert prob.sum(-1).tolist() == pytest.approx([1] * 80)


def test_a_dense_table_that_would_not_fit_is_refused():
    with pytest.raises(InputError, match="counts"):
        FullTable(Problem(gym.spaces.Discrete(10_000), gym.spaces.Discrete(4)))


def test_the_control_differs_from_the_default_only_on_the_next_state():
    control, default = reward_control(SMOOTH), AdvantageSurrogate(SMOOTH)
    ours, theirs = (loss.terms[-1].note(random_rows(SMOOTH), total) for loss in (control, default))
    assert control.weights == default.weights
    assert torch.equal(ours[:, -1], theirs[:, -1]) and ours[:, -1].all()
    assert theirs[:, :-1].any() and not ours[:, :-1].any()


def test_ten_seeds_give_the_second_and_ninth_as_the_interval():
    assert f"{Median.of([*range(1, 9), np.inf, np.inf]):.1f}" == "5.5 (2.0 to miss)"


@pytest.mark.slow
def test_the_loss_decides_the_corridor(tmp_path, capsys):
    main(["corridor-rank-8", "--seeds", "1", "--out", str(tmp_path)])
    printed = capsys.readouterr().out
    assert "likelihood | 0/1" in printed and "advantage | 1/1" in printed
    assert (tmp_path / "loss_study.png").stat().st_size > 0
