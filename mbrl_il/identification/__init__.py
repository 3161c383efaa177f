"""Finds out from held-out prediction how much of the past matters, and which channels do."""
