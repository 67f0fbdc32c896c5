"""Products that are only added up share their registers, whatever their K."""

import numpy as np
import pytest

import hopsack as hs
from tests.support.matmuls import check, equal, integers, params_of, temporaries_of


def arrays(*shapes, dtype=hs.bfloat16):
    return [integers(shape, dtype, seed=at) for at, shape in enumerate(shapes)]


def sparse(shape):
    """Its products with `integers` are small enough to be exact in bfloat16."""
    return np.eye(*shape).astype(integers((1,)).dtype)


def two(a, b, c, d):
    return a @ b.T + c @ d.T


@pytest.mark.parametrize("lengths", [(256, 16), (16, 256), (200, 72), (128, 128), (8, 8)], ids=str)
def test_two_products_take_one_kernel(lengths, device):
    first, second = lengths
    plan = check(two, arrays((70, first), (88, first), (70, second), (88, second)), device)
    assert len(plan.kernels) == 1 and params_of(plan).load == "tma"


@pytest.mark.parametrize(
    "pins",
    [
        {"tile": (128, 128, 64), "cluster": (2, 2)},
        {"tile": (64, 64, 128), "pingpong": True},
        {"tile": (64, 64, 32), "warp_specialized": False},
        {"split_k": 3, "split_k_through": "cluster"},
        {"split_k": 2, "split_k_through": "workspace"},
        {"split_k_through": "stream"},
        {"tile": (64, 64, 48)},
        {"load": "threads"},
    ],
    ids=str,
)
def test_the_joined_product_takes_any_pins(pins, device):
    a, b, c, d = inputs = arrays((132, 328), (136, 328), (132, 72), (136, 72))
    program = hs.jit(two, device=device, schedule={"matmul0_joined": hs.MatmulParams(**pins)})
    equal(program(*inputs), two(*(x.astype(np.float64) for x in inputs)))
    assert params_of(program.lower(a, b, c, d)).pinned().items() >= pins.items()


def test_the_gradient_of_three_projections_with_a_bias_between(device):
    def gradient(dq, wq, dk, wk, dv, wv, residual):
        return hs.relu(dq @ wq + residual + (dk @ wk + dv @ wv))

    shapes = (40, 256), (256, 96), (40, 64), (64, 96), (40, 72), (72, 96), (40, 96)
    assert len(check(gradient, arrays(*shapes), device).kernels) == 1


@pytest.mark.parametrize(
    ("rank", "scale", "leading", "order"),
    [
        (16, 1, (48,), "C"),
        (16, 1, (6, 8), "F"),
        (4, 1, (6, 8), "C"),
        (8, 2, (6, 8), "C"),
        (16, -0.25, (48,), "F"),
    ],
    ids=str,
)
def test_lora_stores_only_its_narrow_product(rank, scale, leading, order, device):
    x, w, b = arrays((*leading, 256), (72, 256), (72, rank))
    inputs = x, w, sparse((rank, 256)), np.asarray(b, order=order)
    plan = check(lambda x, w, a, b: x @ w.T + (x @ a.T) @ b.T * scale, inputs, device, tolerance=0)
    assert f"M=48, N=72, K={256 + rank}," in plan.explain()
    assert len(plan.kernels) == (2 if order == "C" and rank > 4 else 3)
    assert all(x.dtype is hs.bfloat16 for x in temporaries_of(plan))


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (lambda a, b, c, d: a @ b.T + 3 * (c @ d.T), hs.bfloat16),
        (lambda a, b, c, d: a @ b.T + hs.relu(c @ d.T), hs.bfloat16),
        (lambda a, b, c, d: a @ b.T + (c @ d.T).astype(hs.float16), hs.float16),
        (lambda a, b, c, d: (p := a @ b.T, p + c @ d.T), hs.bfloat16),
        (lambda a, b, c, d: (p := a @ b.T) + c @ d.T + p, hs.bfloat16),
        (lambda a, b, c, d: a @ b.T + (c @ d.T).T, hs.bfloat16),
    ],
    ids=[
        "scaled by three",
        "a function between",
        "a rounding between",
        "a result too",
        "twice",
        "transposed",
    ],
)
def test_other_sums_are_left_apart(function, dtype, device):
    plan = check(function, arrays((64, 128), (64, 128), (64, 16), (64, 16), dtype=dtype), device)
    assert "joined" not in plan.explain()


def test_a_product_that_is_pinned_by_name_keeps_its_kernel(device):
    inputs = arrays((64, 128), (64, 128), (64, 16), (64, 16))
    pins = {"matmul0": hs.MatmulParams(stages=2), "matmul1": hs.MatmulParams(stages=1)}
    program = hs.jit(two, device=device, schedule=pins)
    equal(program(*inputs), two(*(x.astype(np.float64) for x in inputs)))
    assert [kernel.params.stages for kernel in program.lower(*inputs).kernels] == [2, 1]


def test_one_program_serves_other_lengths(device):
    program = hs.jit(two, device=device)
    for m, first, second in [(70, 256, 16), (70, 264, 24), (3, 120, 200), (70, 256, 0), (70, 256, 1)]:
        inputs = arrays((m, first), (88, first), (m, second), (88, second))
        equal(program(*inputs), two(*(x.astype(np.float64) for x in inputs)))


@pytest.mark.parametrize(("first", "is_in_place"), [(128, True), (384, True), (72, False)])
def test_tma_loads_a_concatenation_where_it_lies(first, is_in_place, device):
    def layer(a, b, w):
        return hs.concat([a, b], axis=-1) @ w.T

    plan = check(layer, arrays((70, first), (70, 40), (88, first + 40)), device)
    assert (params_of(plan).load == "tma") == is_in_place
