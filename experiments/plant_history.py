"""Times training on a year of one-minute rows with 30 tags, in a fresh process.

    OMP_NUM_THREADS=1 python -m experiments.plant_history [FOLDER]

The export is in local time and newest first, with a row of units, outages, quality words and a few
readings of -9999. A FOLDER keeps the file and the run.
"""

import multiprocessing
import resource
import sys
import tempfile
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

import numpy as np
from torch import Tensor

import mbrl_il

ROWS = 365 * 24 * 60
SENSORS, VALVES = [f"TI {101 + i}" for i in range(27)], [f"FV {100 * i}" for i in (1, 2, 3)]
COLUMNS = {"time": "Timestamp", "obs": SENSORS, "action": VALVES}


def cost(obs: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
    return -((next_obs[:, :3] - 60) ** 2).mean(-1)


def plant(rows: int, rng: np.random.Generator) -> np.ndarray:
    """Three chains of lags, each fed through a late valve under dithered proportional control."""
    sensors, valves = len(SENSORS), len(VALVES)
    table, state, flow = np.empty((rows, sensors + valves)), np.zeros(sensors), np.zeros(valves)
    for row in table:
        row[:sensors] = 60 + state + rng.normal(0, 0.02, sensors)
        row[sensors:] = (50 - (row[:valves] - 60) + rng.normal(0, 3, valves)).clip(0, 100)
        state += 0.1 * (np.append(flow, state[:-valves]) - state) + rng.normal(0, 0.1, sensors)
        flow = row[sensors:] - 50
    return table


def write(path: Path, rows: int = ROWS) -> None:
    rng, tags = np.random.default_rng(1000), [*SENSORS, *VALVES]
    table, start, zone = plant(rows, rng), datetime(2025, 1, 1, tzinfo=UTC), ZoneInfo("CET")
    table[rng.integers(rows, size=20), rng.integers(len(SENSORS), size=20)] = -9999
    down = np.convolve(rng.random(rows) < 1e-4, np.ones(90), "same") > 0
    with path.open("w", encoding="utf-8") as file:
        print("Timestamp", *tags, sep=",", file=file)
        print("", *["degC"] * len(SENSORS), *"%" * len(VALVES), sep=",", file=file)
        for row in np.flatnonzero(~down)[::-1].tolist():
            cells = [f"{value:.3f}" for value in table[row].tolist()]
            if rng.random() < 0.005:
                cells[rng.integers(len(tags))] = rng.choice(["Bad", "I/O Timeout", ""])
            stamp = (start + timedelta(minutes=row)).astimezone(zone)
            file.write(f"{stamp:%d/%m/%Y %H:%M:%S},{','.join(cells)}\n")


def train(path: Path) -> None:
    start = time.process_time()
    agent = mbrl_il.train(logs=path, reward=cost, log_columns=COLUMNS, out=path.with_name("run"))
    seconds, peak = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"{len(agent.data):,} steps in {seconds:.0f} s, peak {peak >> 10} MB")
    print(agent.metrics[-1].get("memory/finding", "No memory."))


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(sys.argv[1] if sys.argv[1:] else scratch, "historian.csv")
        for job in (train,) if path.exists() else (write, train):
            process = multiprocessing.get_context("spawn").Process(target=job, args=[path])
            process.start()
            process.join()


if __name__ == "__main__":
    main()
