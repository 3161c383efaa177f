"""Times the exact solver beside QuantEcon and mdpsolver, all to 1e-6 on one thread.

    OMP_NUM_THREADS=1 python -m experiments.solver [--mdpsolver]

Each solver gets the MDP in its own form beforehand, and one untimed call to compile.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import numpy as np
from quantecon.markov import DiscreteDP
from scipy import sparse

from envs.generated import lake, random_mdp
from mbrl_il import FiniteMDP

TOLERANCE = 1e-6
Solve = Callable[[], np.ndarray]


def closed(mdp: FiniteMDP) -> tuple[sparse.csr_matrix, np.ndarray]:
    """Transitions and rewards by pair, with the absorbing state spelt out if it is ever entered."""
    if not mdp.ends.any():
        return sparse.csr_matrix(mdp.transitions), mdp.rewards.ravel()
    ending, staying = map(sparse.csr_array, (mdp.ends.reshape(-1, 1), np.ones((mdp.actions, 1))))
    rows = sparse.block_array([[mdp.transitions, ending], [None, staying]])
    return sparse.csr_matrix(rows), np.append(mdp.rewards, np.zeros(mdp.actions))


def quantecon(mdp: FiniteMDP, tolerance: float = TOLERANCE) -> Solve:
    """Modified policy iteration, its fastest method on both MDPs."""
    rows, rewards = closed(mdp)
    problem = DiscreteDP(rewards, rows, mdp.gamma, *np.divmod(np.arange(len(rewards)), mdp.actions))
    problem.solve("mpi", max_iter=1)
    return lambda: problem.solve("mpi", epsilon=tolerance, max_iter=10**6).v[: mdp.states]


def mdpsolver(mdp: FiniteMDP) -> Solve:
    """Its default, modified policy iteration."""
    from mdpsolver import model

    rows, rewards = closed(mdp)

    def nested(entries: np.ndarray) -> list:
        by_pair = [part.tolist() for part in np.split(entries, rows.indptr[1:-1])]
        return [by_pair[i : i + mdp.actions] for i in range(0, len(by_pair), mdp.actions)]

    problem = model()
    problem.mdp(
        discount=mdp.gamma,
        rewards=rewards.reshape(-1, mdp.actions).tolist(),
        tranMatProbs=nested(rows.data),
        tranMatColumns=nested(rows.indices),
    )

    def solve() -> np.ndarray:
        problem.solve(tolerance=TOLERANCE, parallel=False)
        return np.array(problem.getValueVector()[: mdp.states])

    return solve


def timed(solve: Solve, repeats: int) -> tuple[float, np.ndarray]:
    """The median processor time, and the values."""
    seconds = []
    for _ in range(repeats):
        start, values = time.process_time(), solve()
        seconds.append(time.process_time() - start)
    return statistics.median(seconds), values


def compare(name: str, mdp: FiniteMDP, repeats: int, with_mdpsolver: bool) -> None:
    first, _ = timed(lambda: mdp.solve(TOLERANCE).values, 1)
    ours, values = timed(lambda: mdp.solve(TOLERANCE).values, repeats)
    print(f"{name}\n  mbrl-il    {ours:7.3f} s   (first call {first:.3f} s)", flush=True)
    for peer in (quantecon, mdpsolver) if with_mdpsolver else (quantecon,):
        # mdpsolver would resume from its last solution, so it runs once.
        seconds, theirs = timed(peer(mdp), repeats if peer is quantecon else 1)
        ratio, gap = ours / seconds, np.abs(theirs - values).max()
        print(f"  {peer.__name__:10} {seconds:7.3f} s   ratio {ratio:.2f}, values within {gap:.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mdpsolver", action="store_true", help="time it too; it takes minutes")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    rest = args.repeats, args.mdpsolver
    compare("Random, 100,000 states, γ = 0.99", random_mdp(100_000, 8, 10, seed=args.seed), *rest)
    compare("300×300 lake, γ = 0.999", FiniteMDP.from_env(lake(300, seed=args.seed), 0.999), *rest)


if __name__ == "__main__":
    main()
