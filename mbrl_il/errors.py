"""The errors that a user can act on. The command line prints them without a traceback."""


class MbrlError(Exception):
    """Base of every error that this package raises on purpose."""


class InputError(MbrlError, ValueError):
    """An argument, file, space or component that cannot be used."""


class EnvError(MbrlError, RuntimeError):
    """The real system raised, or returned something unusable."""


class ModelError(MbrlError, RuntimeError):
    """A model's predictions are not finite, or diverge."""


class StorageError(MbrlError, RuntimeError):
    """A run's file cannot be written, or is damaged."""
