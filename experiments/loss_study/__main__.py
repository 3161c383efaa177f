"""Likelihood against the advantage surrogate, by model size and number of distractors.

python -m experiments.loss_study [CELL ...] [--seeds 10] [--out results/loss_study]
"""

import argparse
from pathlib import Path

from experiments.loss_study.cells import CELLS, trial
from experiments.loss_study.summary import Results, plot, table
from experiments.stored import stored

FIRST_SEED = 1000


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cells", nargs="*", help=f"by default all: {', '.join(CELLS)}")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--out", type=Path, default=Path("results/loss_study"))
    args = parser.parse_args(arguments)
    if unknown := set(args.cells) - set(CELLS):
        parser.error(f"there is no cell {', '.join(sorted(unknown))}")
    if args.seeds < 1:
        parser.error("--seeds must be at least 1")
    results: Results = {}
    for name in args.cells or CELLS:
        results[name] = {loss: [] for loss in CELLS[name].losses}
        for seed in range(FIRST_SEED, FIRST_SEED + args.seeds):
            for loss, trials in results[name].items():  # in turn, so that they share the load
                trials.append(stored(args.out, trial, name, loss, seed))
    print(table(results))
    plot(results, args.out / "loss_study.png")


if __name__ == "__main__":
    main()
