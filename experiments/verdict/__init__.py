"""Runs whose bottleneck is known by construction, and how often the verdict names it."""
