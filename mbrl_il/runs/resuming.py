"""What a resumed run may change, and how to tell the user to resume."""

from pathlib import Path
from typing import Any

from mbrl_il.config import layout
from mbrl_il.config.secrets import redacted
from mbrl_il.config.settings import LOGGED_SYSTEM, SLOTS, UNWRITTEN, Settings
from mbrl_il.config.text import as_config, expanded, written
from mbrl_il.config.wiring import complete_components
from mbrl_il.errors import InputError, StorageError
from mbrl_il.problem import Problem
from mbrl_il.storage.saved_agent import load, stored_config
from mbrl_il.storage.signature import require_trust
from mbrl_il.systems.spaces_only import SPACES_ONLY, SpacesOnly

_CHANGEABLE = (
    *("steps", "eval_episodes", "eval_every", "certificate", "real_system", "rehearse"),
    *("threads", "device", "group", "wandb"),
    "logs",  # whose rows are compared, not their names
)
_SYSTEM = ("env", "kwargs")


class Resumption:
    """A stored run, and the options with which it goes on.

    Args:
        trust: Run the code that the folder names, although someone else wrote it.
        same_system: Another `env` or other `kwargs` still describe the same system.
    """

    def __init__(
        self, folder: Path, changes: dict[str, Any], trust: bool, same_system: bool
    ) -> None:
        self.folder, self.config = folder, stored_config(folder)
        journalled = (folder / layout.TRANSITIONS).exists()
        if journalled and _is_unwritten(self.config.get("logs")):
            self.config["logs"] = layout.TRANSITIONS
        self.reads_logs = "logs" in changes or not journalled
        # A run on logs alone keeps the spaces that it inferred, as the file may have changed.
        inferred = self.config.get("env") == LOGGED_SYSTEM and (folder / layout.AGENT).exists()
        unused = {"env": None, "kwargs": None} if inferred else {}
        require_trust(folder, inherited(self.config, changes) | unused, trust)
        if "wandb" not in self.config:  # the last option that a run writes
            raise StorageError(f"{folder / layout.CONFIG} is cut short: it has no line for wandb.")
        self.options = _changed_config(folder, self.config, changes, same_system)
        self.spaces = None
        if inferred and self.options["env"] == LOGGED_SYSTEM:
            problem = load(folder / layout.AGENT).problem
            self.spaces = SpacesOnly(problem.observation_space, problem.action_space)

    def require_same_components(self, settings: Settings, problem: Problem) -> None:
        """`settings` has its defaults filled in."""
        known = {name: value for name, value in self.config.items() if not _is_unwritten(value)}
        for slot, stored in complete_components(settings.options() | known, problem).items():
            if written(slot, stored) != written(slot, getattr(settings, slot)):
                raise _kept(self.folder, slot, self.config.get(slot))


def inherited(config: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """What a resumed run takes from the stored `config`, and not from the caller."""
    kept = {name: value for name, value in config.items() if name not in changes}
    for slot in SLOTS:
        before, given = config.get(slot), changes.get(slot)
        if isinstance(given, dict) and "class_path" not in given:
            kept[slot] = _class_path(before)
    return kept


def _changed_config(
    folder: Path, config: dict[str, Any], changes: dict[str, Any], same_system: bool
) -> dict[str, Any]:
    """A run's config, with the changes that leave its data and checkpoint valid."""
    changed = expanded(config, changes)
    if config.get("env") in (LOGGED_SYSTEM, SPACES_ONLY) and changed["env"] != config["env"]:
        # The system behind the logs is named at last.
        changed["kwargs"], same_system = expanded({}, changes).get("kwargs"), True
    for name, value in changed.items():
        before = config.get(name, value)
        if name in SLOTS:  # `require_same_components` compares them, once there is a problem
            if isinstance(value, dict) and (stored := _class_path(before)):
                changed[name] = {"class_path": stored} | value
            continue
        if name in _CHANGEABLE or _alike(name, before, value):
            continue
        if name not in _SYSTEM:
            raise _kept(folder, name, before)
        if not same_system:
            raise InputError(
                f"The run in {folder} began with another {name}, and the steps of two systems "
                "must not be mixed. If it is still the same system, say on a new port, pass "
                "same_system=True (--same-system)."
            )
    return changed


def _kept(folder: Path, name: str, before: Any) -> InputError:
    return InputError(
        f"A resumed run keeps its {name} ({redacted(before, (name,))!r}). Start a new run with "
        f"logs=mbrl_il.load({str(folder)!r}).data to change it and keep the data."
    )


def _class_path(spec: Any) -> Any:
    return spec.get("class_path") if isinstance(spec, dict) else spec


def resume_call(folder: Path, settings: Settings) -> str:
    """The Python that continues a run. It names again what the config cannot hold."""
    arguments = [repr(str(folder))]
    for name, stored in as_config(settings).items():
        value = getattr(settings, name)
        in_script = name == "env" and str(stored).startswith("__main__.")
        altered = name == "kwargs" and (_is_unwritten(stored) or stored != value)  # say, a tuple
        if name != "logs" and (in_script or altered or _is_unwritten(stored)):
            known = getattr(value, "__name__", "")
            arguments.append(f"{name}={known if known.isidentifier() else name}")
    return f"mbrl_il.resume({', '.join(arguments)})"


def _alike(name: str, before: Any, value: Any) -> bool:
    """Of a Python object only the name is known, and a class keeps that when it moves."""
    now = written(name, value)
    if now == before or (name == "kwargs" and not now and not before):
        return True
    if name != "env":
        return _is_unwritten(before)
    if isinstance(before, str) and isinstance(value, str) and not before.startswith("__main__."):
        return False
    first, second = (
        _last_name(each[UNWRITTEN] if _is_unwritten(each) else str(each)) for each in (before, now)
    )
    return first in (second, "<lambda>")


def _last_name(path: str) -> str:
    return path.replace(":", ".").rpartition(".")[2]


def _is_unwritten(value: Any) -> bool:
    return isinstance(value, dict) and UNWRITTEN in value
