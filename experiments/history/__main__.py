"""Learning from logs alone: harm, coverage and claims, and the return beside d3rlpy's.

python -m experiments.history [PLANT ...] [--seeds 10] [--first-seed 1000] [--peers]
"""

import argparse
import time
import warnings
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

import mbrl_il
from experiments.history.peers import CELLS, PEERS, peer
from experiments.history.plants import PLANTS, STYLES, log, logged_return, true_return
from experiments.stored import stored

_HARM = 0.05  # of the logged controller's return


def learned(plant: str, style: str, seed: int) -> dict[str, Any]:
    env, rows = PLANTS[plant][0](), log(plant, style, seed)
    system, start = mbrl_il.SpacesOnly(env.observation_space, env.action_space), time.process_time()
    agent = mbrl_il.train(system, logs=rows, steps=0, seed=seed, out=False, progress=False)
    found = {"seconds": time.process_time() - start, "cause": agent.verdict.cause}
    found["return"] = true_return(
        plant, lambda obs, state: agent.predict(obs, state, state is None)
    )
    return found | vars(agent.gain) | {"policy": agent.metrics[-1]["logs/policy"]}


def counts(runs: list[dict[str, Any]]) -> str:
    usual, low, high, got = (
        np.array([run[key] for run in runs]) for key in ("usual", "low", "high", "return")
    )
    gain = got - usual
    events = {
        "harmed": gain < -_HARM * np.abs(usual),
        "covered": (low <= gain) & (gain <= high),
        "falsely claimed": (low > 0) & (gain <= 0),
        "claimed and real": (low > 0) & (gain > 0),
        "exploration": [run["cause"] == "exploration" for run in runs],
    }
    return ", ".join(f"{name} {np.sum(each)}" for name, each in events.items()) + f" of {len(runs)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plants", nargs="*", default=list(PLANTS))
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--peers", action="store_true", help="they need d3rlpy")
    parser.add_argument("--out", type=Path, default=Path("results/history"))
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    cells: dict[tuple[str, str], list] = {cell: [] for cell in product(options.plants, STYLES)}
    for seed, cell in product(range(options.seeds), cells):
        run = stored(options.out, learned, *cell, options.first_seed + seed)
        cells[cell].append(run | {"usual": stored(options.out, logged_return, *cell)})
    for cell, runs in cells.items():
        means = (np.mean([run[key] for run in runs]) for key in ("usual", "return", "seconds"))
        print(*cell, "from {:.4g} to {:.4g} in {:.1f} s:".format(*means), counts(runs))
    for styles in (*([style] for style in STYLES), STYLES):
        print(*styles, counts([run for c, runs in cells.items() if c[1] in styles for run in runs]))
    for cell in (cell for cell in CELLS if options.peers and cell in cells):
        rivals = {
            name: stored(options.out, peer, name, *cell, options.first_seed) for name in PEERS
        }
        each = ({"ours": cells[cell][0]} | rivals).items()
        print(*cell, *(f"{name} {x['return']:.4g} in {x['seconds']:.1f} s;" for name, x in each))


if __name__ == "__main__":
    main()
