"""d3rlpy's IQL and TD3+BC, with its default networks and batch, and with scalers."""

import time

import numpy as np

from experiments.history.plants import PLANTS, log, true_return

PEERS = ("IQL", "TD3PlusBC")
UPDATES = 5000
CELLS = [(plant, "dithered") for plant in PLANTS]
CELLS += [("Reactor", "deterministic"), ("Heater", "deterministic"), ("Oven", "hand")]


def peer(name: str, plant: str, style: str, seed: int) -> dict[str, float]:
    import d3rlpy
    from d3rlpy import preprocessing

    rows, space = log(plant, style, seed), PLANTS[plant][0]().action_space
    d3rlpy.seed(seed)
    start = time.process_time()
    cut = rows.truncated & ~rows.terminated
    cut[-1] = ~rows.terminated[-1]
    columns = rows.obs, rows.action, rows.reward, rows.terminated, cut
    dataset = d3rlpy.dataset.MDPDataset(*(column.numpy() for column in columns))
    scalers = {
        "observation_scaler": preprocessing.StandardObservationScaler(),
        "action_scaler": preprocessing.MinMaxActionScaler(space.low, space.high),  # type: ignore
        # Centring the reward would change what ending an episode is worth.
        "reward_scaler": preprocessing.MultiplyRewardScaler(1 / float(rows.reward.std()))
        if rows.terminated.any()
        else preprocessing.StandardRewardScaler(),
    }
    learner = getattr(d3rlpy.algos, f"{name}Config")(**scalers).create()
    silent = d3rlpy.logging.NoopAdapterFactory()
    learner.fit(dataset, UPDATES, UPDATES, logger_adapter=silent, show_progress=False)
    seconds = time.process_time() - start
    got = true_return(plant, lambda obs, _: (learner.predict(np.asarray(obs, np.float32)), None))
    return {"return": got, "seconds": seconds}
