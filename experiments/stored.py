"""Keeps each job's result, so that a study goes on where it stopped."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any


def stored(folder: Path, job: Callable[..., Any], *arguments: Any) -> Any:
    """`job(*arguments)`, computed once."""
    path = folder / f"{'-'.join(map(str, [job.__name__, *arguments]))}.json"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(job(*arguments)))
    return json.loads(path.read_text())
