"""Complete recipes and worked subclasses, built on the public API."""
