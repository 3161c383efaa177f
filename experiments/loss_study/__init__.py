"""Likelihood against the advantage surrogate."""
