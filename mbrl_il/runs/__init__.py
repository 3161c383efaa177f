"""A run of Algorithm 1: its settings, evaluation, folder, report and sweeps."""
