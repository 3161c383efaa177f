import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import mbrl_il
from mbrl_il.cli import main
from mbrl_il.errors import InputError
from mbrl_il.runs.sweep.jobs import plan_jobs
from tests.run_toys import Chain, same_data, timeless
from tests.sweep_toys import events, wait_until

ROOT = Path(__file__).parents[1]
CHAIN, RIG = "tests.run_toys.Chain", "tests.sweep_toys.Rig"
QUICK = {"steps": 60, "explorer": "uniform", "track_regret": False}
SHARED = QUICK | {"eval_episodes": 1, "real_system": False}
POSIX = pytest.mark.skipif(os.name != "posix", reason="it sends signals")
# A network with loopback alone, and a process tree that ends with the test.
ISOLATED = [
    "unshare",
    "--map-root-user",
    "--net",
    "--pid",
    "--fork",
    "--kill-child",
    "--mount-proc",
]


def test_seeds_settings_grid_and_envs_multiply():
    plan = {
        "envs": ["A-v0", {"env": "A-v0", "kwargs": {"g": 2}, "steps": 7}],
        "seeds": [3, 4],
        "settings": {"plain": None, "../deep": {"planner": "mpc"}},
        "grid": {"planner.horizon": [1, 2]},
        "steps": 5,
    }
    jobs = plan_jobs(plan, Path("root"))
    assert len({job.folder for job in jobs}) == 16
    assert all(len(job.folder.parts) == 3 for job in jobs)
    assert jobs[0].folder == Path("root/A-v0_plain_planner.horizon=1/seed-3")
    assert jobs[-1].options == {
        "env": "A-v0",
        "kwargs": {"g": 2},
        "steps": 7,
        "seed": 4,
        "planner": {"class_path": "mpc", "init_args": {"horizon": 2}},
        "group": "../deep, planner.horizon 2",
    }


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ({"seeds": 2}, "Name an env"),
        ({"env": CHAIN, "seeds": "two"}, "seeds must be"),
        ({"env": CHAIN, "seeds": 10**12}, "at most 100,000 runs"),
        ({"env": CHAIN, "seeds": [1, 1]}, "share the folder"),
        ({"env": CHAIN, "grid": {"gamma": 0.5}}, "grid must"),
        ({"env": CHAIN, "settings": {"a": {"gama": 0.5}}}, "Did you mean 'gamma'"),
    ],
)
def test_a_bad_plan_starts_nothing(plan, message, tmp_path):
    with pytest.raises(InputError, match=message):
        mbrl_il.sweep(plan, out=tmp_path / "runs")
    assert not list(tmp_path.iterdir())


@POSIX
def test_failures_spare_the_rest_and_a_second_call_finishes_them(tmp_path, capsys):
    faults = {name: {"kwargs": {"fault": name, "at": 55}} for name in ("raise", "SIGKILL")}
    plan = SHARED | {"envs": [CHAIN], "seeds": [5], "settings": faults | {"sound": {}}}
    (file := tmp_path / "plan.yaml").write_text(json.dumps(plan | {"out": str(tmp_path / "runs")}))
    assert main(["sweep", str(file), "--workers", "2"]) == 1
    said = capsys.readouterr().out
    assert "unplugged" in said and "status -9" in said and "sound/seed-5 finished" in said

    sound = tmp_path / "runs" / f"{CHAIN}_sound" / "seed-5"
    written = (sound / "metrics.jsonl").stat().st_mtime_ns
    outcomes = mbrl_il.sweep(file)
    assert [(each.error, each.skipped) for each in outcomes] == [(None, False)] * 2 + [(None, True)]
    assert (sound / "metrics.jsonl").stat().st_mtime_ns == written
    assert "3 runs compared" in (tmp_path / "runs" / "report.html").read_text()
    alone, swept = mbrl_il.train(Chain, seed=5, **SHARED), mbrl_il.load(sound)
    assert same_data(alone, swept) and timeless(alone.metrics) == timeless(swept.metrics)

    only = plan | {"settings": {"sound": {}}}
    assert not mbrl_il.sweep(only | {"steps": 70}, out=tmp_path / "runs")[0].error
    assert len(mbrl_il.load(sound).data) == 70
    assert "keeps its gamma" in mbrl_il.sweep(only | {"gamma": 0.5}, out=tmp_path / "runs")[0].error


@pytest.mark.parametrize(
    ("plan", "real"),
    [
        ({"env": "CartPole-v1"}, False),
        ({"env": "CartPole-v1", "real_system": True}, True),
        ({"env": "Plant-v0"}, True),
        ({"env": Chain}, True),
        ({"env": Chain, "real_system": False}, False),
        ({"logs": "plant.csv"}, False),
    ],
)
def test_what_may_be_a_real_system(plan, real):
    assert [job.real for job in plan_jobs(plan, Path("root"))] == [real]


@pytest.mark.parametrize("where", [{"workers": 3}, {"workers": 1}, {"ray": "127.0.0.1:1"}])
def test_a_real_system_has_one_run_at_a_time_with_one_thread(where, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)  # it must not be needed
    monkeypatch.delenv("OPENBLAS_NUM_THREADS", raising=False)
    log, variables = tmp_path / "log", dict(os.environ)
    plan = QUICK | {"env": RIG, "kwargs": {"log": str(log)}, "seeds": 2, "eval_episodes": 0}
    assert [each.error for each in mbrl_il.sweep(plan, out=tmp_path / "runs", **where)] == [
        None
    ] * 2
    first, second = events(log, "closed")
    assert events(log, "") == [first] * 61 + [second] * 61
    assert len(events(log, "threads=1")) == 120
    assert dict(os.environ) == variables


@POSIX
@pytest.mark.parametrize(
    ("name", "whole_group"),
    [("SIGINT", True), ("SIGTERM", True), ("SIGHUP", True), ("SIGKILL", False)],
)
def test_each_env_is_closed_when_the_sweep_is_stopped(name, whole_group, tmp_path):
    log, out = tmp_path / "log", tmp_path / "runs"
    plan = SHARED | {"env": RIG, "kwargs": {"log": str(log), "hang": 8}, "seeds": 3}
    (file := tmp_path / "plan.yaml").write_text(json.dumps(plan | {"eval_episodes": 0}))
    command = [sys.executable, "-m", "mbrl_il", "sweep", file, "--workers", "2", "--out", out]
    with subprocess.Popen(
        command,
        cwd=ROOT,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # `&` has it ignored
    ) as sweep:
        wait_until(lambda: len(events(log, "hung")) == 2)
        (os.killpg if whole_group else os.kill)(sweep.pid, getattr(signal, name))
    wait_until(lambda: len(events(log, "closed")) == 2, 0 if name in ("SIGINT", "SIGTERM") else 30)
    assert len(events(log, "step")) == 16


@pytest.mark.skipif(sys.platform != "linux", reason="Ray is tested in a network namespace")
@pytest.mark.skipif(" " in sys.executable, reason="Ray starts no worker from such a path")
@pytest.mark.slow
def test_a_ray_cluster_from_a_node_and_from_a_laptop(tmp_path):
    tried = subprocess.run(["sh", "-c", f"{' '.join(ISOLATED)} ip link set lo up"], check=False)
    if tried.returncode:
        pytest.skip("Ray is tested only in a network namespace, which this user cannot make")
    (work := tmp_path / "work").mkdir()
    (work / "held.py").write_text((ROOT / "tests" / "ray_cluster.py").read_text())
    script = 'ip link set lo up && exec "$0" -c "import held; held.main()" "$1"'
    variables = {"RAY_USAGE_STATS_ENABLED": "0", "WANDB_ERROR_REPORTING": "false"}
    variables["PYTHONPATH"] = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    variables["MARKS"] = variables["HOME"] = str(tmp_path)
    variables["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Ray takes 127.0.0.1 as its address
    variables["GRPC_ENABLE_FORK_SUPPORT"] = "0"  # its handlers can crash the child that Ray forks
    command = [*ISOLATED, "sh", "-c", script, sys.executable, json.dumps(SHARED)]
    subprocess.run(command, cwd=work, env=os.environ | variables, check=True, timeout=300)

    assert len(list(tmp_path.glob("node-*"))) == 2 and (tmp_path / "killed").exists()
    for seed, steps in [(2, 60), (0, 70)]:
        swept = mbrl_il.load(work / "runs" / "sweep" / "held.Held" / f"seed-{seed}")
        alone = mbrl_il.train(Chain, seed=seed, **SHARED)
        assert len(swept.data) == steps
        assert swept.data.all()[:60].to_matrix().equal(alone.data.all().to_matrix())
