"""What tracking adds to a run, and its memory on a large lake.

python -m experiments.regret.cost
"""

import resource
import statistics
import time
from typing import Any

import mbrl_il
from envs.generated import lake

REPEATS = 3


def cpu_seconds(env: Any, **options: Any) -> float:
    start = time.process_time()
    mbrl_il.train(env, out=None, progress=False, **options)
    return time.process_time() - start


def compare(label: str, env: Any, repeats: int, **options: Any) -> None:
    """Both runs of a pair have the same seed, and so do the same training."""
    pairs = [
        [cpu_seconds(env, seed=seed, track_regret=on, **options) for on in (False, True)]
        for seed in range(repeats)
    ]
    added = statistics.median(on / off - 1 for off, on in pairs)
    print(
        f"{label}: {statistics.median(off for off, _ in pairs):.2f} s, and tracking adds {added:.0%}"
    )


def main() -> None:
    cpu_seconds("Taxi-v4", steps=200)  # loads what both sides need
    compare(
        "Taxi-v4, 20,000 steps, evaluation off", "Taxi-v4", REPEATS, steps=20_000, eval_episodes=0
    )
    compare("Taxi-v4, 20,000 steps, defaults", "Taxi-v4", 1, steps=20_000)

    rows = mbrl_il.train(lake(100), steps=2000, eval_episodes=0, out=None, progress=False).metrics
    assert "regret/bound" in rows[-1]
    seconds = statistics.median(row["time/track_seconds"] for row in rows)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"100×100 lake: {seconds:.3f} s of tracking a round, and a peak of {peak:.0f} MB")

    rows = mbrl_il.train(
        "Pendulum-v1", steps=1000, eval_episodes=0, out=None, progress=False
    ).metrics
    added = sum(row["time/track_seconds"] for row in rows) / rows[-1]["train_seconds"]
    print(f"Pendulum-v1, 1,000 steps, evaluation off: tracking adds {added:.1%}")


if __name__ == "__main__":
    main()
