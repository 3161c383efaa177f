"""Models: what follows a state and an action."""
