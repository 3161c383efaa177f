"""Corrections to what the ONNX tracer records."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

ROWS = 29  # of the batch that is traced: a prime that few widths are a multiple of
_READS = {"item", "tolist", "numpy"} | {
    f"__{kind}__" for kind in ("bool", "int", "index", "float", "array")
}


class Tracing(TorchFunctionMode):
    """Keeps widths as plain numbers, and scales readings as precisely as torch does.

    It refuses to read a tensor into Python, since a branch on that would be frozen. The tracer only
    warns, and any thread can change what becomes of a warning.
    """

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if (name := getattr(func, "__name__", "")) in _READS:
            raise RuntimeError(f"The policy reads a tensor by {name}.")
        if func is torch.addcmul and not kwargs and [each.dim() for each in args] == [1, 2, 1]:
            return _scaled(*args)
        found = func(*args, **kwargs or {})
        return _with_fixed_widths(found) if isinstance(found, torch.Size) else found


def _with_fixed_widths(shape: torch.Size) -> torch.Size:
    """The tracer makes every size a tensor, on which no code may branch. Only the batch varies."""
    with warnings.catch_warnings(action="ignore"):
        pairs = [(int(traced), traced) for traced in shape]
    return torch.Size([size if size % ROWS or not size else traced for size, traced in pairs])


def _scaled(offset: Tensor, rows: Tensor, gain: Tensor) -> Tensor:
    """offset + rows · gain. Where torch rounds that once, ONNX would round the product too, which
    shows for a reading far from 0, such as 330 ± 0.5 K. So the reading is centred first.
    """
    with warnings.catch_warnings(action="ignore"):
        near_one = torch.tensor([1 + 2.0**-20], device=rows.device)
        if torch.addcmul(-near_one * near_one, near_one, near_one).item() == 0:
            return offset + rows * gain
        centre = (-offset / gain).nan_to_num(0, 0, 0)
        rest = offset.double() + centre.double() * gain.double()
        centre, rest = (rows.new_tensor(each.tolist()) for each in (centre, rest))
    return (rows - centre) * gain + rest
