"""Learning from a controller's logs alone, beside d3rlpy."""
