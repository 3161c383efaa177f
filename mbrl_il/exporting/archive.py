"""The archive that `torch.export.load` reads."""

import io
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor
from torch.export.passes import move_to_device_pass

from mbrl_il.exporting.program import Program

_TRACES = ("stack_trace", "nn_module_stack", "source_fn_stack", "torch_fn", "from_node")


def serialise(program: Program) -> bytes:
    codec = program.problem.observations
    _, *others = program.sample(2)
    example = codec.structure(codec.example(2)), *map(torch.zeros_like, others)  # it is stored
    shapes: Any = torch.export.ShapesCollection()
    batch = torch.export.Dim("batch")
    for part in [*_leaves(example[0], codec.space), *example[1:]]:
        shapes[part] = {0: batch}
    exported = torch.export.export(_Shaped(program), example, dynamic_shapes=shapes, strict=False)
    module = exported.module()

    def traced(obs: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
        found = module(codec.structure(obs), *others)
        return found if isinstance(found, tuple) else (found,)

    program.check(traced)
    exported = move_to_device_pass(exported, "cpu")  # the file must run where there is no GPU
    for node in exported.graph.nodes:  # they hold local paths and lines of source
        for key in _TRACES:
            node.meta.pop(key, None)
    content = io.BytesIO()
    torch.export.save(exported, content)
    return content.getvalue()


class _Shaped(torch.nn.Module):
    """Takes a batch of observations and gives one of actions, each shaped like its space."""

    def __init__(self, program: Program) -> None:
        super().__init__()
        self.program = program

    def forward(self, observations: Any, *others: Tensor) -> Any:
        problem = self.program.problem
        parts = _leaves(observations, problem.observation_space)
        # `copy_`, because a traced `float()` would insist on the example's dtype.
        parts = [torch.empty(part.shape, device=part.device).copy_(part) for part in parts]
        rows = torch.cat([part.reshape(part.shape[0], -1) for part in parts], dim=1)
        action, *state = self.program(rows, *others)
        action, dtype = problem.actions.structure(action), np.dtype(problem.action_space.dtype)
        if dtype.kind != "f":
            action = action.long()
        elif dtype == np.float16:
            action = action.half()
        return (action, *state) if state else action


def _leaves(value: Any, space: Space) -> list[Tensor]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        children = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        return [leaf for key, child in children for leaf in _leaves(value[key], child)]
    return [value]
