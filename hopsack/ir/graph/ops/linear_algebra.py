"""Matrix products: `matmul`, `linear` and `einsum`."""

from __future__ import annotations

from collections.abc import Hashable
from string import ascii_letters

from hopsack.ir.dtypes import DType
from hopsack.ir.graph.ops.arguments import as_dtype, as_tensor, describe, mismatch, refusal
from hopsack.ir.graph.ops.contraction import Factor, Precision, Sizes, contract, product_type
from hopsack.ir.graph.ops.elementwise import astype
from hopsack.ir.graph.ops.nodes import broadcast_shapes, promoted, with_parts
from hopsack.ir.graph.ops.recording import operation
from hopsack.ir.graph.ops.reductions import fold
from hopsack.ir.graph.ops.shapes import fitted
from hopsack.ir.graph.tensor import Tensor
from hopsack.ir.index import ONE, Index


@operation
def matmul(a: Tensor, b: Tensor, /, *, dtype: DType | None = None, precision: Precision = None) -> Tensor:
    """`a @ b`. Leading axes broadcast, and an operand of rank 1 is a vector.

    The result has type `dtype`: by default that of the operands, but int32 for 8-bit integers and
    float32 for fp8. With `precision="tf32"`, float32 operands keep only 10 bits of mantissa.
    """
    if not as_tensor(a).ndim or not as_tensor(b).ndim:
        raise refusal(f"{a} and {b} must both have at least one axis. To scale, use `*`.")
    batch = broadcast_shapes(a.node.shape[:-2], b.node.shape[:-2])
    left = (*range(2 - a.ndim, 0), "m", "k") if a.ndim > 1 else ("k",)
    right = (*range(2 - b.ndim, 0), "k", "n") if b.ndim > 1 else ("k",)
    _check_inner(a, b, right.index("k"))
    factors = Factor(a, left), Factor(b, right)
    output = [*range(-len(batch), 0), *(label for label in "mn" if label in (*left, *right))]
    return contract(*factors, output, _sizes(*factors), dtype, precision)


@operation
def linear(x: Tensor, weight: Tensor, /, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, where `weight` is [out, in]. With a bias, its part is `matmul`."""
    if not as_tensor(x).ndim or as_tensor(weight).ndim != 2:
        raise refusal(f"{x} needs at least one axis, and the weight, {weight}, the shape [out, in].")
    _check_inner(x, weight, 1)
    rows = range(x.ndim - 1)
    factors = Factor(x, (*rows, "k")), Factor(weight, ("n", "k"))
    product = contract(*factors, [*rows, "n"], _sizes(*factors))
    if bias is None:
        return product
    return with_parts(product + fitted(bias, product), matmul=product)


@operation
def einsum(
    subscripts: str, /, *operands: Tensor, dtype: DType | None = None, precision: Precision = None
) -> Tensor:
    """A sum of products in NumPy's notation, taken in pairs from the left by the rules of `matmul`."""
    factors, output = _parse(subscripts, [as_tensor(operand) for operand in operands])
    sizes = _sizes(*factors)
    done, *rest = (factor.diagonal() for factor in factors)
    if not rest:
        return _sum_one(done, output, sizes, dtype, precision)
    for at, factor in enumerate(rest[:-1], 1):
        needed = {*output, *(label for later in rest[at:] for label in later.labels)}
        own = _sizes(done, factor)
        kept = tuple(label for label in own if label in needed)
        done = Factor(contract(done, factor, kept, own, None, precision), kept)
    return contract(done, rest[-1], output, sizes, dtype, precision)


def _sum_one(
    factor: Factor, output: list[Hashable], sizes: Sizes, dtype: DType | None, precision: Precision
) -> Tensor:
    if precision is not None:
        raise refusal("a precision is for products, but there is only one operand.")
    summed = [label for label in factor.labels if label not in output]
    x = factor.arranged([*output, *summed], sizes).tensor
    if summed:
        x = promoted(x, product_type(x)) if dtype is None else astype(x, dtype)
        return fold("maximum" if x.dtype.kind == "bool" else "add", x, range(len(output), x.ndim))
    return x if dtype is None else astype(x, as_dtype(dtype))


def _check_inner(a: Tensor, b: Tensor, axis: int) -> None:
    k, other = a.node.shape[-1], b.node.shape[axis]
    if k is not other:
        raise mismatch(k, other, f"the last axis of {a} has size {k}, but axis {axis} of {b} has {other}.")


def _sizes(*factors: Factor) -> Sizes:
    """The size of each label. An axis of size 1 broadcasts against other operands."""
    sizes: dict[Hashable, Index] = {}
    for factor in factors:
        own: dict[Hashable, Index] = {}
        for label, size in zip(factor.labels, factor.tensor.node.shape, strict=True):
            if sizes.get(label, ONE) is ONE:
                sizes[label] = size
            expected = own.setdefault(label, ONE if size is ONE else sizes[label])
            if size is not expected:
                what = f"the label {label}" if isinstance(label, str) else "an axis of the ellipsis"
                raise mismatch(expected, size, f"{what} has size {expected}, but {size} in {factor.tensor}.")
    return sizes


def _parse(subscripts: object, operands: list[Tensor]) -> tuple[list[Factor], list[Hashable]]:
    """The labelled operands and the labels of the result. An ellipsis's axes are labelled -1, -2, ..."""
    if not isinstance(subscripts, str):
        raise refusal(f'the subscripts are {describe(subscripts)}; expected a string such as "mk,nk->mn".')
    inputs, arrow, result = subscripts.replace(" ", "").partition("->")
    terms = inputs.split(",")
    if len(terms) != len(operands):
        raise refusal(f"{subscripts!r} is for {len(terms)} operands, but there are {len(operands)}.")
    factors = []
    for term, operand in zip(terms, operands, strict=True):
        labels = _labels(term, operand.ndim - len(term.replace("...", "")))
        if len(labels) != operand.ndim:
            raise refusal(f"{term!r} labels {len(labels)} axes, but {operand} has {operand.ndim}.")
        factors.append(Factor(operand, tuple(labels)))

    used = [label for factor in factors for label in factor.labels]
    batch = len({label for label in used if isinstance(label, int)})
    if not arrow:
        result = "..." + "".join(label for label in sorted(ascii_letters) if used.count(label) == 1)
    output = _labels(result, batch)
    if len(set(output)) < len(output) or not set(output) <= set(used):
        raise refusal(f"the result {result!r} may have only labels of the operands, each once.")
    if batch and "..." not in result:
        raise refusal(f"the operands of {subscripts!r} have an ellipsis, so the result needs one too.")
    return factors, output


def _labels(term: str, batch: int) -> list[Hashable]:
    before, ellipsis, after = term.partition("...")
    if not set(before + after) <= set(ascii_letters):
        raise refusal(f"{term!r} may hold only letters and one ellipsis.")
    return [*before, *(range(-batch, 0) if ellipsis else ()), *after]
