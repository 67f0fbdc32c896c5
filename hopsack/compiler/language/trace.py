"""The kernel that is being written, and the bridge between its values and the user's tensors."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeAlias, assert_never

import numpy as np

from hopsack.compiler.language.objects import Objects, Scope
from hopsack.ir.dtypes import DType, bool_, int64
from hopsack.ir.errors import DefinitionError
from hopsack.ir.graph import nodes as g
from hopsack.ir.graph import ops
from hopsack.ir.graph.ops.arguments import is_int
from hopsack.ir.graph.promotion import default_type, number_type
from hopsack.ir.graph.tensor import Tensor
from hopsack.ir.index import ZERO, Index, index, maximum, minimum
from hopsack.ir.kernel import statements as st
from hopsack.ir.kernel.builder import KernelBuilder
from hopsack.ir.kernel.values import Call, Number, Shared, Special, Value, call, constant, join, pick
from hopsack.ir.launch import Array
from hopsack.ir.maths import identity

Bounds: TypeAlias = tuple[int, int]
"""The least and the greatest value of an integer."""

MAX_WIDTH = 256
_SIZE_ARITHMETIC: dict[str, Callable[[Index, Index], Index]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "maximum": maximum,
    "minimum": minimum,
}
_current: ContextVar[Trace | None] = ContextVar("trace", default=None)


@dataclass
class _Leaf:
    value: Value
    scope: Scope
    origin: g.Node | Index | None
    """What it was computed from, if that is an expression or a size."""
    bounds: Bounds | None
    """What is known of it, if it stands for one of Python's ints."""


class Trace:
    def __init__(self, builder: KernelBuilder, index_type: DType, *, debug: bool) -> None:
        self.builder, self.index_type, self.debug = builder, index_type, debug
        self.top = Scope(builder.location, is_open=True)
        self.objects = Objects(self.top)
        self.unrolls = False
        """Whether every loop over constants is written out, as it is in a constructor or a generator."""
        self.hint = "t"
        """The variable that is being assigned, which names what is made for it."""
        self.calls = 0
        """How many functions are being inlined."""
        self.temporaries: list[Array] = []
        self.dynamic: dict[Shared, tuple[Index, Index]] = {}
        """The shared buffers that are sized at launch: where each starts past all others, and its count."""
        self.dynamic_bytes = ZERO
        self.leaves: dict[g.Node, _Leaf] = {}
        self._plain: set[g.Node] = set()

    @property
    def scope(self) -> Scope:
        return self.objects.scope

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    @contextmanager
    def inside(self, scope: Scope) -> Iterator[None]:
        outer = scope.outer = self.scope
        self.objects.scope, scope.is_open = scope, True
        yield
        self.objects.scope, scope.is_open = outer, False

    @contextmanager
    def unrolling(self) -> Iterator[None]:
        before, self.unrolls = self.unrolls, True
        yield
        self.unrolls = before

    def checkpoint(self) -> Callable[[], None]:
        """A function that gives back the memory and the messages that are claimed from now on."""
        undo = self.builder.checkpoint()
        saved = list(self.temporaries), dict(self.dynamic), self.dynamic_bytes

        def restore() -> None:
            undo()
            self.temporaries, self.dynamic, self.dynamic_bytes = list(saved[0]), dict(saved[1]), saved[2]

        return restore

    def tensor(
        self,
        value: Value,
        dtype: DType | None = None,
        *,
        vector: bool = False,
        weak: bool = False,
        origin: g.Node | Index | None = None,
        bounds: Bounds | None = None,
    ) -> Tensor:
        """The user's handle on a value that no later statement changes. A narrow float may be float32."""
        shape = (index(value.width),) if vector or value.width > 1 else ()
        node = g.Node(g.ScalarInput(), (), shape, dtype or value.dtype, weak=weak)
        self.leaves[node] = _Leaf(value, self.scope, origin, bounds)
        return Tensor(node)

    def plain(self, x: Tensor) -> Tensor:
        """Notes that `x` would be one of Python's own numbers, where an array's element would be NumPy's."""
        self._plain.add(x.node)
        return x

    def is_plain(self, x: object) -> bool:
        """Whether `x` is computed from nothing but Python's own numbers, sizes and positions."""
        pending, seen = [x.node] if isinstance(x, Tensor) else [], set()
        while pending:
            if (node := pending.pop()) in seen or node.weak or node in self._plain:
                continue
            seen.add(node)
            if not (leaf := self.leaves.get(node)):
                pending += node.operands
            elif isinstance(leaf.origin, g.Node):
                pending.append(leaf.origin)
            elif leaf.origin is None and not position_in(leaf.value):
                return False
        return not isinstance(x, np.generic)

    def settled(self, x: Any) -> Any:
        """`x`, computed here and now if it is a tensor, and not again at each use."""
        if not isinstance(x, Tensor) or x.node in self.leaves:
            return x
        value = self.builder.let(self.value(x), self.hint)
        return self.tensor(value, x.dtype, vector=x.ndim > 0, weak=x.node.weak, origin=x.node)

    def typed(self, x: object, what: str) -> Tensor:
        """`x` as a tensor with a type of its own."""
        if isinstance(x, Tensor):
            return x.astype(default_type(x.dtype)) if x.node.weak else x
        number = _number(x, what)
        return ops.full((), number, dtype=default_type(number_type(number)))

    def value(self, x: object, dtype: DType | None = None, what: str = "The value") -> Value:
        """A tensor or a number in kernel IR, cast to `dtype`."""
        if not isinstance(x, Tensor):
            number = _number(x, what)
            if dtype and dtype.is_integer and isinstance(number, int):
                return self.value(ops.full((), number, dtype=dtype))  # which refuses one that does not fit
            return constant(dtype or number_type(number), number)
        values: dict[g.Node, Value] = {}
        for node in g.in_order((x.node,)):
            values[node] = self._translate(node, [values[operand] for operand in node.operands])
        value = spread(values[x.node], _width(x.node))
        return value.astype(dtype) if dtype else value

    def scalar(self, x: object, dtype: DType | None, what: str) -> Value:
        if isinstance(x, Tensor) and x.ndim:
            raise DefinitionError(f"{what} is a vector of {x.shape[0]}; expected one number.")
        return self.value(x, dtype, what)

    def integer(self, x: object, dtype: DType, what: str) -> Value:
        if not (x.dtype.is_integer if isinstance(x, Tensor) else is_int(x)):
            raise DefinitionError(f"{what} is {describe(x)}; expected an integer.")
        return self.scalar(x, dtype, what)

    def condition(self, x: object) -> Value:
        return self.scalar(x, bool_, "A condition")

    def launch_size(self, x: g.Node | Index | None) -> Index | None:
        """An integer in terms of the arguments' sizes, if that is all that it depends on."""
        if not isinstance(x, g.Node):
            return x
        if x in self.leaves:
            return self.launch_size(self.leaves[x].origin)
        if not x.dtype.is_integer or x.shape:
            return None
        match x.operation, list(map(self.launch_size, x.operands)):
            case g.Fill(number), []:
                return index(int(number))
            case g.Convert() | g.View(), [size]:
                return size
            case g.Elementwise("negative"), [Index() as a]:
                return a * -1
            case g.Elementwise(name), [Index() as a, Index() as b] if name in _SIZE_ARITHMETIC:
                divides = name in ("floor_divide", "remainder")
                return None if divides and b.lo < 1 else _SIZE_ARITHMETIC[name](a, b)
            case _:  # any other operation is not arithmetic on sizes
                return None

    def _translate(self, node: g.Node, args: list[Value]) -> Value:
        if leaf := self.leaves.get(node):
            check_open(leaf.scope, "A value")
            return leaf.value
        width, computed = _width(node), node.dtype.computed
        match node.operation:
            case g.Fill(number):
                return constant(computed, number)
            case g.Count(value):
                return constant(int64, *_at_each(value, width))
            case g.Elementwise("bitcast"):
                return Call(node.dtype, args[0].width, "bitcast", (args[0].astype(node.operands[0].dtype),))
            case g.Elementwise(function):
                return call(function, *(arg.astype(arg.dtype.computed) for arg in args))
            case g.Convert(explicit):
                return args[0].astype(node.dtype if explicit else computed)
            case g.View(indices):
                return args[0] if args[0].width == 1 else pick(args[0], _at_each(indices[0], width))
            case g.Concat():
                pairs = zip(args, node.operands, strict=True)
                return join(*(spread(arg, _width(operand)).astype(computed) for arg, operand in pairs))
            case g.Reduce(reducer):
                source = spread(args[0], _width(node.operands[0])).astype(computed)
                total: Value = constant(computed, identity(reducer, computed))
                for at in range(source.width):
                    total = call(reducer, total, pick(source, [at])) if at else pick(source, [0])
                return total
            case g.Gather():
                raise DefinitionError("A vector takes only compile-time indices. Use hs.local for others.")
            case g.Scatter():
                raise DefinitionError("A vector has no `at`. Use hs.local for an array that changes.")
            case g.Scan() | g.Sort():
                raise DefinitionError(
                    "A kernel cannot scan or sort a vector. Its groups of threads can scan."
                )
            case g.Contract() | g.GroupOfRow():
                raise DefinitionError("A kernel has no matrix product. For vectors, use hs.sum(a * b).")
            case g.Input() | g.ScalarInput():
                raise DefinitionError(f"{Tensor(node)} belongs to a fusion or to another kernel.")
            case _:
                assert_never(node.operation)

    def add_branch(self, condition: Value, body: list[st.Statement], otherwise: list[st.Statement]) -> None:
        if body or otherwise:
            self.builder.add(st.If(condition, tuple(body), tuple(otherwise)))


def current() -> Trace:
    if (trace := _current.get()) is None:
        raise DefinitionError("This is for the code of a kernel, and was used outside any @hs.kernel.")
    return trace


def _hash_outside_kernels(x: Tensor) -> int:
    if _current.get():
        raise DefinitionError(
            "A Python dict or set takes only compile-time keys. Compare with `==` or `in`, or index an array."
        )
    return object.__hash__(x)


# A dict would look up the handle in place of its number. This stops it whoever asks, be it code in C.
Tensor.__hash__ = _hash_outside_kernels  # type: ignore[assignment, method-assign]


def position_in(value: Value) -> Special | None:
    """The register of the hardware, such as the thread's number, that `value` is or is a cast of."""
    if isinstance(value, Call) and value.function == "cast":
        (value,) = value.args
    return value if isinstance(value, Special) else None


def check_open(scope: Scope, what: str) -> None:
    if not scope.is_open:
        raise DefinitionError(
            f"{what} that was made under the run-time branch or loop at {scope.location} is used outside it. "
            "Carry it out in a variable that has a number before."
        )


def is_number(x: object) -> bool:
    return isinstance(x, Tensor | int | float | np.bool_ | np.integer | np.floating)


def describe(x: object) -> str:
    if isinstance(x, Tensor):
        return f"a run-time {x.dtype}" + "".join(f" vector of {size}" for size in x.shape)
    return repr(x) if is_number(x) or x is None or isinstance(x, str) else f"a {type(x).__name__}"


def spread(value: Value, width: int) -> Value:
    return value if value.width == width else pick(value, [0] * width)


def _number(x: Any, what: str) -> Number:
    if not is_number(x):
        raise DefinitionError(f"{what} is {describe(x)}; expected a number.")
    number: Number = x.item() if isinstance(x, np.generic) else x
    return number


def _width(node: g.Node) -> int:
    sizes = [size.value or 0 for size in node.shape] or [1]
    if len(sizes) > 1 or not 1 <= sizes[0] <= MAX_WIDTH:
        raise DefinitionError(
            f"A value has shape {node.shape}; a thread holds numbers, and vectors of 1 to {MAX_WIDTH}."
        )
    return sizes[0]


def _at_each(value: Index, width: int) -> list[int]:
    return [int(value.evaluate({g.position(0).name: at})) for at in range(width)]
