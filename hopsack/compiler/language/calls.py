"""The one place where a kernel's values are handed to Python.

Python would take a run-time value for the object that stands in for it: print that, or compare that by
identity. So a call goes one of five ways:

- the user's own code is inlined, and so comes back here for each thing that it does;
- the user's code that cannot be inlined is run by Python, if nothing in it might make such a mistake;
- a function in `MEANINGS` is replaced by what it means on run-time values;
- Hopsack's functions, and those known only to move values about, are given anything;
- all others are given compile-time values alone.
"""

from __future__ import annotations

import ast
import bisect
import builtins
import collections
import copy
import dataclasses
import dis
import heapq
import inspect
import itertools
import math
import operator
import types
import typing
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from typing import Any

import numpy as np

from hopsack.compiler.language import flow, integers, objects
from hopsack.compiler.language.intrinsics import check_formattable
from hopsack.compiler.language.objects import CONTAINERS, LIBRARIES, at_run_time, needs_the_kernel, package_of
from hopsack.compiler.language.source import Definition, definition_of, only_python_runs
from hopsack.compiler.language.trace import current
from hopsack.ir.errors import DefinitionError
from hopsack.ir.graph import ops
from hopsack.ir.graph.tensor import Tensor
from hopsack.ir.kernel import statements as st
from hopsack.runtime.dispatch import Dispatcher

MAX_CALLS = 24
MEANINGS: dict[int, Callable[..., Any]] = {}
"""What a kernel calls in place of the function with that id. `operators` and `standard` fill it."""

_MOVERS = (
    *(tuple, list, dict, slice, zip, enumerate, reversed, iter, next, map, filter, sorted, reduce, partial),
    *(len, abs, callable, hasattr, vars, super, copy.copy, typing.cast, dataclasses.fields),
    *(dataclasses.is_dataclass, collections.ChainMap, types.MappingProxyType),
    *(collections.deque, collections.OrderedDict, collections.defaultdict, types.SimpleNamespace),
    *(
        operator.itemgetter,
        operator.attrgetter,
        operator.methodcaller,
        operator.index,
        np.ndim,
        np.shape,
        np.size,
    ),
    *(x for module in (itertools, math, heapq, bisect) for x in vars(module).values() if callable(x)),
    itertools.chain.from_iterable,
)
"""These pass values on, or else ask them for a number or a truth, which a run-time value refuses."""
_CALLBACK_AT: dict[object, int] = {
    **dict.fromkeys((map, filter, reduce, itertools.starmap), 0),
    **dict.fromkeys((itertools.takewhile, itertools.dropwhile, itertools.filterfalse), 0),
    **dict.fromkeys((itertools.accumulate, itertools.groupby), 1),
}
"""Which argument of each is a function that it calls."""
_ITERATING = (tuple, list, iter, sorted, zip, enumerate, map, filter, itertools.chain, itertools.product)
"""These iterate over each argument that can be iterated over."""
_TAKE_A_KEY = frozenset({"sorted", "sort", *dir(heapq), *dir(bisect)})
_WRITERS = frozenset({"append", "extend", "insert", "pop", "remove", "clear", "sort", "update", "add"})
_MOVING_SPECIALS = frozenset({"__new__", "__init__", "__getitem__", "__setitem__", "__len__", "__iter__"})
_MISLED = frozenset({"print", "repr", "str", "format", "id", "Exception", "BaseException", "Error"})
"""Names by which code would see the stand-in of a run-time value, or swallow its refusal."""
_WITHOUT_EFFECT = (st.Let, st.Declare, st.Load, st.If, st.For)


@dataclass(frozen=True, eq=False)
class Function:
    """A Python function that is inlined at each call."""

    definition: Definition
    file: str
    signature: inspect.Signature
    outer: Callable[[str], Any]
    class_name: str = ""
    """The class that it was written in, after which its private attributes are named."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        from hopsack.compiler.language.generators import run  # which calls back into this module

        trace, bound = current(), self.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        if trace.calls >= MAX_CALLS:
            raise DefinitionError(
                f"Calls nest more than {MAX_CALLS} deep. "
                "They are inlined, so recursion must end while compiling."
            )
        if rest := self.definition.args.kwarg:
            trace.objects.made(bound.arguments[rest.arg])
        location, hint = trace.builder.location, trace.hint
        trace.calls += 1
        result = run(trace, self, bound.arguments)
        trace.builder.location, trace.hint, trace.calls = location, hint, trace.calls - 1
        if isinstance(result, flow.Unreadable):
            raise DefinitionError(f"The function's result {result.reason}.")
        return result

    def as_python(self) -> Callable[..., Any]:
        """The function for Python itself to run later, with what its free variables hold now."""
        node, names = self.definition, {}
        for name in {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}:
            with suppress(DefinitionError):  # it is one of the function's own
                found = self.outer(name)
                is_helper = isinstance(found, Function) and found is not self
                names[name] = found.as_python() if is_helper else found
        if isinstance(node, ast.Lambda):
            function: Callable[..., Any] = eval(compile(ast.Expression(node), self.file, "eval"), names)
        else:
            exec(compile(ast.Module([node], []), self.file, "exec"), names)
            function = names[node.name]
        return function


def invoke(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls anything from a kernel."""
    if meaning := MEANINGS.get(id(function)):
        return meaning(*args, **kwargs)
    if isinstance(function, types.MethodType):
        return invoke(function.__func__, function.__self__, *args, **kwargs)
    if isinstance(function, partial):
        return invoke(function.func, *function.args, *args, **function.keywords | kwargs)
    if isinstance(function, types.MethodDescriptorType | types.WrapperDescriptorType) and args:
        return invoke(function.__get__(args[0]), *args[1:], **kwargs)
    if isinstance(function, operator.methodcaller):  # which shows its method's name only to `pickle`
        maker, given = typing.cast(Any, function.__reduce__())
        made = partial(maker, *given)
        return invoke(attribute(args[0], made.args[0]), *made.args[1:], **made.keywords)
    if isinstance(function, Dispatcher):
        raise DefinitionError(f"A kernel cannot launch {function!r}. Call a plain Python function instead.")
    if isinstance(function, Function) or function is invoke or function is invoke_unrolled:
        return function(*args, **kwargs)
    if package_of(function) == "hopsack":
        return _call_hopsack(function, args, kwargs)
    if package_of(function) == "typing" and (generic := typing.get_origin(function)):
        return invoke(generic, *args, **kwargs)
    if package_of(function) == "functools" and hasattr(function, "registry") and args:  # of singledispatch
        for cls in function.registry:
            invoke(isinstance, args[0], cls)  # which refuses a class that it cannot tell
        return invoke(function.dispatch(type(args[0])), *args, **kwargs)
    if method := special_method(function, "__call__"):
        return invoke(method, function, *args, **kwargs)
    if definition_of(function) and not current().unrolls:
        return _inlined(function)(*args, **kwargs)
    return invoke_unrolled(function, *args, **kwargs)


def _call_hopsack(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    args = tuple(list(iterate(x)) if isinstance(x, Iterator) else x for x in args)
    name = getattr(function, "__name__", "")
    if getattr(ops.elementwise, name, None) is function:
        operands = integers.kept_whole(current(), name, (*args, *kwargs.values()))
        args, kwargs = tuple(operands[: len(args)]), dict(zip(kwargs, operands[len(args) :], strict=True))
    elif name in ("stack", "concat") and args and isinstance(args[0], tuple | list):
        args = (integers.kept_whole(current(), name, args[0]), *args[1:])
    return function(*args, **kwargs)


def invoke_unrolled(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls what Python calls behind the scenes, such as a constructor, a property or an operator's method.

    Python runs it if it has nothing to do with run-time values. Otherwise it is inlined, with its loops
    over constants written out, so that either way they count in Python's ints.
    """
    inner = function.__wrapped__ if isinstance(function, objects.MEMOISED) else function
    is_class = isinstance(inner, type) and package_of(inner) not in LIBRARIES
    is_users = isinstance(inner, types.FunctionType) and package_of(inner) not in LIBRARIES
    if (is_class or is_users) and needs_the_kernel(inner, args, kwargs):
        definition = definition_of(inner, generators=True)
        if is_users and (not definition or only_python_runs(definition)) and _is_safe(inner, (args, kwargs)):
            with current().objects.watching(inner, args, kwargs) as note:
                return note(inner(*args, **kwargs))
        if is_class or definition:
            with current().unrolling():
                return _construct(inner, args, kwargs) if is_class else _inlined(inner)(*args, **kwargs)
    return run_in_python(function, *args, **kwargs)


def _is_safe(function: Any, given: Any) -> bool:
    """Whether each thing that the user's function can do to a run-time value is either right or refused."""
    parts = objects.reachable(function, through_code=True).values()
    users = [x for x in parts if isinstance(x, types.FunctionType) and package_of(x) not in LIBRARIES]
    codes = [code for x in users for code in objects.codes_in(x)]
    weak = [x for x in objects.reachable(given).values() if isinstance(x, Tensor) and x.node.weak]
    misled = _MISLED | {"isinstance", "type"} if weak else _MISLED
    for code in codes:
        for first, second in itertools.pairwise(dis.get_instructions(code)):
            is_bare_except = (first.opname, second.opname) == ("PUSH_EXC_INFO", "POP_TOP")
            if is_bare_except or (second.opname == "IS_OP" and isinstance(first.argval, int)):
                return False
    # Python's operators would narrow an int that a loop has changed.
    return all(misled.isdisjoint(code.co_names) for code in codes) and not any(
        map(integers.is_python_int, weak)
    )


def run_in_python(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Has Python itself make a call, unless it might mistake a run-time value for something else."""
    owner, name = getattr(function, "__self__", None), getattr(function, "__name__", repr(function))
    if isinstance(owner, CONTAINERS) and name in _WRITERS:  # refused before the user's object has changed
        current().objects.change(owner)
    if any(function is x for x in _ITERATING):
        args = tuple(map(_with_inlined_iterator, args))
    with current().objects.watching(function, args, kwargs) as note:
        if _only_moves(function, owner, name):
            args, kwargs = _with_callbacks(function, args, kwargs)
        else:
            if isinstance(owner, str) or function in (repr, ascii):
                check_formattable((args, kwargs))
            _check_known(name, (function, args, kwargs))
            args = tuple(_known_items(name, x) if isinstance(x, Iterator) else x for x in args)
        result = function(*args, **kwargs)
        # What a cache gives may be older than this call.
        return result if isinstance(function, objects.MEMOISED) else note(result)


def special_method(x: Any, name: str) -> Any:
    """The function of that name in the class of `x`, if the user wrote it."""
    method = next((vars(base)[name] for base in type(x).__mro__ if name in vars(base)), None)
    return method if definition_of(method, generators=True) else None


def attribute(x: Any, name: str, *default: Any) -> Any:
    """`getattr`, which may run a property."""
    if package_of(x) == "hopsack" or isinstance(x, type | types.ModuleType):
        return getattr(x, name, *default)
    member: Any = inspect.getattr_static(x, name, flow.UNUSED)
    if isinstance(member, property) and definition_of(member.fget, generators=True):
        return invoke_unrolled(member.fget, x)
    if isinstance(member, cached_property) and needs_the_kernel(x):
        current().objects.change(x)
        vars(x)[name] = current().settled(invoke_unrolled(member.func, x))
    elif member is flow.UNUSED and not default and (method := special_method(x, "__getattr__")):
        return invoke_unrolled(method, x, name)
    return getattr(x, name, *default)


def set_attribute(x: Any, name: str, value: Any) -> None:
    member = inspect.getattr_static(type(x), name, None)
    if method := special_method(x, "__setattr__"):
        invoke_unrolled(method, x, name, value)
    elif isinstance(member, property) and member.fset:
        invoke_unrolled(member.fset, x, value)
    else:
        current().objects.change(x)
        setattr(x, name, current().settled(value))


def truth(x: Any) -> Any:
    """Whether `x` counts as true: a bool, or a run-time number."""
    if method := special_method(x, "__bool__") or special_method(x, "__len__"):
        x = invoke_unrolled(method, x)
    return x if isinstance(x, Tensor) else bool(x)


def iterate(items: Any, may_have_stopped: Callable[[], bool] = lambda: False) -> Iterator[Any]:
    """The items of an iterable, for a caller who `may_have_stopped` taking them at run time."""
    trace = current()
    items = _with_inlined_iterator(items)
    sources, iterator, end = objects.iterators_in(items), iter(items), object()
    # A generator that Python runs may change more than itself.
    is_pythons = any(isinstance(x, types.GeneratorType) for x in sources)
    step = special_method(iterator, "__next__")

    def steps() -> Iterator[Any]:
        doubt = None
        while True:
            if not doubt and may_have_stopped():
                doubt = trace.objects.doubt(trace.builder.location)
            with trace.objects.doubting(doubt), trace.builder.apart() as written:
                for source in sources:
                    trace.objects.advance(source)
                item = run_in_python(next, iterator, end) if is_pythons or step else next(iterator, end)
            if doubt:
                _check_no_effect(written)
            for statement in written:
                trace.builder.add_as_it_is(statement)
            if item is end:
                return
            yield item

    return steps()


def _with_inlined_iterator(items: Any) -> Any:
    method = special_method(items, "__iter__")
    return invoke_unrolled(method, items) if method else items


def _check_no_effect(written: list[st.Statement]) -> None:
    statements = list(st.walk(tuple(written)))
    own = {s.register for s in statements if isinstance(s, st.Declare)}
    for s in statements:
        if not (s.register in own if isinstance(s, st.Assign) else isinstance(s, _WITHOUT_EFFECT)):
            raise DefinitionError(
                "Making this iterator's next item has an effect, and a run-time condition decides whether "
                "it is made. Do that work in the body of a loop."
            )


def _inlined(function: Any) -> Function:
    definition, code = definition_of(function, generators=True), function.__code__
    assert definition
    signature = inspect.signature(function, follow_wrapped=False)
    class_name = code.co_qualname.rpartition(".")[0].rpartition(".")[2]
    return Function(definition, code.co_filename, signature, partial(_free, function), class_name)


def _free(function: types.FunctionType, name: str) -> Any:
    if name in function.__code__.co_freevars and function.__closure__:
        return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents
    for names in (function.__globals__, vars(builtins)):
        if name in names:
            return names[name]
    raise DefinitionError(f"{name} is not defined.")


def _construct(cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """An instance of one of the user's classes."""
    trace = current()
    if definition_of(cls.__new__):
        instance = invoke(cls.__new__, cls, *args, **kwargs)
    elif cls.__new__ is object.__new__ or issubclass(cls, (tuple, *CONTAINERS)):
        given = ((), {}) if cls.__new__ is object.__new__ else (args, kwargs)
        with trace.objects.watching(given):
            instance = trace.objects.made(cls.__new__(cls, *given[0], **given[1]))
    else:
        return run_in_python(cls, *args, **kwargs)
    if not isinstance(instance, cls) or (
        cls.__init__ is object.__init__ and cls.__new__ is not object.__new__
    ):
        return instance
    initialise = cls.__init__
    if definition_of(initialise) or not hasattr(cls, "__dataclass_fields__"):
        invoke(initialise, instance, *args, **kwargs)
        return instance
    # The generated __init__ fills a stand-in, so that the user's __post_init__ can be inlined.
    deferred: list[tuple[Any, ...]] = []
    fields = types.SimpleNamespace(__post_init__=lambda *values: deferred.append(values))
    with trace.objects.watching(cls, args, kwargs) as note:
        initialise(fields, *args, **kwargs)
        del fields.__post_init__
        note(fields)
    assign: Any = set_attribute if special_method(instance, "__setattr__") else object.__setattr__
    for name, value in vars(fields).items():
        assign(instance, name, trace.settled(value))
    for values in deferred:
        invoke(instance.__post_init__, *values)
    return instance


def _only_moves(function: Any, owner: Any, name: str) -> bool:
    """Whether a library's function is known to pass values on without looking at them."""
    if isinstance(function, operator.itemgetter | operator.attrgetter):
        return not at_run_time(function)
    if isinstance(owner, tuple | list | dict | collections.deque) or any(
        owner is x for x in (dict, tuple, object)
    ):
        return not name.startswith("_") or name in _MOVING_SPECIALS
    if isinstance(owner, types.GeneratorType):
        return name in ("send", "__next__")
    if isinstance(function, types.MethodWrapperType):
        return name in ("__init__", "__setattr__", "__next__")
    if package_of(function) == "collections" and name in ("_make", "_replace", "_asdict"):  # of named tuples
        return True
    if getattr(function, "__qualname__", "").startswith(("UserList.", "UserDict.")):
        return name != "__repr__"
    return isinstance(function, np.ufunc) or function in _MOVERS


def _with_callbacks(
    function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments, such that a function among them that Python will call comes back through `invoke`."""

    def callback(given: Any) -> Any:
        is_behind_the_scenes = function is not map and definition_of(given)
        return (
            partial(invoke_unrolled if is_behind_the_scenes else invoke, given) if callable(given) else given
        )

    at = next((at for taker, at in _CALLBACK_AT.items() if taker is function), None)
    args = tuple(callback(x) if place == at else x for place, x in enumerate(args))
    if at is not None or getattr(function, "__name__", "") in _TAKE_A_KEY:
        kwargs = {name: callback(x) if name in ("key", "func") else x for name, x in kwargs.items()}
    return args, kwargs


def _check_known(name: str, x: Any) -> Any:
    if at_run_time(x):
        raise DefinitionError(
            f"Python would run {name} while compiling, when a run-time value that it is given is not known. "
            "Use Hopsack's operations, or a function of your own whose source is in a file."
        )
    return x


def _known_items(name: str, items: Iterator[Any]) -> Iterator[Any]:
    return (_check_known(name, item) for item in items)
