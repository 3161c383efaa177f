"""Finds our columns among a file's, through the user's mapping."""

import re
import unicodedata
import warnings
from collections.abc import Mapping, Sequence
from itertools import product

from mbrl_il.errors import InputError

Columns = Mapping[str, str | Sequence[str]]

VECTORS = ("obs", "action", "next_obs")
REQUIRED = ("reward", "terminated")
OPTIONAL = ("truncated", "episode_step", "weight", "exploratory")
_CASES = str.upper, str.title, str.capitalize, str.lower


def key_of(name: str) -> str:
    """`Next Obs[0]`, `# next_obs_0` and `next_obs_0` name the same column."""
    name = unicodedata.normalize("NFC", name.casefold()).lstrip("\ufeff# ").strip("'\"")
    return re.sub(r"[\s_.\[\]()-]+", "_", name).strip("_")


def stem_of(name: str) -> str:
    """The key without its numbering."""
    return re.sub(r"(_\d+)+$", "", key_of(name))


def landmarks(columns: Columns) -> set[str]:
    """The stems of the names by which to know a header."""
    mapped = (
        theirs if isinstance(theirs, list | tuple) else [theirs] for theirs in columns.values()
    )
    names = [*VECTORS, *REQUIRED, *(str(name) for names in mapped for name in names if name)]
    return set(map(stem_of, names))


class Naming:
    """`columns` maps our names to the file's. `obs`, `action` and `next_obs` may each map to a
    stem that replaces theirs, or to a list of all their columns. A log that is `stamped` has
    a column for "time", or one for the date and one for the clock, and none for `next_obs`."""

    def __init__(self, names: Sequence[str], columns: Columns) -> None:
        self.names, self.columns, self.unused = names, columns, set(columns)
        self.stamped = "time" in columns
        for ours, theirs in columns.items():
            if not isinstance(theirs, Sequence if ours in (*VECTORS, "time") else str):
                raise InputError(f"`columns` maps {ours!r} to {theirs!r}, not to a column's name.")
        self.taken: dict[str, str] = {}  # our name for each of the file's that is in use
        self.by_key: dict[str, list[str]] = {}
        for name in names:
            self.by_key.setdefault(key_of(name), []).append(name)
        for role in ("time", "obs", "action") if self.stamped else ():
            # A tag is no stem: FV 100 and FV 200 are not parts of one vector.
            if isinstance(tag := columns.get(role), str) and (role == "time" or self._find(tag)):
                self.columns = {**self.columns, role: [tag]}

    def vectors(self, obs: Sequence[str], action: Sequence[str]) -> list[list[str]]:
        """The file's names for the columns of obs, action and any next_obs, given ours."""
        ours = obs, action, [f"next_{name}" for name in obs]
        roles = VECTORS[:2] if self.stamped else VECTORS
        found = [self._vector(role, names) for role, names in zip(roles, ours, strict=False)]
        used = {key_of(str(name)) for name in (*self.taken, *self.columns.values())}
        for role, theirs in zip(roles, found, strict=True):
            if isinstance(stem := self._mapped(role), str):
                stems = {s for s in map(stem_of, theirs) if s.startswith(stem_of(stem))}
                for key in sorted(self.by_key.keys() - used - stems):
                    if stem_of(key) in stems:
                        raise InputError(
                            f"it has a column {self.by_key[key][0]!r}, but {role} has only "
                            f"{len(theirs)} numbers: {', '.join(theirs[:40])}. If the numbering "
                            f"has a gap, or to leave it out, list those of {role} in `columns`."
                        )
        return found

    def numbered(self, role: str) -> list[str]:
        """Our names for as many columns of `role` as the file has, and at least one."""
        stem = self._mapped(role)
        width = 0 if isinstance(stem, str) else len(stem)
        while isinstance(stem, str) and (
            f"{role}_{width}" in self.columns or self._find(f"{stem}_{width}")
        ):
            width += 1
        return [f"{role}_{i}" for i in range(width)] or [role]

    def masks(self, width: int) -> list[str]:
        """The file's names for the `width` flags of the action mask, if it has them."""
        ours = [f"action_mask_{i}" for i in range(width)]
        if not width or not self._find(ours[0]) or self._find(ours[0]) in self.taken:
            return []
        if self._find(f"action_mask_{width}") or not all(map(self._find, ours)):
            raise InputError(f"its action mask must be the columns {ours[0]} to {ours[-1]}.")
        return [self._take(name, name) for name in ours]

    def scalars(self) -> dict[str, str]:
        """The file's name for each column that holds one number. Call it last."""
        mapped = [name for name in OPTIONAL if self.columns.get(name)]
        found = {name: self._take(name, self._mapped(name)) for name in (*REQUIRED, *mapped)}
        if strange := self.unused - set(OPTIONAL):
            raise InputError(
                f"the mapping names {sorted(strange)}, which are not among our columns: "
                f"{', '.join(VECTORS + REQUIRED + OPTIONAL)}. It maps our names to the file's."
            )
        own = self.own()
        for ours in (name for name in OPTIONAL if name not in self.columns):
            alike = self.by_key.get(ours, []) + self.by_key.get(f"{ours}_0", [])
            if ours in own and own[ours] not in self.taken:
                found[ours] = self._take(ours, own[ours])
            elif free := [name for name in alike if name not in self.taken]:
                warnings.warn(
                    f"The log's column {free[0]!r} is ignored, as it may be a reading. If it is "
                    f"our {ours!r}, map that to it in `columns`; if not, map {ours!r} to ''.",
                    stacklevel=3,
                )
        return found

    def times(self) -> list[str]:
        """The file's names for the columns that make up a time stamp."""
        if not (names := self._mapped("time")):
            raise InputError("`columns` maps 'time' to no column.")
        return [self._take("time", name) for name in names]

    def outcomes(self, ruled: Sequence[str]) -> dict[str, str]:
        """A stamped log's columns for `reward` and `terminated`, if any. Call it last.

        Those that a function of the user's gives are `ruled`, and are read only if mapped.
        """
        unmapped = [name for name in REQUIRED if name not in (*self.columns, *ruled)]
        wanted = [name for name in REQUIRED if name in self.columns and self._mapped(name)]
        wanted += [name for name in unmapped if self._find(name) not in (None, *self.taken)]
        if self.unused:
            raise InputError(
                f"the mapping names {sorted(self.unused)}. Beside 'time' it takes obs, action, "
                "reward and terminated, as each step ends in the next row."
            )
        return {name: self._take(name, self._mapped(name)) for name in wanted}

    def own(self) -> dict[str, str]:
        """The optional columns that are ours without a mapping.

        They are spelled as we do, or as the file spells `terminated` and `next_obs`. Many plants
        record a weight, so that is ours only beside all the others, as `write_transitions` has it.
        """
        suffix, found = "_0" if "terminated_0" in self.names else "", {}
        for ours, case, gap in product(OPTIONAL, _CASES, " _"):
            model = case(f"next{gap}obs" if "_" in ours else "terminated")
            spelled = case(ours.replace("_", gap) + suffix)
            if spelled in self.names and any(name.startswith(model) for name in self.names):
                found[ours] = spelled
        found |= {ours: ours for ours in OPTIONAL if ours in self.names}
        if len(found) < len(OPTIONAL):
            found.pop("weight", None)
        return found

    def _vector(self, role: str, ours: Sequence[str]) -> list[str]:
        stem = self._mapped(role)
        if isinstance(stem, str):
            wanted = [self._mapped(name, stem + name.removeprefix(role)) for name in ours]
            if len(ours) == 1 and not self._find(wanted[0]) and self._find(stem):
                wanted = [stem]
        elif len(wanted := list(stem)) != len(ours):
            raise InputError(f"{role} has {len(ours)} columns, but {len(stem)} are mapped.")
        return [self._take(name, theirs) for name, theirs in zip(ours, wanted, strict=True)]

    def _mapped(self, ours: str, default: str | None = None) -> str | Sequence[str]:
        self.unused.discard(ours)
        return self.columns.get(ours, default or ours)

    def _find(self, name: object) -> str | None:
        matches = self.by_key.get(key_of(str(name)), [])
        if len(matches) > 1 and self.names.count(name) != 1:
            raise InputError(f"the columns {matches} have the same name.")
        return str(name) if name in matches else next(iter(matches), None)

    def _take(self, ours: str, theirs: object) -> str:
        found = self._find(theirs)
        if found is None and not self._find(f"{theirs}_1"):
            found = self._find(f"{theirs}_0")  # a column of vectors of one number
        if found is None:
            present = ", ".join(self.names[:40]) or "nothing"
            needs = "a column for each tag" if self.stamped else ", ".join(VECTORS + REQUIRED)
            history = " If it has a row for each time stamp, map 'time'."
            raise InputError(
                f"the header has no column {theirs!r}. It has: {present}. A row needs {needs}. "
                f"To use another name, map {ours!r} to it in `columns`."
                + history
                * ours.startswith("next_obs")
            )
        if self.taken.setdefault(found, ours) != ours:
            raise InputError(
                f"the column {found!r} would be both {self.taken[found]} and {ours}. "
                "In `columns`, give each a column of its own."
            )
        return found
