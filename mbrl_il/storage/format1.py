"""Reads what format 1 stored: objects by class path with all their attributes, and bare rows."""

import re
import sys
from typing import Any

import numpy as np
import torch

from mbrl_il.models.endings import Limits
from mbrl_il.models.skill import Skill
from mbrl_il.models.wrapping import Wrapping
from mbrl_il.nn.networks import exact
from mbrl_il.storage.capture import MODULE_TABLES
from mbrl_il.storage.restore import Restore
from mbrl_il.storage.schema import KINDS, entries, kind_of

# A class's kind is its name in lower case with hyphens, but for these.
_KINDS = {
    "Inputs": "normaliser",
    "NormedMLP": "mlp",
    "SteadyPolicy": "ema-policy",
    "_Shared": "given-models",
    "_Foreign": "expert-policy",
}
# Entries that were constants of the code, or that an object could lack.
_UNSET: dict[str | None, dict[str, Any]] = {
    "normaliser": {"limit": 10.0},
    "simplex": {"gain": 10.0},
    "gaussian-actor": {"gain": 3.0},
    "search-policy": {"particles": 4, "elite_share": 0.125, "least_distance": 0.1},
    "ensemble": {
        "min_log_std": -7.0,
        "max_log_std": 1.0,
        "spread_offset": 1.0,
        "end_reward": 0.0,
        "grows": False,
    },
}
_TABLE = re.compile(f"/({'|'.join(MODULE_TABLES)})(?=/)")


class Format1(Restore):
    """An entry that format 1 lacks keeps the value that its constructor gave it."""

    strict = False

    def _bytes(self, span: Any) -> np.ndarray:
        return self.arrays["arrays"][slice(*span)]

    def _built(self, anchor: str | None) -> Any:
        return super()._built(anchor and _TABLE.sub("", anchor))

    def _make_object(self, anchor: str | None, name: str, state: dict) -> Any:  # type: ignore[override]
        module, _, old = name.partition(":")
        if module.startswith("mbrl_il."):
            hyphened = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "-", old.lstrip("_")).lower()
            name = _KINDS.get(old) or (hyphened if hyphened in KINDS else _moved(name))
        lacking, thing = len(self.missing), self._begin(self._target(anchor, name))
        parts: dict[str, Any] = {}
        tables: dict[str, str] = {}
        for attribute, node in state.items():
            before, part = len(self.missing), self.decode(node)
            if attribute in MODULE_TABLES:
                parts, tables = parts | part, tables | dict.fromkeys(part, attribute)
            elif attribute == "_exploratory":  # it is chosen anew each round
                del self.missing[before:]
            else:
                parts[attribute] = part
        kind, shipped = kind_of(type(thing))
        parts = _UNSET.get(kind, {}) | parts
        parts |= self._changed(kind, old, parts)
        known = entries(kind, lambda: parts["depth"])
        extras = {key: parts.pop(key) for key in list(parts) if key not in known}
        if shipped and anchor:  # its settings come from the config
            extras = {}
            del self.missing[lacking:]
        return self._fill(thing, anchor, name, parts, extras, tables)

    def _changed(self, kind: str | None, old: str, parts: dict[str, Any]) -> dict[str, Any]:
        """The entries that follow from attributes of another name or form."""
        zero = torch.zeros((), device=self.device)
        match kind:
            case "mlp":
                return {"normed": old == "NormedMLP"}
            case "adam":
                norm = exact(parts["typical_norm"], self.device)
                return {"counts": parts["counts"][0], "typical_norm": norm, "skipped": zero.long()}
            case "critic":
                return {"start_value": zero, "error": zero.clone()}
            case "gradient-planner" | "fitted-q":
                temperature = exact(parts.get("temperature", 0.01), self.device)
                return {"temperature": temperature, "ema": parts.pop("steady", None)}
            case "ensemble":
                weight, columns = parts.get("spread_weight"), len(parts["low"]) - 1
                return {
                    "spread_weight": torch.ones_like(parts["low"]) if weight is None else weight,
                    "weighs_spread": weight is not None,
                    "target_weight": parts["target_scale"].sign(),
                    "trains_spread": parts["network"].weight0.requires_grad,
                    "learns_ends": bool(parts["end_weight"]),
                    "limits": self._limits(parts.get("limits"), columns),
                    "skill": Skill(columns).to(self.device),
                    "wrapping": Wrapping(columns).to(self.device),
                }
        return {}

    def _limits(self, listed: Any, columns: int) -> Limits:
        """Format 1 listed only the limits that were found, each with its column."""
        limits = Limits(columns).to(self.device)
        if listed is not None:
            places = (listed.slopes < 0).long(), listed.columns
            limits.edges[places], limits.slopes[places] = listed.edges, listed.slopes
            limits.found = True
        return limits


def _moved(name: str) -> str:
    """A class of ours that only a user's component holds, wherever it now is."""
    old = name.partition(":")[2]
    modules = (module for path, module in list(sys.modules.items()) if path.startswith("mbrl_il."))
    found = next((vars(module)[old] for module in modules if old in vars(module)), None)
    return f"{found.__module__}:{old}" if found else name


def journal_rows(header: dict[str, Any], content: bytes) -> np.ndarray:
    """The float32 rows after the header's line, less a half-written one."""
    start, width = content.index(b"\n") + 1, len(header["columns"])
    rows = (len(content) - start) // (4 * width)
    return np.frombuffer(content, "<f4", rows * width, start).reshape(rows, width)
