import gymnasium as gym
import pytest

import mbrl_il
from tests.run_toys import QUICK, Slider


class Counted(gym.Wrapper):
    resets = 0

    def reset(self, **options):
        self.resets += 1
        return super().reset(**options)


def test_rows_count_resets_across_a_resume(tmp_path):
    env = Counted(Slider(length=7))
    mbrl_il.train(env, steps=40, out=tmp_path, **QUICK)
    agent = mbrl_il.resume(tmp_path, env=env, steps=60)
    assert [row["resets"] for row in agent.metrics] == [3, 6, 9] and env.resets == 9
    assert "<dt>Resets</dt><dd>9</dd>" in (tmp_path / "report.html").read_text()


def test_logs_bring_no_resets():
    logs = mbrl_il.train(Slider, steps=20, out=False, **QUICK).data
    agent = mbrl_il.train(Slider, steps=15, logs=logs, out=False, **QUICK)
    assert {row["resets"] for row in agent.metrics[:-1]} == {0}
    assert agent.metrics[-1]["resets"] == 2


@pytest.mark.parametrize("distribution", [None, "uniform"])
def test_resets_before_a_state_is_set_count_too(distribution, tmp_path):
    class Settable(Counted):
        def set_observation(self, obs):
            self.env.x, self.env.t = float(obs[0]), 0
            return obs

    env = Settable(Slider())
    options = {"collector": "generative", "collector.distribution": distribution} | QUICK
    mbrl_il.train(env, steps=40, out=tmp_path, **options)
    assert mbrl_il.resume(tmp_path, env=env, steps=60).metrics[-1]["resets"] == env.resets > 3
