"""Candidate simulators: making them, ranking them against real data, and starting from one."""

from mbrl_il.simulators.actuators import ActionDelay, ActionNoise
from mbrl_il.simulators.candidates import grid, perturbed
from mbrl_il.simulators.ranker import rank
from mbrl_il.simulators.ranking import RankedSimulator, Ranking
from mbrl_il.simulators.table_noise import with_transition_noise

__all__ = [
    "ActionDelay",
    "ActionNoise",
    "RankedSimulator",
    "Ranking",
    "grid",
    "perturbed",
    "rank",
    "with_transition_noise",
]
