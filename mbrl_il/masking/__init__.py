"""Obeys action masks from outside the components, by wrapping their models and policies."""
