"""Turns what `capture` wrote back into objects. It calls only the constructors named here."""

import random
import types
from collections import defaultdict, deque
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch

from mbrl_il.errors import InputError, StorageError
from mbrl_il.problem import Problem
from mbrl_il.spaces import Codec
from mbrl_il.storage.capture import COLLECTIONS, MAPPINGS, MODULE_TABLES, SPACE_ARGUMENTS, Anchors
from mbrl_il.storage.classes import find
from mbrl_il.storage.schema import KINDS, class_of, entries, kind_of
from mbrl_il.window import Window

_SPACES = {kind.__name__: (kind, names) for kind, names in SPACE_ARGUMENTS.items()}
_DTYPES = {str(kind): kind for kind in vars(torch).values() if isinstance(kind, torch.dtype)}
_BIT_GENERATORS = {kind.__name__: kind for kind in np.random.BitGenerator.__subclasses__()}


class Missing:
    """Stands for something that could not be saved or found. Using it says why."""

    def __init__(self, why: str) -> None:
        self.why = why

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise InputError(self.why)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "why":
            raise AttributeError(name)
        self()


class Restore:
    """Decodes nodes in the order in which they were encoded."""

    strict = True  # about the entries of shipped classes

    def __init__(
        self, arrays: dict[str, np.ndarray], device: str, anchors: Anchors | None = None
    ) -> None:
        self.arrays, self.device, self.unread = arrays, device, set(arrays)
        self.anchored = anchors.objects if anchors else {}
        self.missing: list[Missing] = []
        self._made: list[Any] = []

    def decode(self, node: Any) -> Any:
        if not isinstance(node, list):
            return node
        kind, *fields = node
        if kind in ("same", "kept"):
            return (self._made if kind == "same" else self.anchored)[fields[0]]
        number = len(self._made)
        self._made.append(None)
        self._made[number] = getattr(self, f"_make_{kind}")(*fields)
        return self._made[number]

    def finish(self) -> None:
        if self.strict and self.unread:
            raise StorageError(f"It has the unknown tensor {min(self.unread)!r}.")

    def _bytes(self, name: Any) -> np.ndarray:
        if name not in self.arrays:
            raise StorageError(f"It lacks the tensor {name!r}.")
        self.unread.discard(name)
        return self.arrays[name].reshape(-1).view(np.uint8)

    def _built(self, anchor: str | None) -> Any:
        return self.anchored.get(anchor or "")

    def _begin(self, thing: Any) -> Any:
        """Number `thing` before its parts are decoded, as they may refer back to it."""
        self._made[-1] = thing
        return thing

    def _make_collection(self, kind: str, limit: int | None, nodes: list) -> Any:
        if kind not in ("list", "deque"):
            return COLLECTIONS[kind](map(self.decode, nodes))
        collection = self._begin([] if kind == "list" else deque(maxlen=limit))
        collection.extend([self.decode(node) for node in nodes])
        return collection

    def _make_mapping(self, kind: str, pairs: list) -> Any:
        return self._filled(self._begin(MAPPINGS[kind]()), pairs)

    def _make_defaultdict(self, factory: Any, pairs: list) -> Any:
        mapping = self._begin(defaultdict())
        mapping.default_factory = self.decode(factory)
        return self._filled(mapping, pairs)

    def _filled(self, mapping: dict, pairs: list) -> dict:
        for key_node, node in pairs:
            key = self.decode(key_node)
            mapping[key] = self.decode(node)
        return mapping

    def _make_array(self, dtype: str, shape: list | None, order: Any, name: str) -> Any:
        flat = self._bytes(name).copy().view(dtype)  # NumPy refuses object arrays here
        return flat[0] if shape is None else flat.reshape(shape, order=order)

    def _make_tensor(self, anchor: str | None, dtype: str, shape: list, *rest: Any) -> torch.Tensor:
        order, on_cpu, requires_grad, is_parameter, name = rest
        stored = torch.empty(shape, dtype=_DTYPES[dtype])
        stored.view(-1).view(torch.uint8).numpy()[:] = self._bytes(name)
        tensor = stored.permute(np.argsort(order).tolist()).to("cpu" if on_cpu else self.device)
        built = self._built(anchor)
        if not isinstance(built, torch.Tensor):
            built = torch.nn.Parameter(tensor, False) if is_parameter else tensor.detach()
        elif (built.shape, built.dtype) != (tensor.shape, tensor.dtype):
            built.data = tensor
        elif not torch.equal(built, tensor):
            built.detach().copy_(tensor)  # in place, so that views of it stay views
        return built.requires_grad_(requires_grad) if built.is_leaf else built

    def _make_object(
        self, anchor: str | None, name: str, listed: dict, extras: dict, tables: dict
    ) -> Any:
        thing = self._begin(self._target(anchor, name))
        parts = [
            {key: self.decode(node) for key, node in each.items()} for each in (listed, extras)
        ]
        return self._fill(thing, anchor, name, parts[0], parts[1], tables)

    def _target(self, anchor: str | None, name: str) -> Any:
        """The object that the constructors made, or else a blank one."""
        built = self._built(anchor)
        if ":" not in name and name not in KINDS:
            raise StorageError(f"It holds the unknown kind {name!r}.")
        if (
            kind_of(type(built)) == (name, True)
            or type(built).__qualname__ == name.partition(":")[2]
        ):
            return built
        cls = self._class(name) if ":" in name else class_of(name)
        if isinstance(cls, Missing):
            return cls
        thing = cls() if cls is types.SimpleNamespace else object.__new__(cls)
        if isinstance(thing, torch.nn.Module):
            torch.nn.Module.__init__(thing)
        return thing

    def _fill(
        self, thing: Any, anchor: str | None, name: str, listed: dict, extras: dict, tables: dict
    ) -> Any:
        kind, shipped = kind_of(type(thing))
        if shipped and anchor and thing is not (built := self._built(anchor)):
            if anchor.startswith("/trackers/"):  # a run may go on with others
                return built
            if self.strict:
                raise StorageError(
                    f"It holds a {name!r} as {anchor}, where the config builds none."
                )
        if isinstance(thing, Missing):
            return thing
        known = entries(kind, lambda: listed.get("depth"))
        configured = extras.keys() if shipped and anchor else ()  # only the config may set those
        if unknown := (listed.keys() - known.keys()).union(configured):
            raise StorageError(f"Its {kind!r} has the unknown entry {min(unknown)!r}.")
        if (absent := known.keys() - listed.keys()) and shipped and self.strict:
            raise StorageError(f"Its {kind!r} lacks the entry {min(absent)!r}.")
        if shipped and isinstance(thing, torch.nn.Module):  # the file says which layers there are
            thing._parameters.clear()
        for parts, attributes in ((listed, known), (extras, {})):
            for key, part in parts.items():
                _set(thing, attributes.get(key, key), part, tables.get(key))
        return thing

    def _class(self, name: str | None) -> Any:
        kind = find(name or "")
        return kind if isinstance(kind, type) else self._absent(name or "")

    def _make_named(self, name: str) -> Any:
        built = (thing for thing in self.anchored.values() if isinstance(thing, type))
        by_name = {f"{kind.__module__}:{kind.__qualname__}": kind for kind in built}
        return find(name, held=True) or by_name.get(name) or self._absent(name)

    def _absent(self, name: str) -> Missing:
        module, _, qualified = name.partition(":")
        return self._lack(
            f"It needs {qualified} of the module {module!r}. Loading never imports your code: "
            "if that module is yours, import it first."
        )

    def _make_opaque(self, anchor: str | None, kind: str) -> Any:
        if (built := self._built(anchor)) is not None:
            return built
        return self._lack(
            f"It held a {kind}, which cannot be saved. Use objects of module-level classes."
        )

    def _lack(self, why: str) -> Missing:
        self.missing.append(Missing(why))
        return self.missing[-1]

    def _make_method(self, name: str, owner: Any) -> Any:
        return types.MethodType(self._make_named(name), self.decode(owner))

    def _make_member(self, name: str, member: str) -> Any:
        kind = self._class(name)
        return kind if isinstance(kind, Missing) else kind[member]

    def _make_record(self, name: str, nodes: list) -> Any:
        parts, kind = [self.decode(node) for node in nodes], self._class(name)
        return kind if isinstance(kind, Missing) else tuple.__new__(kind, parts)

    def _make_space(self, name: str, nodes: list) -> Any:
        kind, names = _SPACES[name]
        arguments = dict(zip(names, map(self.decode, nodes), strict=True))
        if name == "Dict":  # as pairs, since a mapping's keys would be sorted
            return kind(list(arguments["spaces"].items()))
        return kind(**arguments)

    def _make_problem(
        self, nodes: list, window: list | None = None, quantities: Any = ()
    ) -> Problem:
        lacking = len(self.missing)
        observations, actions, gamma, *rules = map(self.decode, nodes)
        del self.missing[lacking:]  # a policy acts without the rules
        plain = Problem(observations, actions, gamma, *rules, device=self.device).counting(
            *quantities
        )
        return plain.through(Window(plain.observations, plain.actions, *window) if window else None)

    def _make_codec(self, node: Any, role: str, quantities: Any = ()) -> Codec:
        return Codec(self.decode(node), role, self.device, quantities)

    def _make_text(self, library: str, text: str) -> Any:
        if library == "torch":
            return _DTYPES.get(text) or torch.device("cpu" if text == "cpu" else self.device)
        return np.dtype(text) if library == "numpy" else Path(text)

    def _make_generator(self, kind: str, node: Any) -> Any:
        state = self.decode(node)
        generator: Any
        if kind == "numpy":
            generator = np.random.Generator(_BIT_GENERATORS[state["bit_generator"]]())
            generator.bit_generator.state = state
        elif kind == "python":
            (generator := random.Random()).setstate(state)
        elif kind == "legacy":
            (generator := np.random.RandomState()).set_state(state)
        else:
            (generator := torch.Generator(kind)).set_state(state)
        return generator


def _set(thing: Any, attribute: str, part: Any, table: str | None) -> None:
    """Set an attribute without running a property or `__setattr__`."""
    slot = getattr(type(thing), attribute, None)
    if attribute.startswith("__"):
        return
    if isinstance(slot, types.MemberDescriptorType):
        slot.__set__(thing, part)
    elif isinstance(thing, torch.nn.Module):
        homes = {name: vars(thing)[name] for name in MODULE_TABLES}
        home = next((each for each in homes.values() if attribute in each), None)
        if table and home is not homes[table]:  # a plain attribute would hide it
            vars(thing).pop(attribute, None)
            home = homes[table]
        (vars(thing) if home is None else home)[attribute] = part
    else:
        vars(thing)[attribute] = part
