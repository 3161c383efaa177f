"""Studies of `rank`, and of starting from a simulator. docs/simulators.md has the results."""
