import json

import numpy as np

from experiments.benchmark.race import Race
from experiments.benchmark.summary import read_results, table


def test_the_table_counts_misses_and_takes_a_seeds_longest_run(tmp_path):
    runs = {
        "mbrl-il-1-inf": (True, 100, 1.0),
        "mbrl-il-2-inf": (True, 300, 2.0),
        "mbrl-il-3-inf": (False, 1200, 9.0),
        "SAC-1-5.0": (False, 500, 5.0),
        "SAC-1-10.0": (False, 900, 10.0),
    }
    for name, (solved, steps, seconds) in runs.items():
        run = {"solved": solved, "curve": [[steps, seconds, -150]], "megabytes": 300}
        run |= {"resets": steps // 100} if "mbrl-il" in name else {}
        (tmp_path / f"race-Pendulum-v1-{name}.json").write_text(json.dumps(run))
    assert table(read_results(tmp_path, ["Pendulum-v1", "Acrobot-v1"])).splitlines()[2:] == [
        "| Pendulum-v1, -200 | mbrl-il | 2/3 | 300 | 3 | 2.0 | 1.0 | -150 | 300 |",
        "|  | SAC | 0/1 | > 900 |  | > 10.0 | > 5.0 | -150 | 300 |",
    ]


def test_a_race_ends_at_the_mark():
    race = Race("CartPole-v1")
    assert not race.over(50, lambda obs, *_: (np.zeros(len(obs), int), None))
    assert race.over(100, lambda obs, *_: ((obs @ [0.1, 0.5, 10, 2] > 0).astype(int), None))
    assert race.curve[0][2] < 12 and race.curve[1][2] == 500
