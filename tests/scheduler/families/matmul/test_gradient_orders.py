"""A layer's two gradients read its operands in both orders, and copy none more often than TMA needs."""

import pytest

import hopsack as hs
from tests.support.matmuls import check, integers, temporaries_of
from tests.support.quantized import quantized

TOKENS, OUTPUTS, INPUTS = 40, 72, 392


def gradients(dy, x, w):
    return dy @ w, dy.T @ x


def arrays(outputs=OUTPUTS):
    return (
        integers((TOKENS, outputs)),
        integers((TOKENS, INPUTS), seed=1),
        integers((outputs, INPUTS), seed=2),
    )


@pytest.mark.parametrize(
    ("function", "outputs", "copies"),
    [
        (gradients, OUTPUTS, 0),
        (gradients, OUTPUTS + 1, 1),
        (lambda dy, x, w: gradients(dy * hs.abs(dy) * (dy > -2), x, w), OUTPUTS, 1),
    ],
    ids=["as it lies", "rows of odd length", "computed"],
)
def test_one_array_serves_both_gradients(function, outputs, copies, device):
    plan = check(function, arrays(outputs), device)
    assert sum(array.dtype is hs.bfloat16 for array in temporaries_of(plan)) == copies
    assert {kernel.params.load for kernel in plan.kernels if kernel.params} == {"tma"}


def test_a_computed_operand_is_copied_in_the_order_of_its_sources(device):
    def joined(dq, dk, x):
        return x.T @ hs.concat((dq, dk), axis=1)

    plan = check(joined, (*(integers((TOKENS, OUTPUTS), seed=at) for at in (3, 4)), arrays()[1]), device)
    (copy,) = temporaries_of(plan)
    assert copy.strides[-1].value == 1


def test_heads_that_are_computed_and_then_merged_are_stored_once(device):
    def merged(heads, x, w):
        dy = hs.permute_dims(heads * hs.abs(heads) * (heads > -2), (1, 0, 2))
        return gradients(hs.reshape(dy, (TOKENS, OUTPUTS)), x, w)

    plan = check(merged, (integers((3, TOKENS, OUTPUTS // 3)), *arrays()[1:]), device)
    assert len(temporaries_of(plan)) == 1


def test_a_rounded_product_is_stored_rounded_for_its_sum_with_another():
    def both(dy, x, w):
        return (dy @ w).astype(hs.bfloat16) + (x @ (w.T @ w)).astype(hs.bfloat16)

    plan = hs.jit(both).lower(*arrays())
    assert {array.dtype for array in temporaries_of(plan) if len(array.shape) == 2} == {hs.bfloat16}


def test_packed_weights_are_not_expanded_for_being_read_in_both_orders():
    def both(x, dy, *packed):
        w = hs.dequantize(*packed, packing="hopsack")
        return x @ w.T, dy @ w

    plan = hs.jit(both).lower(integers((400, 256)), integers((400, 128)), *quantized("hopsack", 128, 256)[0])
    assert "both orders" not in plan.explain()


@pytest.mark.parametrize(
    ("x", "is_in_place"),
    [
        (integers((4, 10, 2, 200)), True),
        (integers((4, 2, 10, 200)).transpose(0, 2, 1, 3), False),
        (integers((4, 12, 2, 200))[:, :10], False),
    ],
    ids=["dense", "heads apart", "gaps"],
)
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3)], ids=["in order", "permuted"])
def test_axes_that_a_reshape_merges_are_loaded_where_they_lie(x, is_in_place, order, device):
    def weight_gradient(x, dy):
        return dy.T @ hs.reshape(hs.permute_dims(x, order), (40, 400))

    plan = check(weight_gradient, (x.transpose(order), integers((40, 392))), device)
    assert (len(plan.kernels) == 1) == is_in_place
