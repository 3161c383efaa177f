"""Regret against Theorem C.1, the certificate, and what tracking costs."""
