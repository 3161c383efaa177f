"""Logged transitions, in CSV, Parquet and npz files and in Minari datasets."""

from mbrl_il.logs.reading import infer_spaces, logged_system, read_transitions
from mbrl_il.logs.writing import write_transitions
from mbrl_il.systems.spaces_only import SpacesOnly

__all__ = ["SpacesOnly", "infer_spaces", "logged_system", "read_transitions", "write_transitions"]
