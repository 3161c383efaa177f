"""Benchmarks and studies. Run each with `python -m experiments.NAME`."""
