"""Which values of a config are harmless, and how the others are shown in reports and on wandb.

Numbers are harmless. Text could be an import path, a file, an address or a password, so it counts
only where it is known to choose among fixed things.
"""

import hmac
import re
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import platformdirs
from filelock import FileLock

from mbrl_il import defaults
from mbrl_il.config.settings import SLOTS, UNWRITTEN
from mbrl_il.systems.making import names_simulator
from mbrl_il.systems.spaces_only import SPACES_ONLY

Place = tuple[str, ...]  # the keys that lead to a value
COMPONENTS = (*SLOTS, "class_path", "certificate")
ENVS = ("env", "simulator", "simulators")
_SHORT_NAMES = {name for names in (*defaults.NAMES.values(), defaults.SB3_NAMES) for name in names}
_GYMNASIUM_CHOICES = ("desc", "map_name", "render_mode", "camera_name")
_DTYPES = {f"{kind}{bits}" for kind in ("float", "int", "uint") for bits in (8, 16, 32, 64)}
_SB3_CHOICES = ("algorithm", "policy", "ent_coef", "target_entropy", "train_freq")
_LOG_FORMAT = ("log_columns", "encoding", "decimal", "sheet", "time_format", "discrete")
_CHOICES = ("device", "round_steps", "memory", "distribution", UNWRITTEN, *_SB3_CHOICES)
_NAME = re.compile(r"[\w.-]+(:[\w.-]+)?(/[\w.-]+)?")  # an import path or an env's id
_NAMED = (*COMPONENTS, *ENVS, "reward", "terminated", "baseline", "limits")
_LABELS = (("group",), ("wandb",), ("logs",))
# Numbers are shown, as they are what runs are compared by. But a PIN is a number too.
_SECRET_NUMBER = re.compile(r"pass(w|ph|$)|pwd|secret|token|auth|((?<![a-z])pin|key|code)$", re.I)
_ADDRESS = re.compile("://|@")
_PROCESS_KEY = secrets.token_bytes(32)
_SIZE = 32


def leaves(value: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    """Each single value inside `value`, with its place."""
    if isinstance(value, dict):
        for key, part in value.items():
            yield from leaves(part, (*place, str(key)))
    elif isinstance(value, list | tuple):
        for part in value:
            yield from leaves(part, place)
    else:
        yield place, value


def is_harmless(place: Place, value: Any) -> bool:
    if not isinstance(value, str):
        return value is None or isinstance(value, int | float)
    if place and place[0] in _LOG_FORMAT:
        return True
    name = place[-1] if place else ""
    if "kwargs" in place:
        choice = name in _GYMNASIUM_CHOICES or (name == "dtype" and value in _DTYPES)
    elif name in ENVS:
        return names_simulator(value) or value == SPACES_ONLY
    elif name in COMPONENTS:
        return value in _SHORT_NAMES
    else:
        choice = name in _CHOICES
    return choice and re.fullmatch(r"[\w.<>]*(:\d+)?", value) is not None


def redacted(value: Any, place: Place = ()) -> Any:
    """A config, or any value, in which text that could be a secret is a tag: `<hidden 3fa29c01>`.

    Equal values get equal tags. `place` says where in a config a part lies, as in `("kwargs",)`.
    """
    if isinstance(value, dict):
        shown = {_key(key): redacted(part, (*place, str(key))) for key, part in value.items()}
        if not place and isinstance(shown.get("group"), str):
            shown["group"] = _without_values(shown["group"], value)
        return shown
    if isinstance(value, list | tuple):
        return [redacted(part, place) for part in value]
    return value if _is_public(place, value) else _tag(value)


def hidden_values(config: dict[str, Any]) -> list[Any]:
    """What `redacted` hides of `config`."""
    return [value for place, value in leaves(config) if not _is_public(place, value)]


def redacted_label(label: str) -> str:
    """A name that may have been made from options, as `g=9.8 url=...` is, up to its first text."""
    if _ADDRESS.search(label) or "{" in label:
        return _tag(label)
    for option in re.finditer(r"\b(\w+)=([-+]?[\d.]+(e[-+]?\d+)?(?=[ ,_]|$))?", label):
        if not option[2] or _SECRET_NUMBER.search(option[1]):
            return f"{label[: option.end(1)]}={_tag(label)}"
    return label


def redacted_row(row: dict[str, Any]) -> dict[str, Any]:
    """A row of metrics or of a ranking. An error's message can quote anything."""
    texts = {key: cell for key, cell in row.items() if cell and isinstance(cell, str)}
    return row | {
        key: _tag(text) if key.endswith("error") else redacted_label(text)
        for key, text in texts.items()
    }


def _is_public(place: Place, value: Any) -> bool:
    if not isinstance(value, str):
        return is_harmless(place, value) and not (
            type(value) is int and any(map(_SECRET_NUMBER.search, place))
        )
    if place in _LABELS:
        return not _ADDRESS.search(value)
    names_code = place and place[-1] in _NAMED and "kwargs" not in place
    return bool(names_code and _NAME.fullmatch(value)) or is_harmless(place, value)


def _key(key: Any) -> Any:
    return key if re.fullmatch(r"[\w. -]*", str(key)) else _tag(key)


def _without_values(group: str, config: dict) -> str:
    """A sweep names a group by the values of its grid."""
    hidden = {str(value): value for value in hidden_values(config)}
    texts = "|".join(map(re.escape, sorted(filter(None, hidden), key=len, reverse=True)))
    pattern = rf"(?<=\W)({texts})(?!\w)"
    return re.sub(pattern, lambda found: _tag(hidden[found[0]]), group) if texts else group


def _tag(value: Any) -> str:
    """Keyed, so that nobody can test guesses of a password against it."""
    try:
        key = user_key()
    except OSError:
        key = _PROCESS_KEY
    return f"<hidden {digest(key, value)[:8]}>"


def key_path() -> Path:
    return platformdirs.user_data_path("mbrl-il", appauthor=False) / "key"


def user_key() -> bytes:
    """It is made on first use. Raises `OSError` if it cannot be kept."""
    path = key_path()
    if not _is_whole(path):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):  # a sweep's workers start together
            if not _is_whole(path):
                path.touch(mode=0o600)
                path.write_bytes(secrets.token_bytes(_SIZE))
    return path.read_bytes()


def digest(key: bytes, value: object) -> str:
    return hmac.new(key, ascii(value).encode(), "sha256").hexdigest()


def _is_whole(path: Path) -> bool:
    return path.is_file() and path.stat().st_size == _SIZE
