"""Times reading a million logged rows in each format, each in a fresh process.

OMP_NUM_THREADS=1 python -m experiments.log_speed
"""

import multiprocessing
import resource
import tempfile
import time
from pathlib import Path

import torch
from gymnasium.spaces import Box

from mbrl_il import Problem, Transitions
from mbrl_il.logs import read_transitions, write_transitions

ROWS, EPISODE = 1_000_000, 1000
PROBLEM = Problem(Box(-9, 9, (4,)), Box(-1, 1, (1,)))


def write(path: Path) -> None:
    rng = torch.Generator().manual_seed(0)
    obs, noise = torch.randn(ROWS + 1, 4, generator=rng), torch.rand(ROWS, 2, generator=rng)
    ends = torch.arange(1, ROWS + 1) % EPISODE == 0
    batch = Transitions(obs[:-1], noise[:, :1], noise[:, 1], obs[1:], ends, torch.ones(ROWS))
    write_transitions(path, batch, PROBLEM)


def read(path: Path) -> None:
    start = time.process_time()
    rows = len(read_transitions(path, PROBLEM))
    seconds, peak = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"{path.name:12} {rows:,} rows in {seconds:.2f} s, peak {peak >> 10} MB")


def main() -> None:
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        for name in ("log.csv", "log.parquet", "log.npz", "minari-v0"):
            for job in (write, read):
                process = context.Process(target=job, args=[Path(folder, name)])
                process.start()
                process.join()


if __name__ == "__main__":
    main()
