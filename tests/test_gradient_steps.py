"""Gradient steps have the form that a CUDA graph needs, and report the gradients that they skip.

A graph replays fixed operations, with fixed arguments, on fixed memory. So the steps of one round
must differ only in what their tensors hold, and must never read a tensor back to the host.
"""

import math

import pytest
import torch
from gymnasium import spaces
from torch.autograd.profiler import profile
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import mbrl_il
from mbrl_il import Dataset, FollowTheLeader, GradientPlanner, Problem, Transitions
from mbrl_il.randomness import uniform

PLANE, PUSH, CHOICE = spaces.Box(-1, 1, (3,)), spaces.Box(-1, 1, (1,)), spaces.Discrete(3)
HOST_READS = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "unique_consecutive"}
CASES = pytest.mark.parametrize(
    ("observations", "actions", "ends"),
    [
        *((PLANE, actions, ends) for actions in (PUSH, CHOICE) for ends in (False, True)),
        (PLANE, PLANE, True),  # the defaults for many actuators
        (spaces.Discrete(5), CHOICE, True),
        (spaces.Discrete(5), PUSH, True),
    ],
    ids=str,
)


class Recorder(TorchDispatchMode):
    """Lists each operation with its arguments. A tensor appears as its shape and its origin: the
    operation that made it, or else its address.
    """

    def __init__(self):
        super().__init__()
        self.operations, self.origins, self.kept = [], {}, []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name, given = operation.overloadpacket.__name__, tree_leaves((args, kwargs))
        assert name not in HOST_READS
        if name.startswith("index") and isinstance(args[1], list):
            assert all(index is None or index.dtype != torch.bool for index in args[1])
        if name == "lift_fresh":  # a list of columns, which is the same at every step
            self.origins[address(args[0])] = str(args[0].tolist())
        self.operations.append((name, [self.describe(each) for each in given]))
        result = operation(*args, **kwargs or {})
        for tensor in tensors_in(result):
            if address(tensor) not in map(address, tensors_in(given)):
                self.origins[address(tensor)] = f"operation {len(self.operations)}"
        self.kept += [given, result]  # so that no address is used twice
        return result

    def describe(self, argument):
        if not isinstance(argument, torch.Tensor):
            return type(argument) if isinstance(argument, torch.Generator) else repr(argument)
        origin = self.origins.get(address(argument), address(argument))
        return argument.shape, argument.dtype, origin if argument.numel() else None


class Unwatched(torch.Generator):
    def get_state(self):
        raise AssertionError("The generator's state was read.")


def address(tensor):
    return tensor.untyped_storage().data_ptr()


def tensors_in(things):
    return [each for each in tree_leaves(things) if isinstance(each, torch.Tensor)]


def addresses(thing):
    """Of every tensor that a component holds. The EMA policy is a snapshot, and so left out."""
    if isinstance(thing, torch.Tensor):
        return [address(thing)]
    if type(thing).__module__.startswith("mbrl_il.") and not isinstance(thing, tuple):
        thing = {name: part for name, part in vars(thing).items() if name != "ema_policy"}
    parts = thing.values() if isinstance(thing, dict) else thing if type(thing) is list else []
    return [each for part in parts for each in addresses(part)]


def batch(problem, n, ends, rng):
    """With `ends`, episodes end past two limits and at random. One column mostly rests."""
    obs, next_obs = (problem.observations.sample((n,), rng) for _ in range(2))
    ended = (next_obs[:, 0].abs() > 0.9) & ~torch.tensor(problem.observations.finite)
    ended = (ended | (uniform((n,), rng) < 0.05)) & ends
    if ends and not problem.observations.finite:
        obs[10:, 2] = next_obs[10:, 2] = 0
    action, reward = problem.actions.sample((n,), rng), obs[:, 0] - 5.0 * ended
    return Transitions(obs, action, reward, next_obs, ended, torch.ones(n))


class Agent:
    def __init__(self, observations, actions):
        self.problem, self.data = Problem(observations, actions), Dataset()
        self.learner = FollowTheLeader(self.problem, updates=3)
        self.planner = GradientPlanner(self.problem, iterations=3, horizon=2, rollouts=8)
        self.rng = Unwatched().manual_seed(0)

    def learn(self, n, ends):
        self.data.append(batch(self.problem, n, ends, self.rng))
        self.learner.update(self.data, self.planner.plan().value, self.rng)
        self.planner.update(self.learner.model(), self.data, self.rng)


def watch(component, watcher):
    """Runs each of the component's gradient steps inside a new `watcher`, and lists those."""
    step, watchers = component.gradient_step, []

    def watched(*given):
        watchers.append(watcher())
        with watchers[-1]:
            return step(*given)

    component.gradient_step = watched
    return watchers


@CASES
def test_the_steps_of_a_round_are_alike_and_read_nothing_back(observations, actions, ends):
    agent = Agent(observations, actions)
    agent.learn(50, ends)
    records = [watch(each, Recorder) for each in (agent.learner, agent.planner)]
    agent.learn(1000, ends)  # enough for the uncertainty penalty
    for (first, *later), optimisers in zip(records, (1, 2), strict=True):
        assert len(later) == 2 and all(each.operations == first.operations for each in later)
        updated = {given[0] for name, given in first.operations if name == "_fused_adamw_"}
        assert len(updated) == optimisers


@pytest.mark.parametrize("actions", [PUSH, CHOICE], ids=str)
def test_no_derivative_hides_a_read(actions):
    """Some derivatives, such as that of `prod`, take another path under a dispatch mode."""
    agent = Agent(PLANE, actions)
    agent.learn(50, ends=True)
    profiles = [watch(each, profile) for each in (agent.learner, agent.planner)]
    agent.learn(1000, ends=True)
    assert agent.learner.network.limits.found and agent.learner.network.learns_ends
    reads = [e for first, *_ in profiles for e in first.function_events if e.name == "aten::item"]
    assert {read.cpu_parent.name for read in reads} == {"aten::_fused_adamw_"}  # its CPU kernel


@CASES
def test_tensors_keep_their_storage_while_no_network_widens(observations, actions, ends):
    agent = Agent(observations, actions)
    before = addresses([agent.learner, agent.planner])
    for ending in (False, ends, ends):
        agent.learn(300, ending)
        assert addresses([agent.learner, agent.planner]) == before
    assert len(before) > 50


class Unsteady(mbrl_il.TrainableModel):
    """Its predictions are finite. Their gradient is not, in `weight` or in the action."""

    def __init__(self, problem, *, broken: str):
        super().__init__(problem)
        self.weight, self.broken = torch.nn.Parameter(torch.ones(())), broken

    def predict(self, obs, action, rng):
        parts = {"weight": 1 * self.weight, "action": 1 * action}
        if self.broken in parts and parts[self.broken].requires_grad:
            parts[self.broken].register_hook(lambda gradient: math.nan * gradient)
        reward, ones = parts["weight"] * parts["action"], torch.ones_like(action)
        return mbrl_il.Outcomes(ones, obs[:, None], reward, ones)


@pytest.mark.filterwarnings("ignore:.*not finite")
@pytest.mark.parametrize(
    ("learner", "broken", "expected"),
    [
        ("leader", "nothing", [{}, {}]),
        ("leader", "weight", [{"model/skipped_updates": 4}] * 2),
        ("ogd", "nothing", [{}, {}]),
        ("ogd", "weight", [{"model/skipped_updates": 5}] * 2),
        # The actor waits for the value's first fit.
        ("leader", "action", [{"planner/skipped_updates": n} for n in (2, 3)]),
    ],
)
def test_gradients_that_are_not_finite_are_counted_each_round(learner, broken, expected):
    options = {"learner.updates": 4} if learner == "leader" else {}
    options |= {"model.broken": broken, "planner.iterations": 3, "eval_episodes": 0}
    agent = mbrl_il.train(
        "Pendulum-v1", steps=20, round_steps=10, learner=learner, model=Unsteady, **options
    )
    assert [{k: row[k] for k in row if "skipped" in k} for row in agent.metrics] == expected
    assert (agent.model.weight == 1) == (broken == "weight")
