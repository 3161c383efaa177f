"""Finds our columns among a file's, through the user's mapping."""

from collections.abc import Mapping, Sequence

from mbrl_il.errors import InputError
from mbrl_il.logs.sheet import key_of

Columns = Mapping[str, str | Sequence[str]]

VECTORS = ("obs", "action", "next_obs")
REQUIRED = ("reward", "terminated")
OPTIONAL = ("truncated", "episode_step", "weight", "exploratory")


class Naming:
    """`columns` maps our names to the file's. `obs`, `action` and `next_obs` may each map to a
    stem that replaces theirs, or to a list of all their columns."""

    def __init__(self, names: Sequence[str], columns: Columns) -> None:
        self.names, self.columns, self.unused = names, columns, set(columns)
        self.by_key: dict[str, list[str]] = {}
        for name in names:
            self.by_key.setdefault(key_of(name), []).append(name)

    def vector(self, role: str, ours: Sequence[str]) -> list[str]:
        """The file's name for each of `ours`, the columns of `role`."""
        stem = self._mapped(role)
        if not isinstance(stem, str):
            if len(stem) != len(ours):
                raise InputError(f"{role} has {len(ours)} columns, but {len(stem)} are mapped.")
            return [self._require(name, theirs) for name, theirs in zip(ours, stem, strict=True)]
        wanted = [self._mapped(name, stem + name.removeprefix(role)) for name in ours]
        if len(ours) == 1 and not self._find(wanted[0]) and self._find(stem):
            wanted = [stem]
        numbered = ours[-1] in (role, f"{role}_{len(ours) - 1}")
        if numbered and (extra := self._find(f"{stem}_{len(ours)}")):
            raise InputError(f"it has a column {extra!r}, but {role} has only {len(ours)} numbers.")
        return [self._require(name, theirs) for name, theirs in zip(ours, wanted, strict=True)]

    def width(self, role: str) -> int:
        """How many numbered columns of `role` the file has, and at least 1."""
        stem = self._mapped(role)
        if not isinstance(stem, str):
            return len(stem)
        width = 0
        while f"{role}_{width}" in self.columns or self._find(f"{stem}_{width}"):
            width += 1
        return max(width, 1)

    def scalars(self) -> dict[str, str]:
        """The file's name for each column that holds one number. Call it last."""
        present = [
            name
            for name in OPTIONAL
            if name in self.columns or self._find(name) or self._find(f"{name}_0")
        ]
        found = {name: self._require(name, self._mapped(name)) for name in (*REQUIRED, *present)}
        if self.unused:
            raise InputError(
                f"the mapping names {sorted(self.unused)}, which are not among our columns: "
                f"{', '.join(VECTORS + REQUIRED + OPTIONAL)}. It maps our names to the file's."
            )
        return found

    def _mapped(self, ours: str, default: str | None = None) -> str | Sequence[str]:
        self.unused.discard(ours)
        return self.columns.get(ours, default or ours)

    def _find(self, name: object) -> str | None:
        matches = self.by_key.get(key_of(str(name)), [])
        if len(matches) > 1 and self.names.count(name) != 1:
            raise InputError(f"the columns {matches} have the same name.")
        return str(name) if name in matches else next(iter(matches), None)

    def _require(self, ours: str, theirs: object) -> str:
        found = self._find(theirs)
        if found is None and not self._find(f"{theirs}_1"):
            found = self._find(f"{theirs}_0")  # a column of vectors of one number
        if found is None:
            present = ", ".join(self.names[:40]) or "nothing"
            raise InputError(
                f"the header has no column {theirs!r}. It has: {present}. "
                f"To use another name, map {ours!r} to it in `columns`."
            )
        return found
