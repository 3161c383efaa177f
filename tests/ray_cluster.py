"""Sweeps on two Ray nodes, and kills one while both are busy. test_sweep.py runs it isolated."""

import json
import os
import sys
import tempfile
import threading
import time
from pathlib import Path

import ray
from ray.cluster_utils import Cluster

import mbrl_il
from tests.run_toys import Chain

MARKS = Path(os.environ["MARKS"])


class Held(Chain):
    """Waits in the middle of its run until a node has been killed."""

    def step(self, action):
        if self.steps == 30:
            (MARKS / f"node-{ray.get_runtime_context().get_node_id()}").touch()
            wait_until((MARKS / "killed").exists)
        return super().step(action)


def wait_until(condition):
    while not condition():
        time.sleep(0.05)


def main():
    def kill():
        wait_until(lambda: len(list(MARKS.glob("node-*"))) == 2)
        cluster.remove_node(doomed, allow_graceful=False)
        (MARKS / "killed").touch()

    with tempfile.TemporaryDirectory() as scratch:  # short, because it holds sockets
        os.environ["RAY_TMPDIR"] = scratch
        cluster, size = Cluster(), {"num_cpus": 1, "object_store_memory": 10**8}
        quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 300}
        cluster.add_node(include_dashboard=False, _system_config=quick, **size)
        doomed = cluster.add_node(**size)
        threading.Thread(target=kill, daemon=True).start()
        plan = json.loads(sys.argv[1]) | {"env": "held.Held", "seeds": 3}
        outcomes = mbrl_il.sweep(plan, ray=cluster.address, say=print)
        cluster.shutdown()
    assert [outcome.error for outcome in outcomes] == [None] * 3
