import json
import warnings

import duckdb
import gymnasium as gym
import minari
import numpy as np
import pytest
import torch
from gymnasium import spaces

import mbrl_il
from mbrl_il.collectors.episodes import EpisodeCollector
from mbrl_il.core import Problem
from mbrl_il.errors import InputError
from mbrl_il.logs import infer_spaces, read_transitions, write_transitions
from mbrl_il.policies import UniformPolicy
from mbrl_il.randomness import derive_rng
from mbrl_il.system import System

PROBLEM = Problem(spaces.Box(-9, 9, (2,)), spaces.Discrete(2, start=-1))
CLEAN = """obs_0,obs_1,action,reward,next_obs_0,next_obs_1,terminated
0.5,1,-1,1.5,0.25,2,false
0.25,2,0,-2,0.125,3,true
4,5,0,0,6,7,false
"""
COLUMNS = "obs", "action", "reward", "next_obs", "terminated", "step"
EXPECTED = [
    [[0.5, 1], [0.25, 2], [4, 5]],
    [[-1], [0], [0]],
    [1.5, -2, 0],
    [[0.25, 2], [0.125, 3], [6, 7]],
    [False, True, False],
    [0, 1, 0],
]


def listed(batch):
    return [getattr(batch, name).tolist() for name in COLUMNS]


def read_text(tmp_path, text, columns=None, problem=PROBLEM, name="log.csv"):
    (tmp_path / name).write_bytes(text.encode())
    return read_transitions(tmp_path / name, problem, columns)


def collect(env_id, steps=250):
    env = gym.make(env_id)
    problem = Problem(env.observation_space, env.action_space)
    collector = EpisodeCollector(problem)
    collector.system = System(env, problem)
    return collector.collect(UniformPolicy(problem.actions), steps, derive_rng(0)), problem


@pytest.mark.parametrize("env_id", ["Pendulum-v1", "FrozenLake-v1", "Blackjack-v1"])
@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz", "a.tsv", "a.parquet", "a.npz", "a-v0"])
def test_round_trip_is_exact(tmp_path, env_id, name):
    batch, problem = collect(env_id, 250 if env_id == "Pendulum-v1" else 30)
    write_transitions(tmp_path / name, batch[3:], problem)
    back = read_transitions(tmp_path / name, problem)
    assert listed(back) == listed(batch[3:])
    assert name == "a-v0" or torch.equal(back.to_matrix(), batch[3:].to_matrix())
    assert [path.name for path in tmp_path.iterdir()] == [name]


SAVED_AS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "byte-order mark": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "upper case": CLEAN.upper(),
    "spaces in names": CLEAN.replace("next_obs_", "Next Obs "),
    "spaces after commas": CLEAN.replace(",", ", "),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n"),
    "rows of separators": CLEAN.replace("\n", "\n,,,,,,\n"),
    "title": "Rig 3, Tuesday\n\n" + CLEAN,
    "padded title": "Rig 3,,,,,,\n" + CLEAN,
    "ones and zeros": CLEAN.replace("false", "0").replace("true", "1.0"),
    "all at once": "\ufeffRig 3\r\n\r\n"
    + CLEAN.upper().replace(",", ";").replace("\n", "\r\n\r\n"),
    "other columns": "".join(f'"a, ""b""",{line}\n' for line in CLEAN.splitlines()),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_files_as_people_save_them(tmp_path, form):
    assert listed(read_text(tmp_path, SAVED_AS[form])) == EXPECTED


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("next_obs_1", "other", "no column 'next_obs_1'"),
        ("terminated", "done", "no column 'terminated'"),
        ("obs_1,action", "obs_0,action", "same name"),
        ("-2,", ",", "row 2, column 'reward' is empty"),
        ("-2,", "NaN,", "row 2, column 'reward' holds 'NaN'"),
        ("-2,", "1e60,", "row 2, column 'reward' holds '1e60'"),
        ("-2,", "n,", "row 2, column 'reward' holds 'n'"),
        ("-2,", '"1,234",', "row 2, column 'reward' holds '1,234'"),
        ("4,5,0", "4,five,0", "row 3, column 'obs_1' holds 'five'"),
        ("4,5,0", "4,5,1", "row 3, column 'action' holds '1', which is not in the action space"),
        ("4,5,0", "4,5,-0.5", "row 3, column 'action' holds '-0.5'"),
        ("true", "2", "row 2, column 'terminated' holds '2'"),
        (",7,false", "", "row 3, column 'next_obs_1' is empty"),
        ("0.25,2,0,", "0,25,2,0,", "row 2 has more cells than the header"),
        (CLEAN[CLEAN.index("\n") :], "\n", "no rows"),
        (CLEAN, "", "no column 'obs_0'"),
    ],
)
def test_bad_cells_are_named(tmp_path, old, new, message):
    with pytest.raises(InputError, match=message):
        read_text(tmp_path, CLEAN.replace(old, new))


def test_a_bad_cell_far_beyond_the_sniffed_rows_is_named(tmp_path):
    with pytest.raises(InputError, match="row 30004, column 'obs_0' holds 'x'"):
        read_text(tmp_path, CLEAN + "4,5,0,0,6,7,false\n" * 30_000 + "x,5,0,0,6,7,false\n")


def test_mapping_of_lists_stems_and_single_columns(tmp_path):
    text = CLEAN.replace(CLEAN.split()[0], 'x,"v""; --",u,r,after_0,after_1,done')
    mapping = {"obs": ["x", 'v"; --'], "action": "U", "next_obs": "after"}
    mapping |= {"reward": "r", "terminated": "done"}
    assert listed(read_text(tmp_path, text, mapping, name="it's [1]*.csv")) == EXPECTED
    with pytest.raises(InputError, match="truncted"):
        read_text(tmp_path, text, mapping | {"truncted": "done"})


def test_a_log_of_a_wider_system_is_refused(tmp_path):
    with pytest.raises(InputError, match="'obs_1', but obs has only 1"):
        read_text(tmp_path, CLEAN, problem=Problem(spaces.Box(-9, 9, (1,)), PROBLEM.action_space))


def test_continuous_actions_may_exceed_their_limits_only_by_rounding(tmp_path):
    problem = Problem(PROBLEM.observation_space, spaces.Box(-1, 1, (1,)))
    assert read_text(tmp_path, CLEAN.replace("-1", "-1.000001"), problem=problem).action[0] == -1
    with pytest.raises(InputError, match="row 1, column 'action'"):
        read_text(tmp_path, CLEAN.replace("-1", "-1.01"), problem=problem)


def test_arrays_and_list_columns(tmp_path):
    arrays = dict(zip(COLUMNS[:-1], map(np.array, EXPECTED), strict=False))
    np.savez(tmp_path / "a.npz", **arrays | {"reward": arrays["reward"][:, None]})
    assert listed(read_transitions(tmp_path / "a.npz", PROBLEM)) == EXPECTED
    np.savez(tmp_path / "b.npz", **arrays | {"reward": np.zeros(2)})
    with pytest.raises(InputError, match="'reward' has 2 rows"):
        read_transitions(tmp_path / "b.npz", PROBLEM)
    (tmp_path / "a.csv").write_text(CLEAN)
    query = (
        "SELECT [obs_0, obs_1] obs, [next_obs_0, next_obs_1] next_obs, action, reward, terminated"
    )
    duckdb.sql(f"{query} FROM '{tmp_path}/a.csv'").write_parquet(f"{tmp_path}/a.parquet")
    assert listed(read_transitions(tmp_path / "a.parquet", PROBLEM)) == EXPECTED


@pytest.mark.parametrize("name", ["a.parquet", "a.npz", "a.csv", "a.xlsx", "a"])
def test_other_and_missing_files_are_refused(tmp_path, name):
    with pytest.raises(InputError, match="no log at"):
        read_transitions(tmp_path / name, PROBLEM)
    (tmp_path / name).write_bytes(bytes(range(256)))
    with pytest.raises(InputError, match=name):
        read_transitions(tmp_path / name, PROBLEM)


def test_shuffled_rows_give_no_start_states(tmp_path):
    batch, problem = collect("CartPole-v1")
    arrays = {name: getattr(batch, name).numpy() for name in COLUMNS[:-1]}
    np.savez(tmp_path / "a.npz", **arrays)
    np.savez(tmp_path / "b.npz", **{name: array[::-1] for name, array in arrays.items()})
    assert torch.equal(read_transitions(tmp_path / "a.npz", problem).step, batch.step)
    assert (read_transitions(tmp_path / "b.npz", problem).step == -1).all()


def test_a_step_column_that_counts_the_whole_log_does_not_hide_the_starts(tmp_path):
    lines = zip(["step", 1, 2, 3], CLEAN.splitlines(), strict=True)
    assert listed(read_text(tmp_path, "".join(f"{n},{line}\n" for n, line in lines))) == EXPECTED


def test_spaces_are_inferred(tmp_path):
    (tmp_path / "a.csv").write_text(CLEAN)
    unbounded = spaces.Box(-np.inf, np.inf, (2,))
    assert infer_spaces(tmp_path / "a.csv") == (unbounded, spaces.Discrete(2, start=-1))
    batch, problem = collect("Blackjack-v1", 20)
    write_transitions(tmp_path / "b", batch, problem)
    assert infer_spaces(tmp_path / "b") == (problem.observation_space, problem.action_space)


def test_writing_never_replaces_a_log_unasked(tmp_path):
    batch = read_text(tmp_path, CLEAN)
    with pytest.raises(InputError, match="already exists"):
        write_transitions(tmp_path / "log.csv", batch, PROBLEM)
    write_transitions(tmp_path / "log.csv", batch[:1], PROBLEM, overwrite=True)
    assert len(read_transitions(tmp_path / "log.csv", PROBLEM)) == 1


def test_minari_reads_ours_and_we_read_its(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    batch, problem = collect("CartPole-v1", 60)
    write_transitions(tmp_path / "ours-v0", batch, problem)
    episodes = list(minari.load_dataset("ours-v0"))
    assert (
        np.concatenate([e.observations[1:] for e in episodes]).tolist() == batch.next_obs.tolist()
    )

    seen = np.arange(20, dtype=np.float32).reshape(5, 4)
    episode = minari.data_collector.EpisodeBuffer(
        observations=seen,
        actions=[1, 0, 1, 1],
        rewards=[1.0] * 4,
        terminations=[False] * 4,
        truncations=[False, False, False, True],
    )
    with warnings.catch_warnings(action="ignore"):
        minari.create_dataset_from_buffers("theirs-v0", [episode], env="CartPole-v1")
    back = read_transitions(tmp_path / "theirs-v0", problem)
    assert back.next_obs.tolist() == seen[1:].tolist()
    assert back.step.tolist() == [0, 1, 2, 3]

    metadata = tmp_path / "theirs-v0/data/metadata.json"
    recorded = json.loads(metadata.read_text())
    del recorded["action_space"]
    metadata.write_text(json.dumps(recorded))
    with pytest.raises(InputError, match="does not record the spaces"):
        read_transitions(tmp_path / "theirs-v0", problem)


def test_a_log_alone_trains_an_agent(tmp_path):
    batch, problem = collect("FrozenLake-v1", 4000)
    write_transitions(tmp_path / "a.csv", batch, problem)
    agent = mbrl_il.train(logs=tmp_path / "a.csv", out=tmp_path / "run")
    assert agent.metrics[-1]["real_steps"] == agent.metrics[-1]["eval_steps"] == 0
    policy, _ = mbrl_il.load(tmp_path / "run").predict(np.arange(16), deterministic=True)
    assert (
        mbrl_il.FiniteMDP.from_env("FrozenLake-v1").expected_return(policy) > 0.15
    )  # logged: 0.01
    with pytest.raises(InputError, match="no steps"):
        mbrl_il.train(logs=tmp_path / "a.csv", steps=10)
