"""The progress bar."""

from typing import Any

from tqdm import auto, std


class _Bar(auto.tqdm):
    monitor_interval = 0  # a thread that held the lock during a fork would never free the copy


# Forks share tqdm's default lock, so one that is killed while it holds it would block all others.
_Bar.set_lock(std.TqdmDefaultWriteLock.th_lock)  # type: ignore[attr-defined]


def progress_bar(items: Any = None, *, shown: bool | None, **options: Any) -> auto.tqdm:
    """A tqdm bar. If `shown` is None, it shows only in a terminal or a notebook."""
    return _Bar(items, disable=None if shown is None else not shown, miniters=1, **options)
