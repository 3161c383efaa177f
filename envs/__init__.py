"""Gymnasium tasks for the studies and the tests."""
