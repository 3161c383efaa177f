"""The confusion table of the verdict.

python -m experiments.verdict [held-out] [tuning] [--first-seed 1000]
"""

import argparse
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import mbrl_il
from experiments.stored import stored
from experiments.verdict.faults import CAUSES, UNSEEN, options
from experiments.verdict.tasks import FAR, HELD_OUT, SOLVED, TASKS, TUNING
from mbrl_il.verdict import HEADLINES

HALVES = {"held-out": (HELD_OUT, 2, 5), "tuning": (TUNING, 1, 3)}  # seeds a fault, and with none


def jobs(half: str, first_seed: int) -> Iterator[tuple[str, str, int]]:
    tasks, seeds, sound_seeds = HALVES[half]
    for seed in range(sound_seeds):
        for name, task in tasks.items():
            left_out = [*UNSEEN * (tasks is TUNING), *["forgetful"] * (not task.hide)]
            for fault in CAUSES if seed < seeds else ["sound"]:
                if fault not in left_out:
                    yield name, fault, first_seed + seed


def judged(name: str, fault: str, seed: int) -> dict[str, Any]:
    """One run with no evaluation, as on a real system, and then its true return."""
    chosen, start = options(TASKS[name], fault), time.perf_counter()
    agent = mbrl_il.train(**chosen, seed=seed, eval_episodes=0, out=False, progress=False)
    return {
        "seconds": time.perf_counter() - start,
        "judging": sum(row.get("time/verdict_seconds", 0) for row in agent.metrics),
        "cause": agent.verdict.cause,
        "sentence": str(agent.verdict),
        "progress": TASKS[name].progress(agent, chosen["env"]),
    }


def truth(fault: str, progress: float) -> str:
    return "solved" if progress >= SOLVED else CAUSES[fault] if progress < FAR else "between"


def describe(pairs: Counter[tuple[str, str]]) -> None:
    """`pairs` counts each truth with each verdict."""
    causes = list(dict.fromkeys(CAUSES.values()))
    print(f"| Truth | {' | '.join(HEADLINES)} |\n{'|---' * (1 + len(HEADLINES))}|")
    for known in ("solved", *causes, "between"):
        print(f"| {known} | {' | '.join(str(pairs[known, said]) for said in HEADLINES)} |")
    far, solved = (sum(pairs[k, s] for k in ks for s in HEADLINES) for ks in (causes, ["solved"]))
    print(f"Far from solved, and `none`: {sum(pairs[k, 'none'] for k in causes)} of {far}")
    print(f"Far from solved, and the right cause: {sum(pairs[k, k] for k in causes)} of {far}")
    print(f"Solved, and `none`: {pairs['solved', 'none']} of {solved}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("halves", nargs="*", default=list(HALVES))
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--out", type=Path, default=Path("results/verdict"))
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    for half in given.halves:
        runs = {job: stored(given.out, judged, *job) for job in jobs(half, given.first_seed)}
        judging, seconds = (sum(run[k] for run in runs.values()) for k in ("judging", "seconds"))
        print(f"\n{half}: {len(runs)} runs, with {judging / seconds:.1%} of their time in judging")
        describe(Counter((truth(job[1], r["progress"]), r["cause"]) for job, r in runs.items()))


if __name__ == "__main__":
    main()
