"""The ONNX file, which onnxruntime runs without torch."""

import io
import json
import logging
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any
from unittest.mock import patch

import numpy as np
import onnx
import onnxruntime
import torch
from gymnasium import spaces
from torch import Tensor

from mbrl_il.exporting.noise import Untraceable
from mbrl_il.exporting.program import Program
from mbrl_il.exporting.tracing import ROWS, Tracing

_OPSET, _IR_VERSION = 18, 8  # onnxruntime has run these since 1.14


def serialise(program: Program) -> bytes:
    """By the older of torch's exporters if it can, since that takes a twentieth of the time."""
    try:
        return _checked(program, _by_tracing)
    except Untraceable:
        raise
    except Exception:
        return _checked(program, _by_export)


class _Shaped(torch.nn.Module):
    """Takes float32 observations, and gives actions in the shape and dtype of their space."""

    def __init__(self, program: Program) -> None:
        super().__init__()
        self.program = program
        codec, space = program.problem.observations, program.problem.action_space
        self.obs_shape = (codec.width,) if codec.space.shape is None else codec.space.shape
        self.dtype = torch.from_numpy(np.empty(0, space.dtype)).dtype
        self.limits = None
        if isinstance(space, spaces.Box) and space.dtype == np.float64:  # float32 may not fit them
            self.limits = torch.tensor(np.stack([space.low, space.high]), device=codec.device)

    def forward(self, obs: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
        problem = self.program.problem
        rows = obs if len(self.obs_shape) == 1 else obs.reshape(-1, problem.observations.width)
        with Tracing() if torch.jit.is_tracing() else nullcontext():
            action, *state = self.program(rows, *others)
        if len(shape := problem.action_space.shape or ()) != 1:
            action = action.reshape(-1, *shape)
        action = action.to(self.dtype)
        if self.limits is not None:
            action = action.maximum(self.limits[0]).minimum(self.limits[1])
        return action, *state

    def shaped(self, obs: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
        return obs.reshape(-1, *self.obs_shape), *others


def _by_tracing(module: _Shaped, inputs: tuple[Tensor, ...], **options: Any) -> onnx.ModelProto:
    axes = {name: {0: "batch"} for name in options["input_names"] + options["output_names"]}
    content: Any = io.BytesIO()
    with patch.object(torch._C, "_jit_onnx_log"):  # a failure prints the graph
        torch.onnx.export(module, inputs, content, dynamo=False, dynamic_axes=axes, **options)
    return onnx.load_from_string(content.getvalue())


def _by_export(module: _Shaped, inputs: tuple[Tensor, ...], **options: Any) -> onnx.ModelProto:
    shapes: Any = torch.export.ShapesCollection()
    batch = torch.export.Dim("batch")
    for part in inputs:
        shapes[part] = {0: batch}
    exported = torch.export.export(module, inputs, dynamic_shapes=shapes, strict=False)
    with patch.object(logging.getLogger("torch.onnx"), "handlers", [logging.NullHandler()]):
        converted: Any = torch.onnx.export(exported, dynamo=True, verbose=False, **options)
    return converted.model_proto


def _checked(program: Program, convert: Callable[..., onnx.ModelProto]) -> bytes:
    module, names = _Shaped(program).eval(), list(program.examples)
    inputs = module.shaped(*program.sample(ROWS))
    model = convert(
        module, inputs, input_names=names, output_names=program.outputs, opset_version=_OPSET
    )
    _declare(model, program, inputs, module(*inputs))
    for name in program.optional:
        _make_optional(model.graph, name, program.examples[name])
    content, options = model.SerializeToString(), onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])

    def traced(*rows: Tensor) -> list[Tensor]:
        arrays = (each.numpy(force=True) for each in module.shaped(*rows))
        return list(map(torch.tensor, session.run(None, dict(zip(names, arrays, strict=True)))))

    program.check(traced)
    return content


def _declare(model: onnx.ModelProto, program: Program, inputs: tuple, outputs: tuple) -> None:
    """State every input and output with its shape, and drop the notes on paths and source."""
    graph = model.graph
    for declared, names, tensors in (
        (graph.input, program.examples, inputs),  # torch leaves out one that is not used
        (graph.output, program.outputs, outputs),
    ):
        del declared[:]
        for name, tensor in zip(names, tensors, strict=True):
            kind = onnx.helper.np_dtype_to_tensor_dtype(tensor.numpy(force=True).dtype)
            shape = ["batch", *tensor.shape[1:]]
            declared.append(onnx.helper.make_tensor_value_info(name, kind, shape))
    del graph.value_info[:]
    _strip(model)
    model.ir_version, model.producer_name, model.producer_version = _IR_VERSION, "mbrl-il", ""
    codecs = program.problem.observations, program.problem.actions
    onnx.helper.set_model_props(model, {codec.role: json.dumps(codec.names) for codec in codecs})


def _make_optional(graph: onnx.GraphProto, name: str, example: Tensor) -> None:
    """Let an input be left out. One row of zeros then stands for it."""
    make, filled = onnx.helper, f"{name}_or_zeros"
    declared = next(each for each in graph.input if each.name == name)
    zeros = onnx.numpy_helper.from_array(np.zeros_like(example[:1].numpy(force=True)))
    sources = {
        "then_branch": make.make_node("OptionalGetElement", [name], [f"{name}_given"]),
        "else_branch": make.make_node("Constant", [], [f"{name}_zeros"], value=zeros),
    }
    branches: dict[str, Any] = {
        key: make.make_graph(
            [node], key, [], [make.make_tensor_value_info(node.output[0], zeros.data_type, None)]
        )
        for key, node in sources.items()
    }
    declared.type.CopyFrom(make.make_optional_type_proto(declared.type))
    for node in graph.node:
        node.input[:] = [filled if each == name else each for each in node.input]
    graph.node.insert(0, make.make_node("OptionalHasElement", [name], [f"has_{name}"]))
    graph.node.insert(1, make.make_node("If", [f"has_{name}"], [filled], **branches))


def _strip(message: Any) -> None:
    for field, value in message.ListFields():
        if field.name in ("doc_string", "metadata_props"):
            message.ClearField(field.name)
        elif field.message_type:
            for part in [value] if hasattr(value, "ListFields") else value:
                _strip(part)
