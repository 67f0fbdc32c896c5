"""The user's handle on a node of a fusion graph. Its operators are the functions of `ops`."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

from hopsack.ir.dtypes import DType
from hopsack.ir.errors import DefinitionError
from hopsack.ir.graph.nodes import Node
from hopsack.ir.index import Index, product

if TYPE_CHECKING:
    from hopsack.ir.graph.fusion import Fusion

Number: TypeAlias = bool | int | float
Operand: TypeAlias = "Tensor | Number | Index"

_FUNCTION_FOR_METHOD = {
    **dict.fromkeys(("view", "flatten", "ravel"), "reshape"),
    **dict.fromkeys(("transpose", "permute", "swapaxes"), "permute_dims"),
    **dict.fromkeys(("to", "float", "half"), "astype"),
    "unsqueeze": "expand_dims",
}
"""Methods of NumPy and PyTorch whose counterparts have other names."""


def _operator(name: str, *, reflected: bool = False) -> Callable[[Tensor, Operand], Tensor]:
    def method(self: Tensor, other: Operand) -> Tensor:
        function: Callable[[Operand, Operand], Tensor] = getattr(ops, name)
        return function(other, self) if reflected else function(self, other)

    return method


def _operators(name: str) -> tuple[Callable[[Tensor, Operand], Tensor], Callable[[Tensor, Operand], Tensor]]:
    return _operator(name), _operator(name, reflected=True)


class Tensor:
    """A value in a fusion. It has a shape and a type, but no elements until a program runs."""

    __slots__ = ("fusion", "node", "parts")
    __array_ufunc__ = None  # makes NumPy's scalars and arrays leave an operator to this class

    def __init__(self, node: Node, fusion: Fusion | None = None) -> None:
        self.node = node
        self.fusion = fusion
        """The fusion that the tensor belongs to. One made of constants alone has none, and fits any."""
        self.parts: dict[str, Node] = {}
        """The inner nodes of a composite operation, which are named along with it."""

    @property
    def shape(self) -> tuple[int | Index, ...]:
        """An int for each fixed size, and an `Index` for each that is known only at run time."""
        return tuple(map(_plain, self.node.shape))

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    @property
    def ndim(self) -> int:
        return len(self.node.shape)

    @property
    def size(self) -> int | Index:
        return _plain(product(self.node.shape))

    @property
    def T(self) -> Tensor:
        """This tensor with its axes reversed."""
        return ops.permute_dims(self, tuple(reversed(range(self.ndim))))

    @property
    def mT(self) -> Tensor:
        """This tensor with its last two axes swapped."""
        return ops.matrix_transpose(self)

    @property
    def at(self) -> ops.updating.Indexer:
        """`x.at[key].set(values)` and `.add(values)` give a tensor like this, with some elements updated."""
        return ops.updating.Indexer(self)

    def astype(self, dtype: DType, *, copy: bool = True) -> Tensor:
        """This tensor rounded to `dtype`. `copy` makes no difference, as a tensor never changes."""
        return ops.astype(self, dtype)

    def named(self, name: str) -> Tensor:
        """Names this tensor for schedules, and a composite's parts `name.part`.

        A tensor that has another name keeps it, and the new name goes to the copy that is returned.
        """
        if self.node.name is not None and self.node.name == name:
            return self
        check_name(name, "tensor")
        if self.fusion is not None:
            self.fusion._claim(name)
        tensor = self if self.node.name is None else ops.positive(self)
        tensor.node.name = name
        for part, node in tensor.parts.items():
            node.name = f"{name}.{part}"
        return tensor

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("subtract")
    __mul__, __rmul__ = _operators("multiply")
    __truediv__, __rtruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__ = _operators("floor_divide")
    __mod__, __rmod__ = _operators("remainder")
    __pow__, __rpow__ = _operators("pow")
    __matmul__, __rmatmul__ = _operators("matmul")
    __and__, __rand__ = _operators("bitwise_and")
    __or__, __ror__ = _operators("bitwise_or")
    __xor__, __rxor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__ = _operators("bitwise_left_shift")
    __rshift__, __rrshift__ = _operators("bitwise_right_shift")
    __lt__ = _operator("less")
    __le__ = _operator("less_equal")
    __gt__ = _operator("greater")
    __ge__ = _operator("greater_equal")
    __eq__ = _operator("equal")  # type: ignore[assignment]
    __ne__ = _operator("not_equal")  # type: ignore[assignment]
    __hash__ = object.__hash__

    def __neg__(self) -> Tensor:
        return ops.negative(self)

    def __pos__(self) -> Tensor:
        return ops.positive(self)

    def __abs__(self) -> Tensor:
        return ops.abs(self)

    def __invert__(self) -> Tensor:
        return ops.bitwise_invert(self)

    def __getitem__(self, key: Any) -> Tensor:
        return ops.indexing.subscript(self, ops.selection.as_key(key))

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise DefinitionError(
            f"{self} cannot be changed in place. Make a new one with `x.at[key].set(values)`."
        )

    def __len__(self) -> int:
        if not self.ndim:
            raise DefinitionError(f"{self} has no axis, so it has no length.")
        return operator.index(self.node.shape[0])

    def __iter__(self) -> Iterator[Tensor]:
        return (self[row] for row in range(len(self)))

    def __bool__(self) -> NoReturn:
        raise DefinitionError(
            f"Python cannot branch on {self}, whose value is known only at run time. "
            "Use `where(condition, a, b)` in place of `if`, and `&`, `|`, `~` for `and`, `or`, `not`."
        )

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise DefinitionError(
            f"{self} has no value until the program runs, so Python and NumPy cannot compute with it. "
            "Use Hopsack's operations, such as `sqrt` or `where`."
        )

    __float__ = __int__ = __index__ = __array__

    if not TYPE_CHECKING:  # or a type checker would accept any attribute

        def __getattr__(self, name: str) -> NoReturn:
            function = _FUNCTION_FOR_METHOD.get(name, name)
            advice = f" Use the function hs.{function}." if function in ops.__all__ else ""
            raise AttributeError(f"A Hopsack tensor has no attribute {name!r}.{advice}", name=name, obj=self)

    def __repr__(self) -> str:
        return f"{self.node.name or 'a tensor'} ({self.dtype}{list(self.shape)})"


def is_name(name: object) -> bool:
    """Whether `name` is fit for Python source and for PTX."""
    return isinstance(name, str) and name.isidentifier() and name.isascii()


def check_name(name: str, what: str) -> str:
    if not is_name(name):
        raise DefinitionError(
            f"{name!r} cannot name a {what}. Use ASCII letters, digits and underscores, and no digit first."
        )
    return name


def _plain(size: Index) -> int | Index:
    return size if size.terms else size.constant


from hopsack.ir.graph import ops  # noqa: E402  (the operations need the class above)
