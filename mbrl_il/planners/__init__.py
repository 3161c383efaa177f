"""Planners: the POLICYUPDATE of Algorithm 1."""
