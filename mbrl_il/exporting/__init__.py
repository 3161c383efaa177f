"""Writes a policy as a file that runs without this package."""

import io
import warnings
from contextlib import redirect_stderr
from pathlib import Path
from unittest.mock import patch

import torch
from torch.distributions import Distribution

from mbrl_il.errors import InputError
from mbrl_il.exporting.program import Program
from mbrl_il.files import write_atomically
from mbrl_il.process import borrowed_globals
from mbrl_il.randomness import derive_rng

__all__ = ["Program", "export", "is_onnx"]

_ARCHIVES = (".pt2", ".pt", ".pth", "")


def is_onnx(path: str | Path) -> bool:
    """The suffix chooses the format."""
    suffix = Path(path).suffix.lower()
    if suffix not in (".onnx", *_ARCHIVES):
        raise InputError(
            f"Cannot export to {path}. End the name in .onnx for ONNX, or in .pt2 for torch.export."
        )
    return suffix == ".onnx"


def export(program: Program, path: str | Path) -> Path:
    """Trace the program, and write the file only if that acts as the program does."""
    if is_onnx(path):
        from mbrl_il.exporting.onnx_file import serialise
    else:
        from mbrl_il.exporting.archive import serialise
    with (
        torch.no_grad(),
        borrowed_globals(derive_rng(0)),  # tracing an exploring policy draws from them
        patch.object(Distribution, "_validate_args", False),  # the checks are untraceable
        redirect_stderr(io.StringIO()),  # a failure prints the graph
        warnings.catch_warnings(action="ignore"),
    ):
        try:
            content = serialise(program)
        except (InputError, ImportError):
            raise
        except Exception as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise InputError(
                f"torch cannot trace the policy {program.name}. One that searches or branches on "
                f"its input, as mpc's does, runs only in Python, through `predict`. ({cause})"
            ) from error
    write_atomically(Path(path), content)
    return Path(path)
