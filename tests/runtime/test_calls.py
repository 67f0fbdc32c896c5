"""Calls on host arrays, good and bad, on both devices."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import hopsack as hs

X = np.arange(48, dtype=np.float32).reshape(6, 8)
B = np.arange(8, dtype=np.float32)


def affine(device):
    f = hs.Fusion(name="affine")
    x, b = f.input("x", ("M", 8), hs.float32), f.input("b", (8,), hs.float32)
    f.output((x * f.scalar("scale", hs.float32) + b).named("y"))
    return hs.compile(f, device=device)


def sum_and_difference(device):
    f = hs.Fusion()
    a, b = f.input("a", ("N",), hs.float32), f.input("b", ("N",), hs.float32)
    f.output((a + b).named("total"))
    f.output((a - b).named("gap"))
    return hs.compile(f, device=device)


@pytest.mark.parametrize(
    "args, options, message",
    [
        ((X, B), {}, "Got 2 arguments; expected 3: x, b, scale"),
        ((X, B), {"scale": 2.0}, "Got the keyword scale; inputs go by position"),
        ((X.astype(np.float64), B, 2.0), {}, "x has type float64; the fusion expects float32"),
        ((X[0], B, 2.0), {}, r"x has shape \(8,\); the fusion expects rank 2"),
        ((X[:, :7], B, 2.0), {}, "Axis 1 of x has size 7; expected 8"),
        ((X, 1.0, 2.0), {}, "b is of type float; expected a NumPy"),
        ((X, hs.Spec((8,), hs.float32), 2.0), {}, "b is of type Spec; expected a NumPy"),
        ((X, B, B), {}, "scale is an array; expected a number of type float32"),
        ((X, B, 1j), {}, "scale is 1j; its type is float32, so expected a real number"),
        ((X, B, 2.0), {"out": X[:5].copy()}, r"Axis 0 of y has size 5; expected 6 \(M, from axis 0 of x\)"),
        ((X, B, 2.0), {"out": X.astype(np.int32)}, "y has type int32; the fusion expects float32"),
        ((X, B, 2.0), {"out": (None, None)}, "out has 2 entries; expected 1"),
        ((X, B, 2.0), {"out": 3}, "out is of type int"),
        ((X, B, 2.0), {"out": np.broadcast_to(B, (6, 8))}, "out for y is read-only"),
        ((X, B, 2.0), {"out": as_strided(X.copy(), (6, 8), (0, 4))}, "out for y overlaps itself"),
        (
            (X, B, 2.0),
            {"out": as_strided(X.copy(), (6, 8), (28, 4))},
            r"overlaps itself, .* strides \(7, 1\)",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_call_is_refused_and_the_next_good_one_works(device, args, options, message):
    program, out = affine(device), np.full((6, 8), 7, np.float32)
    with pytest.raises(hs.LaunchError, match=message) as caught:
        program(*args, **{"out": out, **options})
    assert f"in program affine\n  at {__file__}:" in str(caught.value)
    np.testing.assert_array_equal(out, 7)
    np.testing.assert_array_equal(program(X, B, 2), X * 2 + B)


@pytest.mark.parametrize(
    "dtype, value, message",
    [
        (hs.int8, 128, "an integer from -128 to 127"),
        (hs.int32, 1.5, "an integer"),
        (hs.bool, 1, "True or False"),
    ],
)
def test_a_scalar_that_its_type_cannot_hold_is_refused(device, dtype, value, message):
    f = hs.Fusion()
    f.output(f.input("x", (8,), hs.float32) * f.scalar("s", dtype))
    with pytest.raises(hs.LaunchError, match=f"s is {value}; its type is {dtype}, so expected {message}"):
        hs.compile(f, device=device)(B, value)


def test_named_sizes_must_agree(device):
    with pytest.raises(hs.LaunchError, match=r"Axis 0 of b has size 7; expected 8 \(N, from axis 0 of a\)"):
        sum_and_difference(device)(B, B[:7])


def test_what_the_maths_requires_of_sizes_is_checked():
    f = hs.Fusion()
    f.output(hs.reshape(f.input("x", ("N",), hs.float32), (-1, 3)) + 1)
    with pytest.raises(hs.LaunchError, match=r"This call has N = 8; expected N % 3 == 0"):
        hs.compile(f, device="sim")(B)


def test_an_input_can_be_its_own_out_but_may_not_overlap_it(device):
    program, buffer = affine(device), np.arange(56, dtype=np.float32).reshape(7, 8)
    with pytest.raises(hs.LaunchError, match=r"out for y overlaps x.*the very same array, or one apart"):
        program(buffer[:6], B, 2.0, out=buffer[1:])
    with pytest.raises(hs.LaunchError, match=r"out for y overlaps b.*expected an array apart from it"):
        program(X, buffer[0], 2.0, out=buffer[:6])
    x = buffer[:6]
    assert program(x, B, 2.0, out=x) is x
    np.testing.assert_array_equal(x, X * 2 + B)


def test_outputs_may_interleave_but_not_overlap(device):
    program, buffer = sum_and_difference(device), np.full(24, 7, np.float32)
    with pytest.raises(hs.LaunchError, match="out for gap overlaps total"):
        program(B, B, out=(buffer[:8], buffer[7:15]))
    program(B, B * 3, out=(buffer[0::3], buffer[1::3]))
    np.testing.assert_array_equal(buffer.reshape(8, 3).T, [B * 4, B * -2, [7] * 8])


def test_out_may_leave_some_outputs_to_be_new(device):
    out = np.empty(8, np.float32)
    total, gap = sum_and_difference(device)(B, B * 3, out=(None, out))
    assert gap is out
    np.testing.assert_array_equal([total, gap], [B * 4, B * -2])


def test_one_program_serves_every_layout(device):
    program, wide = affine(device), np.arange(200, dtype=np.float32)
    for x in (
        X,
        wide[1:49].reshape(6, 8),
        X[::-1],
        np.asfortranarray(X),
        np.broadcast_to(B[3], (3, 8)),
        X[:0],
    ):
        result = program(x, B, 2.0)
        np.testing.assert_array_equal(result, x * 2 + B)
        assert result.flags.c_contiguous


def test_host_tensors_of_pytorch_come_back_as_tensors(device):
    torch = pytest.importorskip("torch")
    x = torch.arange(48, dtype=torch.bfloat16).reshape(6, 8).T
    result = hs.jit(lambda x: x * 2, device=device)(x)
    assert result.dtype is torch.bfloat16
    assert torch.equal(result, x * 2)


def test_a_gradient_is_never_dropped_silently(device):
    torch = pytest.importorskip("torch")
    program, x = hs.jit(lambda x: x * 2, device=device), torch.ones(8, requires_grad=True)
    with torch.no_grad():
        assert torch.equal(program(x), x * 2)
    with pytest.raises(hs.LaunchError, match="x needs a gradient, which a bare program would drop"):
        program(x)
    saved = torch.ones(8)
    loss = (x * saved).sum()
    program(saved, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_an_unknown_device_is_refused():
    with pytest.raises(hs.LaunchError, match="""device is 'cuda:1'; expected "cuda", "sim" or None"""):
        affine("cuda:1")
