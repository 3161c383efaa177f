"""Which channels matter. Those that do not are neither moved by, nor predict, any that does."""

from collections.abc import Collection

import torch

from mbrl_il.data import Transitions
from mbrl_il.identification.dependence import OUTCOME, Dependence, Finding
from mbrl_il.identification.held_out import Lags
from mbrl_il.problem import Problem
from mbrl_il.rules import apply_rules

_PROBED_ROWS = 64
_SMALL = 0.005  # a share of a target's variance

Link = tuple[int, int]  # if the first column matters, so does the second


def relevant(dependence: Dependence, known: Collection[int]) -> tuple[set[int], set[int]]:
    """The columns that surely matter, and those that may. All of `known` do.

    Two channels are linked if one helps to predict the other, now or later. One matters if a chain
    of links joins it to the actions, the reward or termination. So a position matters before any
    limit on it has been met, and a price matters although nothing predicts it.
    """
    columns, start = set(dependence.columns), {OUTCOME, *known}
    sure: list[Link] = []
    likely: list[Link] = []
    for lags in (Lags(), dependence.deepest):  # the past is slow to search, and seldom needed
        if columns <= _reached(start, likely):
            break
        for target, column in enumerate(dependence.columns):
            first, second = _sources(dependence.finding(target, lags))
            for source in first | second:
                both_ways = [(source, column), (column, source)]
                agreed = source in first and source in second
                sure += both_ways * agreed
                # One half is enough to keep a channel. But any slow one can stand in for a little
                # of another's misfit, so a small help counts only for the channel that gets it.
                worth = first.get(source) or second[source]
                likely += both_ways if agreed or worth > _SMALL else both_ways[:1]
    unlinked = columns - _reached(start, likely)
    for target, column in enumerate(dependence.columns):
        for found in dependence.companions(target) if column in unlinked else ():
            if all(sources.keys() - unlinked for sources in _sources(found)):
                likely.append((OUTCOME, column))
    return _reached(start, sure) - {OUTCOME}, _reached(start, likely) - {OUTCOME}


def untestable(rows: Transitions, problem: Problem) -> set[int]:
    """Columns that a known rule reads, or that seldom change, as a set-point or a goal does.

    The rows hold too few of their values to show that they do not matter.
    """
    columns = set(((rows.next_obs != rows.obs).float().mean(0) < 0.25).nonzero()[:, 0].tolist())
    columns |= set(problem.goal.achieved if problem.goal else ())
    if problem.reward or problem.terminated:
        some = rows[:: 1 + len(rows) // _PROBED_ROWS]
        swapped = (
            torch.eye(problem.observations.width + 1, device=rows.obs.device)[:, None, :-1] > 0
        )
        obs, after = (
            torch.where(swapped, each.roll(1, 0), each) for each in (some.obs, some.next_obs)
        )
        zeros = obs.new_zeros(obs.shape[:-1])
        for results in apply_rules(problem, obs, some.action, after, zeros, zeros):
            columns |= set((results[:-1] != results[-1]).any(1).nonzero()[:, 0].tolist())
    return columns


def _sources(found: Finding) -> list[dict[int, float]]:
    """The worth of each column in each half. An action counts as an outcome: both always matter."""
    return found.worth(lambda variable: OUTCOME if variable.acts else variable.column)


def _reached(start: set[int], links: list[Link]) -> set[int]:
    reached = set(start)
    while new := {second for first, second in links if first in reached} - reached:
        reached |= new
    return reached
