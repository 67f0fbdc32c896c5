"""Casts to fp8, and PyTorch's products with scales and with groups."""

import math

import pytest

torch = pytest.importorskip("torch")

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def is_all_fused(report):
    return report.entries and all(entry.fusion is not None for entry in report.entries)


def integers(*shape, place, dtype):
    return torch.randint(-3, 4, shape, device=place).to(dtype)


@pytest.mark.parametrize("source", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("cast", "is_taken"),
    [
        (lambda x: x.to(E4M3), True),
        (lambda x: x.clamp(-57344, 57344).to(E5M2), True),
        (lambda x: x.to(E5M2), False),
    ],
)
def test_a_cast_to_fp8_overflows_as_eagers_does(cast, is_taken, source, compiled, place):
    numbers = [0, 2**-10, 0.3, 17, 448, 464, 466, 480, 57344, 61440, 1e9, math.inf, math.nan]
    x = torch.tensor([numbers, [-n for n in numbers]], device=place).to(source)
    function, report = compiled(cast)
    torch.testing.assert_close(function(x).float(), cast(x).float(), rtol=0, atol=0, equal_nan=True)
    assert is_all_fused(report) == is_taken


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_every_fp8_number_is_read_exactly(dtype, compiled, place):
    x = torch.arange(256, device=place).to(torch.uint8).view(dtype)
    function, report = compiled(lambda x: x.float() * 2)
    torch.testing.assert_close(function(x), x.float() * 2, rtol=0, atol=0, equal_nan=True)
    assert is_all_fused(report)


@pytest.mark.parametrize(
    "shapes", [((), ()), ((32, 1), (1, 256)), ((32, 2), (2, 2)), ((32, 2), (2, 256))], ids=str
)
def test_a_product_takes_scales_for_tensors_rows_and_blocks(shapes, compiled, place):
    a, b = (integers(rows, 256, place=place, dtype=E4M3) for rows in (32, 256))
    scale_a, scale_b = (2.0 ** integers(*shape, place=place, dtype=torch.float32) for shape in shapes)
    if shapes[0] == (32, 2):
        if place == "cpu":  # PyTorch traces scales for blocks only on a GPU
            import hopsack as hs
            from hopsack.torch.products import PRODUCTS

            translation = PRODUCTS[torch.ops.aten._scaled_mm.default]
            function = hs.jit(lambda a, b, *scales: translation(a, b.T, *scales, precision=None))
        scale_a = scale_a.T.contiguous().T
        scale_b = scale_b.T.contiguous().T if shapes[1] == (2, 2) else scale_b
    if shapes[0] != (32, 2) or place != "cpu":
        function, _ = compiled(
            lambda a, b, *scales: torch._scaled_mm(a, b.T, *scales, out_dtype=torch.float32)
        )

    def spread(scales, shape):
        scales = scales.reshape(scales.shape or (1, 1))
        return torch.kron(
            scales.contiguous(), scales.new_ones([n // m for n, m in zip(shape, scales.shape, strict=True)])
        )

    wanted = (a.float() * spread(scale_a, a.shape)).double() @ (
        b.T.float() * spread(scale_b, b.shape)
    ).double()
    assert torch.equal(function(a, b, scale_a, scale_b).double(), wanted)


@pytest.mark.parametrize(
    "shapes", [((32, 16), (3, 16, 8)), ((8, 32), (32, 16)), ((3, 8, 16), (16, 32))], ids=str
)
def test_groups_may_cut_the_rows_the_sum_or_the_columns(shapes, compiled, place):
    a, b = (integers(*shape, place=place, dtype=torch.bfloat16) for shape in shapes)
    ends = torch.tensor([8, 8, 32], device=place, dtype=torch.int32)
    function, report = compiled(lambda *given: torch._grouped_mm(*given))
    assert torch.equal(function(a, b, ends), torch._grouped_mm(a, b, ends))
    assert is_all_fused(report)


def test_weights_that_shifts_unpack_are_never_stored(compiled, place, plans):
    def layer(x, packed, scales):
        shifts = torch.arange(0, 32, 4, device=place, dtype=torch.int32)
        weights = ((packed[..., None] >> shifts) & 15).flatten(1)
        return x @ ((weights - 8).to(x.dtype) * scales).T

    x, scales = (
        integers(4, 128, place=place, dtype=torch.bfloat16),
        torch.ones(64, 1, device=place).bfloat16(),
    )
    packed = torch.randint(-(2**31), 2**31, (64, 16), device=place, dtype=torch.int32)
    assert torch.equal(compiled(layer)[0](x, packed, scales), layer(x, packed, scales))
    assert [len(plan.kernels) for plan in plans] == [1]
