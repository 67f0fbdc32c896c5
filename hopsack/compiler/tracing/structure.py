"""Parts a nested value into its leaves and its structure, and puts it together again around other leaves.

    {"w": w, "sizes": [2, 3], "rate": 0.5}   =>   w, 0.5   and   {"w": _, "sizes": [2, 3], "rate": _}

A leaf is what a kernel takes or gives. All else belongs to the structure, on which a trace may depend.
"""

from __future__ import annotations

import argparse
import dataclasses
import enum
import sys
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator, Mapping, MutableSequence, Set
from functools import cache, cached_property, lru_cache
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from hopsack.ir.arrays.views import kind_of
from hopsack.ir.graph.tensor import Tensor
from hopsack.ir.specs import Spec
from hopsack.runtime.call import CONSTANT_TYPES, constant_key

Form: TypeAlias = Literal[
    "leaf",
    "number",  # a leaf among arguments, and a constant among results
    "constant",
    "sequence",
    "dict",
    "dataclass",
    "object",  # is made again from its attributes
    "repeat",  # an object that was met before
    "watched",  # cannot be made again, so it is kept as it is; a change inside makes another structure
    "opaque",  # is kept as it is, and known by its identity
]


class Part(NamedTuple):
    """One value of a structure. Parts are equal only if no trace can tell their values apart."""

    form: Form
    kind: type | None = None
    keys: tuple[Any, ...] = ()
    """The keys of a dict, or the attributes of an object."""
    parts: tuple[Part, ...] = ()
    identity: Hashable = None


class _Identity:
    """Equals only that of the very same value. It keeps the value alive, so that no other gets its `id`."""

    __slots__ = ("_value",)

    def __init__(self, value: object) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self._value is other._value

    def __hash__(self) -> int:
        return id(self._value)


class Stranger(NamedTuple):
    """A value that is neither a leaf, a constant nor a container that can be made again."""

    path: str
    value: Any
    is_attribute: bool
    """Whether an object other than a dataclass holds it. Such objects hold much that no trace reads."""


_LEAF = Part("leaf")
_KEPT = ("constant", "watched", "opaque")
"""The forms whose very values go into what a structure builds."""


class Structure:
    """A nested value without its leaves."""

    def __init__(self, value: object, leaves: list[Any], *, takes_numbers: bool) -> None:
        """Adds the leaves of `value` to `leaves`. Floats and NumPy scalars count if it `takes_numbers`."""
        walk = _Walk(leaves)
        self._root, self._kept = walk.part(value, takes_numbers), walk.kept
        self._hash = hash(self._root)

    @property
    def is_leaf(self) -> bool:
        return self._root is _LEAF

    @property
    def flat_type(self) -> type | None:
        """The type of the value, if that is a tuple or a list of nothing but leaves."""
        root = self._root
        return root.kind if root.form == "sequence" and all(x is _LEAF for x in root.parts) else None

    def build(self, leaves: Iterable[Any]) -> Any:
        """A new value of this structure. No `__init__` runs, since it has already."""
        return _build(self._root, iter(leaves), iter(self._kept), {})

    @cached_property
    def paths(self) -> list[str]:
        """How Python reaches each leaf from the whole, such as `['layers'][0].w`."""
        return [path for path, part, _ in _ends(self._root) if part is _LEAF]

    def strangers(self) -> Iterator[Stranger]:
        ends = (end for end in _ends(self._root) if end[1] is not _LEAF)
        for (path, part, is_attribute), value in zip(ends, self._kept, strict=True):
            if part.form == "watched":
                is_strange = bool(_Walk([]).hidden_in(value))
            else:
                is_strange = part.form == "opaque" and not _is_unchanging(value)
            if is_strange:
                # A dict's keys stay as they are, so a copy of an object would not find itself among them.
                yield Stranger(path, value, is_attribute and _form_of(part.kind) != "dict")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Structure) and self._root == other._root

    def __hash__(self) -> int:
        return self._hash


class Contents(NamedTuple):
    tensors: set[tuple[str, int]]
    """The path and the `id` of each tensor."""
    containers: Set[int]
    """The `id` of each container."""


def contents_of(value: object) -> Contents:
    walk = _Walk(leaves := list[Any]())
    paths = (path for path, part, _ in _ends(walk.part(value, takes_numbers=False)) if part is _LEAF)
    found = (*zip(paths, leaves, strict=True), *(("", x) for x in walk.hidden))
    return Contents({(path, id(x)) for path, x in found if isinstance(x, Tensor)}, walk.containers)


def is_flat(argument: Any) -> bool:
    """Whether an argument is one leaf or one constant, which the dispatcher takes as it is."""
    if isinstance(argument, tuple):
        return _is_constant_tuple(argument)
    kind: type = type(argument)
    return _form_of(kind) in ("number", "constant") or _is_leaf(argument, _form_of(kind))


class _Walk:
    def __init__(self, leaves: list[Any]) -> None:
        self._leaves = leaves
        self.kept: list[Any] = []
        self.hidden: list[Any] = []
        """The arrays and tensors inside watched values, which are no leaves."""
        self.containers: set[int] = set()
        self._objects: dict[int, Part] = {}
        """By `id`, what stands for each object when it is met again."""
        self._open: set[int] = set()
        """The containers that hold the current value, back to the nearest object."""

    def part(self, value: Any, takes_numbers: bool) -> Part:
        kind: type = type(value)
        form = _form_of(kind)
        if form == "dict" and not value:  # for speed: a PyTorch module has a dozen
            return _empty_dict(kind)
        if _is_leaf(value, form) or (form == "number" and takes_numbers):
            self._leaves.append(value)
            return _LEAF
        if form in ("number", "constant") or (isinstance(value, tuple) and _is_constant_tuple(value)):
            return self._keep(value, Part("constant", kind, identity=_key_of(value)))
        if form in ("object", "watched"):
            return self._object(value, form, takes_numbers)
        if form == "opaque" or id(value) in self._open or (form == "dict" and not all(map(_is_key, value))):
            return self._keep(value, Part("opaque", kind, identity=_Identity(value)))
        self._open.add(id(value))
        part = self._container(value, form, takes_numbers)
        self._open.remove(id(value))
        return part

    def hidden_in(self, value: Any) -> list[Any]:
        self.part(value, takes_numbers=False)
        return self.hidden

    def _keep(self, value: Any, part: Part) -> Part:
        self.kept.append(value)
        return part

    def _container(self, value: Any, form: Form, takes_numbers: bool) -> Part:
        self.containers.add(id(value))
        if form == "sequence":
            return Part(form, type(value), parts=tuple([self.part(x, takes_numbers) for x in value]))
        members = value if form == "dict" else _attributes(value)
        # The floats of an object are its settings, on which its methods branch. Its NumPy scalars are not.
        parts = [
            self.part(x, takes_numbers and not (form == "object" and type(x) is float))
            for x in members.values()
        ]
        keys = tuple(x if type(x) is str else _key_of(x) for x in members) if form == "dict" else None
        return Part(form, type(value), tuple(members), tuple(parts), keys)

    def _object(self, value: Any, form: Form, takes_numbers: bool) -> Part:
        """An object without leaves is kept as it is, so that it still equals itself."""
        if known := self._objects.get(id(value)):
            return known if known.form == "repeat" else self._keep(value, known)
        number, leaves, kept, around = len(self._objects), len(self._leaves), len(self.kept), self._open
        as_it_is = Part("watched", type(value), identity=_Identity(value))
        self._objects[id(value)] = Part("repeat", identity=number) if form == "object" else as_it_is
        self._open = set()
        if form == "object":
            inside = self._container(value, form, takes_numbers)._replace(identity=number)
        else:
            inside = self._inside_watched(value)
        self._open = around
        if len(self._leaves) > leaves or _has_repeat(inside):
            return inside
        del self.kept[kept:]
        self._objects[id(value)] = as_it_is
        return self._keep(value, as_it_is._replace(identity=(as_it_is.identity, inside)))

    def _inside_watched(self, value: Any) -> Part:
        """What a watched value holds. Its objects are walked by themselves, since none gets a copy."""
        walk = _Walk(self.hidden)
        walk.hidden = self.hidden
        walk._objects = dict.fromkeys(self._objects, Part("watched"))
        if isinstance(value, Mapping):
            items = [[key, item] for key, item in value.items()]
        else:
            items = list(value) if isinstance(value, Set | MutableSequence) else []
        inside = walk.part([items, _attributes(value)], takes_numbers=False)
        return Part("watched", identity=inside)


def _has_repeat(part: Part) -> bool:
    return part.form == "repeat" or any(map(_has_repeat, part.parts))


@lru_cache(maxsize=1024)
def _form_of(kind: Any) -> Form:
    if issubclass(kind, Tensor | Spec | np.ndarray | getattr(sys.modules.get("torch"), "Tensor", Spec)):
        return "leaf"
    if kind in (tuple, list) or (issubclass(kind, tuple) and hasattr(kind, "_make")):
        return "sequence"
    if issubclass(kind, CONSTANT_TYPES):
        return "opaque" if issubclass(kind, tuple) else "constant"
    if issubclass(kind, float | np.generic):
        return "number"
    if kind in (dict, OrderedDict):
        return "dict"
    package = str(kind.__module__).partition(".")[0]
    is_users = package != "hopsack" and package not in sys.stdlib_module_names
    # Only an object that is nothing but its attributes can be made again from them.
    if (kind.__new__ is object.__new__ and not hasattr(kind, "__del__")) or kind is SimpleNamespace:
        if dataclasses.is_dataclass(kind):
            return "dataclass"
        if is_users or kind in (SimpleNamespace, argparse.Namespace):
            return "object"
    if issubclass(kind, Mapping | Set | MutableSequence):
        return "watched"
    return "watched" if is_users and not issubclass(kind, enum.Enum | type | np.dtype) else "opaque"


@cache
def _empty_dict(kind: type) -> Part:
    return Part("dict", kind)


def _is_leaf(value: object, form: Form) -> bool:
    if form in ("dataclass", "object", "watched", "opaque"):
        return not isinstance(value, Mapping) and bool(kind_of(value))
    return form == "leaf"


def _is_constant_tuple(value: tuple[Any, ...]) -> bool:
    """Such a tuple is one constant, its floats too."""
    return all(
        _is_constant_tuple(x) if isinstance(x, tuple) else isinstance(x, (float, *CONSTANT_TYPES))
        for x in value
    )


def _is_unchanging(value: object) -> bool:
    return isinstance(value, enum.Enum | np.dtype) or callable(value)


def _is_key(value: object) -> bool:
    """Whether a copy of a dict can have this key."""
    return (
        type(value) is str or isinstance(value, np.generic | enum.Enum | type) or _is_constant_tuple((value,))
    )


def _key_of(constant: Any) -> Hashable:
    if isinstance(constant, np.generic):
        return constant.dtype, constant.tobytes()
    return _Identity(constant) if isinstance(constant, enum.Enum | type) else constant_key(constant)


def _attributes(value: object) -> dict[str, Any]:
    try:
        state: Any = object.__getstate__(value)
    except TypeError:  # a class that is written in C
        return {}
    own, in_slots = state if isinstance(state, tuple) else (state, None)
    return {**(own or {}), **(in_slots or {})}


def _build(part: Part, leaves: Iterator[Any], kept: Iterator[Any], objects: dict[Hashable, Any]) -> Any:
    if part is _LEAF or part.form in _KEPT:
        return next(leaves if part is _LEAF else kept)
    if part.form == "repeat":
        return objects[part.identity]
    kind: Any = part.kind
    items = (_build(inner, leaves, kept, objects) for inner in part.parts)
    if part.form == "sequence":
        return getattr(kind, "_make", kind)(items)
    if part.form == "dict":
        return kind(zip(part.keys, items, strict=True))
    made = objects[part.identity] = kind.__new__(kind)
    for name, item in zip(part.keys, items, strict=True):
        object.__setattr__(made, name, item)
    return made


def _ends(part: Part, path: str = "", is_attribute: bool = False) -> Iterator[tuple[str, Part, bool]]:
    """Each leaf and kept value in order, with its path and its `Stranger.is_attribute`."""
    if part is _LEAF or part.form in _KEPT:
        yield path, part, is_attribute
    for at, inner in enumerate(part.parts):
        if part.form == "sequence":
            step = f".{fields[at]}" if (fields := getattr(part.kind, "_fields", None)) else f"[{at}]"
        else:
            step = f"[{part.keys[at]!r}]" if part.form == "dict" else f".{part.keys[at]}"
        yield from _ends(inner, path + step, is_attribute or part.form == "object")
