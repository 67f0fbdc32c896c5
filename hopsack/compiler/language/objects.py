"""Python's own objects in a kernel: what they hold, and where they may be changed.

A list or an iterator exists once, while compiling, whereas a run-time branch may not run and a loop
runs many times. So an object may change only in the scope that made it.
"""

from __future__ import annotations

import gc
import operator
import pickle
import sys
import types
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, MappingView, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from enum import Enum
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np

from hopsack.ir.dtypes import DType
from hopsack.ir.errors import DefinitionError, Location
from hopsack.ir.graph.tensor import Tensor

LIBRARIES = frozenset({"hopsack", "numpy", "ml_dtypes", "torch", *sys.stdlib_module_names})
"""The packages whose functions Python itself runs. All others are the user's, and are inlined."""
CONTAINERS = (list, dict, set, deque)
MEMOISED = type(lru_cache(len))
_ATOMS = (int, float, complex, str, bytes, range, type(None), np.generic, np.dtype, DType, Enum)
_WRAPPERS = (Iterator, MappingView, slice, property, staticmethod, classmethod)
_GETTERS = (operator.itemgetter, operator.attrgetter)


class RunTime:
    """The base of all but `Tensor` that stands for something known only at run time."""


@dataclass(eq=False)
class Scope:
    """The kernel's top level, or the body of one of its run-time branches or loops."""

    location: Location | None
    is_open: bool = False
    runs_once: bool = False
    """Whether it runs at most once each time that the scope around it does, as a branch's body does."""
    outer: Scope | None = None


def package_of(x: Any) -> str:
    """The package that defines a module, a class or a function, or else the class of `x`."""
    if isinstance(x, types.FunctionType):
        name = x.__globals__.get("__name__")
    elif isinstance(x, types.ModuleType):
        name = x.__name__
    else:
        name = (x if isinstance(x, type) else type(x)).__module__
    return str(name).partition(".")[0]


def reachable(*roots: Any, through_code: bool = False) -> dict[int, Any]:
    """The roots and all that they hold, by id. `through_code` adds what the user's functions can name."""
    found: dict[int, Any] = {}
    pending = list(roots)
    while pending:
        x = pending.pop()
        if not isinstance(x, _ATOMS) and id(x) not in found:
            found[id(x)] = x
            pending += _held_by(x, through_code)
    return found


def at_run_time(x: Any) -> bool:
    """Whether `x` is a run-time value, or holds one."""
    return any(isinstance(part, Tensor | RunTime) for part in reachable(x).values())


def needs_the_kernel(*roots: Any) -> bool:
    """Whether code that starts from `roots` could come by a run-time value, or make one."""
    return any(package_of(x) == "hopsack" for x in reachable(*roots, through_code=True).values())


def _held_by(x: Any, through_code: bool) -> list[Any]:
    if package_of(x) == "hopsack" or isinstance(x, types.ModuleType):
        return []
    if isinstance(x, type | types.FunctionType):
        return _named_by(x) if through_code and package_of(x) not in LIBRARIES else []
    if isinstance(x, MEMOISED):
        return [x.__wrapped__]
    if isinstance(x, cached_property):
        return [x.func]
    if isinstance(x, types.MethodType | types.BuiltinMethodType | types.MethodWrapperType):
        return [x.__self__, getattr(x, "__func__", None)]
    held = [type(x), *getattr(x, "__dict__", {}).values()]
    for base in type(x).__mro__:
        if "__slots__" in vars(base):
            slots = (slot for slot in vars(base).values() if isinstance(slot, types.MemberDescriptorType))
            held += (getattr(x, slot.__name__, None) for slot in slots)
    if isinstance(x, dict | types.MappingProxyType):
        held += (*x.keys(), *x.values(), x.default_factory if isinstance(x, defaultdict) else None)
    elif isinstance(x, (*CONTAINERS, tuple, frozenset)):
        held += gc.get_referents(x) if package_of(x) not in LIBRARIES else x
    elif isinstance(x, np.ndarray):
        held += (x.base, *(x.flat if x.dtype == object else ()))
    elif isinstance(x, (*_WRAPPERS, *_GETTERS, partial)):
        held += gc.get_referents(x)
    return held


def codes_in(function: types.FunctionType) -> list[types.CodeType]:
    """A function's code, and that of the functions and comprehensions inside it."""
    codes = [function.__code__]
    for code in codes:
        codes += (inner for inner in code.co_consts if isinstance(inner, types.CodeType))
    return codes


def _named_by(x: type | types.FunctionType) -> list[Any]:
    """A class's members, or the globals, free variables and defaults of a function."""
    if isinstance(x, type):
        members = vars(x).items()
        return [*x.__bases__, *(value for name, value in members if callable(value) or name[:2] != "__")]
    names = [name for code in codes_in(x) for name in code.co_names]
    named = [x.__globals__.get(name) for name in names]
    for cell in x.__closure__ or ():
        with suppress(ValueError):  # the variable has no value yet
            named.append(cell.cell_contents)
    modules = [m for m in named if isinstance(m, types.ModuleType) and package_of(m) not in LIBRARIES]
    named += (vars(module).get(name) for module in modules for name in names)
    return [*named, x.__defaults__, x.__kwdefaults__]


def _hidden_state(x: Any) -> bytes | None:
    """What a library's object, such as an array or a random generator, keeps in fields of its own."""
    if package_of(x) in LIBRARIES - {"hopsack"} and not (callable(x) or isinstance(x, (*CONTAINERS, tuple))):
        with suppress(Exception):  # what cannot be pickled shows no state
            return pickle.dumps(x)
    return None


class Objects:
    """Knows the scope in which each object was made, and which lists are copies of others."""

    def __init__(self, top: Scope) -> None:
        self.top = self.scope = top
        self._births: dict[int, tuple[object, Scope]] = {}
        self._originals: dict[int, tuple[object, frozenset[int]]] = {}
        """For each list that met another where paths join, the lists that it may be in Python."""
        self.outdated: set[int] = set()
        """The lists that have missed a change which was made to a copy of them."""

    def made(self, x: Any) -> Any:
        """Notes that `x` is new, and gives it back."""
        if self.scope is not self.top:
            self._births[id(x)] = x, self.scope
        return x

    def change(self, x: object) -> None:
        """Refuses a change of `x` here, unless it was made here."""
        if self._birth(x) is not self.scope:
            raise _unchangeable(x)
        if id(x) in self._originals:
            others = (other for other, _ in self._originals.values() if other is not x)
            self.outdated |= {id(other) for other in others if self.may_be_same(x, other)}

    def advance(self, iterator: object) -> None:
        """A branch may take over an iterator from outside, which nothing after the branch can then use."""
        birth, scope = self._birth(iterator), self.scope
        repeats = False
        while scope is not birth:
            if not scope.outer:
                raise DefinitionError(
                    f"How far this {type(iterator).__name__} has got depends on the run-time condition at "
                    f"{birth.location}. Make a list of its items first."
                )
            repeats, scope = repeats or not scope.runs_once, scope.outer
        if repeats:
            raise _unchangeable(iterator)
        self.made(iterator)

    @contextmanager
    def doubting(self, scope: Scope | None) -> Iterator[None]:
        """For code that is written outside any branch, though in Python a run-time condition may skip it.

        It may change only what a branch could, but its values outlive it. With None, nothing is in doubt.
        """
        outer, self.scope = self.scope, scope or self.scope
        yield
        self.scope = outer

    def doubt(self, location: Location | None) -> Scope:
        return Scope(location, is_open=True, runs_once=True, outer=self.scope)

    def copied(self, copy: list[Any], sources: Iterable[object]) -> None:
        """Notes that `copy` stands for whichever of `sources` the run-time path gives."""
        entries = [self._originals.setdefault(id(x), (x, frozenset({id(x)}))) for x in sources]
        self._originals[id(self.made(copy))] = copy, frozenset({id(copy)}).union(*(ids for _, ids in entries))

    def may_be_same(self, a: object, b: object) -> bool:
        first, second = (self._originals.get(id(x)) for x in (a, b))
        return bool(first and second and first[1] & second[1])

    def is_outdated(self, x: object) -> bool:
        return bool(self.outdated) and not self.outdated.isdisjoint(reachable(x))

    @contextmanager
    def watching(self, *given: Any) -> Iterator[Callable[[Any], Any]]:
        """Checks what Python changes of all that it is `given`. Yields a function to note its result."""
        if not (self._births or self._originals) and self.scope is self.top:
            yield lambda result: result
            return
        before = reachable(*given, through_code=True)
        for x in before.values():
            if isinstance(x, Iterator):
                self.advance(x)
        watched = [
            (x, _held_by(x, through_code=True), _hidden_state(x))
            for x in before.values()
            if not isinstance(x, Iterator) and (self._birth(x) is not self.scope or id(x) in self._originals)
        ]

        def note(result: Any) -> Any:
            for key, x in reachable(result).items():
                if key not in before and key not in self._births:
                    self.made(x)
            return result

        yield note
        for x, held, hidden in watched:
            if not _are_identical(held, _held_by(x, through_code=True)) or hidden != _hidden_state(x):
                self.change(x)

    def _birth(self, x: object) -> Scope:
        return self._births.get(id(x), (x, self.top))[1]


def iterators_in(items: object) -> list[Any]:
    """An iterator and those that it draws from. Nothing for a container, which iterating leaves as it is."""
    parts = reachable(items).values() if isinstance(items, Iterator) else ()
    return [x for x in parts if isinstance(x, Iterator)]


def _are_identical(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and all(map(operator.is_, a, b))


def _unchangeable(x: object) -> DefinitionError:
    what = f"What {x.__name__} refers to" if isinstance(x, type | types.FunctionType) else ""
    return DefinitionError(
        f"{what or f'A Python {type(x).__name__}'} exists only while compiling, so it cannot be changed "
        "under a run-time branch or loop, or past a run-time return, that it was made before. "
        "Use hs.local, or loop over hs.unroll."
    )
