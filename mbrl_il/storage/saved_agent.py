"""An agent as a file, which needs no env."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from mbrl_il.agent import Agent
from mbrl_il.config import layout
from mbrl_il.config.settings import SLOTS
from mbrl_il.config.text import import_components, read_config
from mbrl_il.core import Policy
from mbrl_il.defaults import short_name
from mbrl_il.errors import InputError, StorageError
from mbrl_il.gain import Gain
from mbrl_il.masking.rounds import wishing
from mbrl_il.metrics import read_rows, steps_in
from mbrl_il.policies import TablePolicy
from mbrl_il.storage import format1
from mbrl_il.storage.archive import pack, unpack
from mbrl_il.storage.capture import Anchors, Capture
from mbrl_il.storage.journal import Journal
from mbrl_il.storage.restore import Restore
from mbrl_il.storage.signature import require_trust
from mbrl_il.verdict import Verdict
from mbrl_il.view import View

_MOST_TABULATED_PAIRS = 100_000


def pack_agent(agent: Agent) -> tuple[bytes, set[str]]:
    """The file of the agent without its data, and the types that could not be saved."""
    capture = Capture()
    manifest = {"round": agent.round, "score": agent.score, "view": agent.view.as_json()}
    manifest |= agent.gain.row() if agent.gain else {}
    manifest |= agent.last_verdict.row()
    for part in ("problem", "policy", "value", "model"):
        manifest[part] = capture.encode(getattr(agent, part), part)
        if part == "problem":
            capture.lost.clear()  # a policy acts without the rules
    manifest["table"] = capture.encode(_as_table(agent), "table")
    return pack(manifest, capture.arrays), capture.lost


def load(path: str | Path, *, device: str = "cpu") -> Agent:
    """The agent of a run folder, with its data and rows, or of an agent.safetensors on its own.

    It makes no env, imports none of your modules and runs no code from the files. If the policy
    is of your own class and the problem is not finite, import that class first.
    """
    path = Path(path)
    if not path.is_dir():
        return read_agent(path, device)
    agent = read_agent(path / layout.AGENT, device)
    agent.metrics, agent.folder = read_rows(path / layout.METRICS), path
    stored = Journal(path / layout.TRANSITIONS, agent.problem).read(steps_in(agent.metrics))
    if stored.damage:
        warnings.warn(stored.damage, stacklevel=2)
    agent.data.append(stored.rows)
    return agent


def load_trusted(folder: Path, *, trust: bool = False) -> Agent:
    """`load`, after importing the components that the config names, if the user vouches for it."""
    config = stored_config(folder)
    require_trust(folder, {slot: config.get(slot) for slot in SLOTS}, trust)
    import_components(config)
    return load(folder)


def stored_config(folder: Path) -> dict[str, Any]:
    return _with_short_names(read_config(layout.existing_run(folder) / layout.CONFIG))


def _with_short_names(option: Any) -> Any:
    """A config in which no shipped component is named by the module that it once was in."""
    if isinstance(option, dict):
        return {key: _with_short_names(part) for key, part in option.items()}
    return (isinstance(option, str) and short_name(option)) or option


def read_agent(path: Path, device: str) -> Agent:
    if not path.is_file():
        raise InputError(f"There is no saved agent at {path}.")
    manifest, arrays, version = unpack(path)
    if "policy" not in manifest:
        raise InputError(
            f"{path} is not a saved agent. Give the run folder, or its {layout.AGENT}."
        )
    with restoring(path, arrays, version, device) as restore:
        problem, policy = restore.decode(manifest["problem"]), restore.decode(manifest["policy"])
        lacking = restore.missing[:1]
        value, model, table = (restore.decode(manifest[p]) for p in ("value", "model", "table"))
    if lacking and table is None:
        raise InputError(f"The policy in {path} cannot be loaded. {lacking[0].why}")
    policy = table if lacking else policy
    view = View.from_json(problem, manifest.get("view"))
    parts = problem, policy, value, model, manifest["round"], manifest["score"]
    return Agent(*parts, view=view, gain=Gain.of(manifest), last_verdict=Verdict.of([manifest]))


@contextmanager
def restoring(
    path: Path, arrays: dict, version: int, device: str, anchors: Anchors | None = None
) -> Iterator[Restore]:
    """The reader for a file's format. All of the file must be decoded inside."""
    restore = (format1.Format1 if version == 1 else Restore)(arrays, device, anchors)
    try:
        yield restore
        restore.finish()
    except StorageError as error:
        raise StorageError(f"{path} cannot be read. {error}") from None


def _as_table(agent: Agent) -> Policy | None:
    """A user's policy on a finite problem, in a form that loads without the user's code."""
    problem, policy = agent.view.problem, agent.policy
    if type(wishing(policy)).__module__.startswith("mbrl_il."):
        return None
    if not 0 < problem.pairs <= _MOST_TABULATED_PAIRS:
        return None
    states = problem.observations.all_rows()
    with torch.no_grad():
        table = TablePolicy(problem, policy.probabilities(states, problem.actions))
        table.greedy = policy.act(states)
    return table
