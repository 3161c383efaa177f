"""Turns a graph of objects into JSON and named arrays, without pickle. `restore` is the way back.

A node is a JSON scalar, or a list that starts with its kind. What can be shared is numbered in the
order met, and appears again as ["same", number]. A shipped class is stored as `schema` lists it.
Any other is stored with all its attributes, but for those that it lists in `transient`.
"""

import enum
import random
import sys
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Mapping
from pathlib import PurePath
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

from mbrl_il.problem import Problem
from mbrl_il.spaces import Codec
from mbrl_il.storage.classes import name_of
from mbrl_il.storage.schema import entries, kind_of

COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset, deque)}
MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
SPACE_ARGUMENTS = {
    spaces.Box: ("low", "high", "shape", "dtype"),
    spaces.Discrete: ("n", "start", "dtype"),
    spaces.MultiDiscrete: ("nvec", "start", "dtype"),
    spaces.MultiBinary: ("n",),
    spaces.Tuple: ("spaces",),
    spaces.Dict: ("spaces",),
}
MODULE_TABLES = ("_parameters", "_buffers", "_modules")
_SCALARS = {type(None), bool, int, float, str}
_MODULE_DEFAULTS = vars(torch.nn.Module())
_HEAP_TYPE = 1 << 9  # set in `__flags__` for classes written in Python


class Anchors:
    """The objects that exist once the components are built, each under its attribute path.

    A resumed run builds them again, so they are filled in place. That keeps what cannot be
    captured, such as a lambda or a file, and whatever refers to them. `outside` is never captured.
    """

    def __init__(self, roots: Mapping[str, Any], outside: Mapping[str, Any]) -> None:
        self.roots, self.objects = roots, dict(outside)
        self.paths = {id(thing): path for path, thing in outside.items()}
        self.outside, self._seen = set(self.paths), set(self.paths)
        self._walk("", roots)

    def _walk(self, path: str, thing: Any) -> None:
        if type(thing) in _SCALARS or id(thing) in self._seen:
            return
        self._seen.add(id(thing))
        children: Iterable[tuple[Any, Any]]
        if isinstance(thing, dict):
            children = ((k if type(k) is str else i, v) for i, (k, v) in enumerate(thing.items()))
        elif isinstance(thing, list | tuple | deque):
            children = enumerate(thing)
        else:
            self.objects[path], self.paths[id(thing)] = thing, path
            listed, extras, _ = _parts(thing) if _is_plain(thing) else ({}, {}, {})
            children = [*listed.items(), *extras.items()]
        for name, child in children:
            self._walk(f"{path}/{name}", child)


class Capture:
    """Encodes objects into nodes, and their arrays into `arrays`, each named by its place."""

    def __init__(self, anchors: Anchors | None = None) -> None:
        self.anchors = anchors or Anchors({}, {})
        self.arrays: dict[str, np.ndarray] = {}
        self.lost: set[str] = set()  # the types that could not be captured
        self._place: list[str] = []
        self._numbers: dict[int, int] = {}
        self._findable: dict[type, bool] = {}
        self._alive: list[Any] = []  # so that no id is used twice

    def encode(self, thing: Any, name: object = None) -> Any:
        if type(thing) in _SCALARS:
            return thing
        if name is not None:
            self._place.append(str(name))
            node = self.encode(thing)
            self._place.pop()
            return node
        key = id(thing)
        if key in self.anchors.outside:
            return ["kept", self.anchors.paths[key]]
        if key in self._numbers:
            return ["same", self._numbers[key]]
        self._numbers[key] = len(self._alive)
        self._alive.append(thing)
        anchor = self.anchors.paths.get(key)
        node = self._data(thing, anchor) or self._special(thing) or self._object(thing, anchor)
        if node is None and anchor is None:
            self.lost.add(getattr(thing, "__qualname__", type(thing).__qualname__))
        return node or ["opaque", anchor, type(thing).__qualname__]

    def _data(self, thing: Any, anchor: str | None) -> list | None:
        kind = type(thing)
        if isinstance(thing, torch.Tensor) and not thing.is_sparse:
            return self._tensor(thing, anchor)
        if kind is COLLECTIONS.get(kind.__name__):
            limit = getattr(thing, "maxlen", None)
            return ["collection", kind.__name__, limit, self._each(thing)]
        if kind is MAPPINGS.get(kind.__name__):
            return ["mapping", kind.__name__, self._pairs(thing)]
        if kind is defaultdict:
            return ["defaultdict", self.encode(thing.default_factory), self._pairs(thing)]
        if isinstance(thing, np.ndarray | np.generic) and thing.dtype.kind in "biufcSU":
            shape = thing.shape if isinstance(thing, np.ndarray) else None
            order: Any = "F" if thing.flags.fnc else "C"
            return [
                "array",
                thing.dtype.str,
                shape,
                order,
                self._store(np.asarray(thing.T if order == "F" else thing)),
            ]
        return None

    def _tensor(self, tensor: torch.Tensor, anchor: str | None) -> list:
        # The order of the axes in memory decides how products round.
        order, stored = list(range(tensor.dim())), tensor.detach()
        if not tensor.is_contiguous():
            order.sort(key=lambda axis: -tensor.stride()[axis])
            stored = stored.permute(order)
        bits = stored.view(torch.int16) if stored.dtype == torch.bfloat16 else stored
        layout = str(tensor.dtype), stored.shape, order, tensor.is_cpu
        grad = tensor.requires_grad and tensor.is_leaf, type(tensor) is torch.nn.Parameter
        return ["tensor", anchor, *layout, *grad, self._store(bits.numpy(force=True))]

    def _special(self, thing: Any) -> list | None:
        """Things with no attributes to copy, or that are safer to construct."""
        for kind, names in SPACE_ARGUMENTS.items() if isinstance(thing, gym.Space) else ():
            if isinstance(thing, kind):
                return ["space", kind.__name__, self._each(getattr(thing, n) for n in names)]
        if isinstance(thing, Problem):
            parts = thing.plain.observation_space, thing.action_space, thing.gamma
            more = [thing.window.sizes if thing.window else None, list(thing.quantities)]
            more = more if any(thing.quantities) else more[: bool(thing.window)]
            return ["problem", self._each([*parts, thing.reward, thing.terminated]), *more]
        if isinstance(thing, Codec):
            more = [thing.quantities] if thing.quantities else []
            return ["codec", self.encode(thing.space), thing.role, *more]
        if isinstance(thing, torch.Generator | np.random.Generator | random.Random):
            return self._generator(thing)
        if isinstance(thing, np.random.RandomState):
            return ["generator", "legacy", self.encode(thing.get_state())]
        if isinstance(thing, np.dtype | torch.dtype | torch.device | PurePath):
            return ["text", type(thing).__module__.partition(".")[0], str(thing)]
        if isinstance(thing, torch.Size):
            return ["collection", "tuple", None, list(thing)]
        if isinstance(thing, types.MethodType) and (name := name_of(thing.__func__, held=True)):
            return ["method", name, self.encode(thing.__self__)]
        if isinstance(thing, enum.Enum):
            return ["member", name_of(type(thing)), thing.name]
        if isinstance(thing, tuple) and hasattr(thing, "_fields"):
            return ["record", name_of(type(thing)), self._each(thing)]
        if isinstance(thing, type | types.FunctionType | types.BuiltinFunctionType):
            return ["named", name] if (name := name_of(thing, held=True)) else None
        return None

    def _generator(self, thing: Any) -> list:
        if isinstance(thing, np.random.Generator):
            return ["generator", "numpy", self.encode(thing.bit_generator.state)]
        if isinstance(thing, random.Random):
            return ["generator", "python", self.encode(thing.getstate())]
        return ["generator", thing.device.type, self.encode(thing.get_state())]

    def _object(self, thing: Any, anchor: str | None) -> list | None:
        cls = type(thing)
        kind, shipped = kind_of(cls)
        if cls not in self._findable and anchor is None:
            self._findable[cls] = shipped or name_of(cls) is not None
        if not _is_plain(thing) or (anchor is None and not self._findable[cls]):
            return None
        listed, extras, tables = _parts(thing)
        if shipped and anchor:  # its settings come from the config
            extras = {}
        nodes = [{key: self.encode(each[key], key) for key in each} for each in (listed, extras)]
        name = kind if shipped else f"{cls.__module__}:{cls.__qualname__}"
        return ["object", anchor, name, *nodes, tables]

    def _each(self, things: Iterable) -> list:
        return [self.encode(thing, index) for index, thing in enumerate(things)]

    def _pairs(self, mapping: Mapping) -> list:
        return [
            [self.encode(key), self.encode(part, key if type(key) is str else index)]
            for index, (key, part) in enumerate(mapping.items())
        ]

    def _store(self, array: np.ndarray) -> str:
        name = ".".join(self._place).encode(errors="replace").decode()
        name = f"{name}#{len(self.arrays)}" if name in self.arrays else name
        array = np.require(array, requirements="C")
        plain = array.dtype.kind in "biuf" and array.itemsize <= 8 and array.dtype.isnative
        self.arrays[name] = array if plain else array.reshape(-1).view(np.uint8)
        return name


def _is_plain(thing: Any) -> bool:
    """Whether the attributes are all of its state, and that state belongs to the run."""
    kind = type(thing)
    if kind is types.SimpleNamespace:
        return True
    standard = kind.__module__.partition(".")[0] in sys.stdlib_module_names
    if standard or isinstance(thing, gym.Env | gym.Space | Problem | Codec | type):
        return False
    in_python = all(base.__flags__ & _HEAP_TYPE for base in kind.__mro__[:-1])
    return in_python and (hasattr(thing, "__dict__") or hasattr(kind, "__slots__"))


def _parts(thing: Any) -> tuple[dict[str, Any], dict[str, Any], dict[str, str]]:
    """Its entries in the schema, its other attributes, and in which table a module has each."""
    state: Any = object.__getstate__(thing) or {}
    attributes = (state[0] or {}) | state[1] if isinstance(state, tuple) else dict(state)  # slots
    skipped = {name for base in type(thing).__mro__ for name in vars(base).get("transient", ())}
    kind, shipped = kind_of(type(thing))
    tables: dict[str, str] = {}
    if isinstance(thing, torch.nn.Module):
        for table in MODULE_TABLES:
            tables |= dict.fromkeys(held := attributes.pop(table), table)
            attributes |= held
        # `restore` makes these anew.
        skipped |= {
            name for name, usual in _MODULE_DEFAULTS.items() if attributes.get(name) == usual
        }
    listed = {}
    for name, attribute in entries(kind, lambda: attributes.get("depth")).items():
        if shipped or (attribute in attributes and attribute not in skipped):
            listed[name] = getattr(thing, attribute)
            attributes.pop(attribute, None)
            if attribute in tables:
                tables[name] = tables.pop(attribute)
    return listed, {name: part for name, part in attributes.items() if name not in skipped}, tables
