"""Race mbrl-il against its peers, and write a table and learning curves for each suite.

Finished runs are kept in --out, so an interrupted benchmark goes on where it stopped, and the
table covers all that the folder holds.
"""

import argparse
import math
import multiprocessing
from pathlib import Path

from experiments.benchmark.methods import entrants, race
from experiments.benchmark.race import SUITES
from experiments.benchmark.summary import KEPT, OURS, plot, read_results, table
from experiments.stored import stored


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", nargs="?", choices=SUITES, default="control")
    parser.add_argument("--only", nargs="+", default=[], help="these tasks or methods")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--slow-seeds", type=int, help="for the peers other than PPO")
    parser.add_argument("--peer-seconds", type=float, default=math.inf, help="stop a peer here")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--out", type=Path, default=Path("results/benchmark"))
    args = parser.parse_args(arguments)

    jobs = []
    for task in _chosen(list(SUITES[args.suite]), args.only):
        for method in _chosen(entrants(args.suite, task), args.only):
            seeds = args.seeds if method in (OURS, KEPT, "PPO") else args.slow_seeds or args.seeds
            seconds = math.inf if method in (OURS, KEPT) else args.peer_seconds
            jobs += [(task, method, args.first_seed + seed, seconds) for seed in range(seeds)]
    # A fresh process a run, with every method's imports paid for before its clock starts.
    context = multiprocessing.get_context("forkserver")
    preloaded = ["experiments.benchmark.methods", "mbrl_il.runs.run", "torch._dynamo"]
    context.set_forkserver_preload(preloaded)
    with context.Pool(args.workers, maxtasksperchild=1) as pool:
        pool.starmap(stored, [(args.out, race, *job) for job in jobs], 1)
    results = read_results(args.out, SUITES[args.suite])
    print(text := table(results))
    (args.out / f"{args.suite}.md").write_text(text + "\n")
    plot(results, args.out / f"{args.suite}.png")


def _chosen(names: list[str], only: list[str]) -> list[str]:
    return [name for name in names if name in only] or names


if __name__ == "__main__":
    main()
