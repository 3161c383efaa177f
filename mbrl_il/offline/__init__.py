"""Learning from logs alone: who wrote them, how far to leave that controller, and the verdict."""
