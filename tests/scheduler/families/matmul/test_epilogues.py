"""Whatever is pointwise after a product runs in its kernel."""

import numpy as np
import pytest

import hopsack as hs
from tests.support.matmuls import biased, check, integers, operands, params_of, product

STYLES = [
    {"store": "tma", "tile": (128, 128, 64), "epilogue_load": "tma"},
    {"store": "tma", "tile": (64, 104, 64), "pingpong": True, "epilogue_load": "tma"},
    {"store": "tma", "tile": (32, 128, 64), "swap": True, "epilogue_load": "tma"},
    {"store": "staged", "tile": (128, 64, 64), "epilogue_load": "direct"},
    {"store": "direct", "tile": (64, 256, 64), "warp_specialized": False},
    {"split_k": 3, "split_k_through": "cluster"},
    {"split_k": 2, "split_k_through": "workspace"},
]


def test_bias_and_gelu(device):
    def layer(x, w, b):
        return hs.gelu(x @ w.T + b, approximate="tanh")

    inputs = integers((200, 120)), integers((136, 120)), integers((136,))
    assert len(check(layer, inputs, device, tolerance=2**-7).kernels) == 1


@pytest.mark.parametrize("pins", STYLES, ids=str)
def test_row_column_full_and_scalar_inputs_and_several_outputs(pins, device):
    def layer(a, b, row, column, full, scale):
        y = (a @ b + row[:, None]) * column + full
        return y, (y * scale).astype(hs.float32), hs.relu(y).T

    inputs = (
        *operands(200, 136, 200),
        integers((200,)),
        integers((136,), hs.bfloat16, 1),
        integers((200, 136)),
        0.5,
    )
    plan = check(layer, inputs, device, **{"split_k": 1, **pins})
    assert len(plan.kernels) == 1 or pins["split_k_through"] == "workspace"


@pytest.mark.parametrize("store", ["tma", "staged", "direct"])
@pytest.mark.parametrize("swap", [False, True])
def test_float32_output(store, swap, device):
    check(
        lambda a, b: hs.matmul(a, b, dtype=hs.float32),
        operands(200, 136, 72),
        device,
        store=store,
        swap=swap,
        split_k=1,
    )


def test_the_product_itself_can_be_one_of_the_outputs(device):
    check(lambda a, b: (y := a @ b, y * y), operands(200, 136, 328), device, split_k=1)


def test_columns_past_the_end_of_a_view_are_left_alone(device):
    a, b = operands(72, 233, 64)
    buffer = np.full((72, 256), 7, a.dtype)
    hs.jit(product, device=device)(a, b, out=buffer[:, :233])
    np.testing.assert_array_equal(
        buffer[:, :233], (a.astype(np.float64) @ b.astype(np.float64)).astype(a.dtype)
    )
    assert (buffer[:, 233:] == 7).all()


@pytest.mark.parametrize("pins", [{"split_k": 1}, {"split_k": 2}], ids=str)
def test_a_residual_is_updated_in_place(pins, device):
    a, b = operands(200, 136, 136)
    residual = integers((200, 136))
    expected = (a.astype(np.float64) @ b.astype(np.float64) + residual.astype(np.float64)).astype(a.dtype)
    hs.jit(biased, schedule=hs.MatmulParams(**pins), device=device)(a, b, residual, out=residual)
    np.testing.assert_array_equal(residual, expected)


@pytest.mark.parametrize(
    "pins",
    [
        {"split_k": 1},
        {"split_k": 1, "swap": True},
        {"split_k": 2, "split_k_through": "cluster"},
        {"split_k": 2, "split_k_through": "workspace"},
    ],
    ids=str,
)
def test_swiglu_with_two_weights_shares_its_input(pins, device):
    def swiglu(x, gate, up):
        return hs.silu(x @ gate.T) * (x @ up.T)

    inputs = integers((72, 264)), integers((136, 264)), integers((136, 264), seed=1)
    assert params_of(check(swiglu, inputs, device, tolerance=2**-7, **pins))


def test_swiglu_with_one_packed_weight_is_one_kernel(device):
    def swiglu(x, w):
        gate, up = hs.split(x @ w.T, 2, axis=-1)
        return hs.silu(gate) * up

    plan = check(swiglu, (integers((72, 136)), integers((272, 136))), device, tolerance=2**-7, split_k=1)
    assert len(plan.kernels) == 1


def test_projections_of_equal_width_are_one_kernel(device):
    inputs = integers((72, 136)), *(integers((136, 136), seed=seed) for seed in range(3))
    plan = check(lambda x, q, k, v: (x @ q.T, x @ k.T, x @ v.T), inputs, device, split_k=1)
    assert len(plan.kernels) == 1


def swiglu_gradients(dh, gate, up):
    sigmoid = hs.sigmoid(gate)
    return dh * up * sigmoid * (1 + gate * (1 - sigmoid)), dh * gate * sigmoid


@pytest.mark.parametrize(("m", "n", "k"), [(4096, 14336, 4096), (1000, 8960, 1536)])
@pytest.mark.parametrize("recomputes", [False, True])
def test_swiglus_gradients_spill_nothing(m, n, k, recomputes):
    x, w, h = (hs.Spec(shape, hs.bfloat16) for shape in ((m, k), (k, n), (m, n)))
    if recomputes:
        plan = hs.jit(lambda x, g, u, dh: swiglu_gradients(dh, x @ g, x @ u)).lower(x, w, w, h)
    else:
        plan = hs.jit(lambda dy, w, gate, up: swiglu_gradients(dy @ w, gate, up)).lower(x, w, h, h)
    assert [kernel.spill_bytes for kernel in plan.kernels] == [0]


def test_a_long_epilogue_of_fixed_sizes_spills_nothing(device):
    inputs = *operands(168, 136, 768), integers((136,))
    f = hs.Fusion()
    x, w, bias = (f.input(name, array.shape, hs.bfloat16) for name, array in zip("xwb", inputs, strict=True))
    f.output(hs.gelu((x @ w + bias).astype(hs.bfloat16)))
    s = hs.Schedule(f, *inputs)
    hs.auto_schedule(s, hs.MatmulParams(tile=(168, 128, 64), pingpong=True, swap=True, store="tma"))
    program = hs.compile(s, device=device)
    assert [kernel.spill_bytes for kernel in program.lower(*inputs).kernels] == [0]
    plain = hs.compile(f, schedule=hs.MatmulParams(tile=(64, 64, 64), split_k=1), device=device)
    assert (program(*inputs) == plain(*inputs)).all()


@pytest.mark.parametrize("width", [168, 192])
def test_a_long_epilogue_is_right_in_narrow_pieces(width, device):
    inputs = *operands(200, 136, 72), integers((200, 136)), integers((200, 136), seed=1)
    pins = {"tile": (width, 128, 64), "pingpong": True, "epilogue_load": "tma"}
    check(lambda dy, w, gate, up: swiglu_gradients(dy @ w, gate, up), inputs, device, tolerance=2**-7, **pins)
