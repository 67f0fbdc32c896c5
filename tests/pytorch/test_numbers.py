"""A number means the same as a constant of the graph and once it has changed, and what it means in eager."""

import pytest

torch = pytest.importorskip("torch")


def check(function, x, numbers, compiled, **tolerances):
    """Gives the report of the graphs in which the number changes."""
    changing, report = compiled(function)
    found = [changing(x, number) for number in (*numbers, numbers[0])]
    assert len({entry.graph for entry in report.entries}) > 1
    torch.testing.assert_close(found[-1], found[0], rtol=0, atol=0, equal_nan=True)
    for number, results in zip(numbers, found, strict=False):
        torch.testing.assert_close(results, function(x, number), equal_nan=True, **tolerances)
    return report


def left(report):
    """What PyTorch runs, apart from converting a float on the host."""
    on_host = ("on cpu", "made of constants")
    return {x.operation for x in report.entries if x.fusion is None and x.reason not in on_host}


def arithmetic(x, n):
    return x + n, x - n, x * n, x / n, torch.sub(n, x), torch.mul(n, x)


def comparisons(x, n):
    return x == n, x != n, x < n, x <= n, x > n, x >= n


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32])
def test_an_int_wraps_when_it_leaves_the_range_of_the_tensor(dtype, compiled, place):
    def function(x, n):
        return *arithmetic(x, n), *comparisons(x, n), n - x, x & n, x | n, x ^ n, torch.add(x, n, alpha=3)

    x = torch.tensor([0, 44, 120], dtype=dtype, device=place)
    assert not left(check(function, x, (300, 7, -5, 2**32 + 44), compiled))


@pytest.mark.parametrize("shape", [(), (1,)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.int32])
def test_a_float_is_rounded_as_eager_rounds_it(dtype, shape, compiled, place):
    def function(x, n):
        return *arithmetic(x, n), *comparisons(x, n)

    x = torch.ones(shape, dtype=dtype, device=place)
    numbers = (1 + 1e-9, 0.999, 0.9999, 7e4, 1 + 2**-8 + 1e-12)  # the last rounds otherwise in two steps
    report = check(function, x, numbers, compiled)
    assert len({entry.graph for entry in report.entries}) == 2
    assert not left(report)


def test_a_float16_can_be_scaled_by_more_than_it_holds(compiled, place):
    x = torch.tensor([0.01, 0.5], device=place).half()
    check(lambda x, n: (x * n, x / n, x.div(n, rounding_mode=None)), x, (7e4, 1e5), compiled)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_float_that_is_worked_out_from_an_int_is_rounded_as_eager_rounds_it(dtype, compiled, place):
    def function(x, n):
        return *arithmetic(x, n / 1000), *comparisons(x, n / 1000), x ** (n / 1000), x.clamp(max=n / 1000)

    x = torch.tensor([1, 0.5, 3, -torch.inf], dtype=dtype, device=place)
    check(function, x, (500, 999, 3000, -500), compiled)


def test_alpha_survives_a_float_that_changes(compiled, place):
    def function(x, n):
        return torch.add(x, n, alpha=2), torch.sub(n, x, alpha=3), torch.add(n, x, alpha=n), x.sub(x, alpha=n)

    check(function, torch.arange(3.0, device=place), (0.25, 0.5, 1.5), compiled)


def test_a_bool_may_change(compiled, place):
    def function(x, n):
        return x * (n > 3), (x > 1) & (n > 3), (x > 1) + (n > 3), (x > 1) == (n > 3)

    check(function, torch.arange(3, device=place), (5, 7, 2), compiled)


def test_a_factor_of_a_product_may_become_zero(compiled, place):
    def function(x, n):
        return torch.addmm(x, x, x, alpha=n) + 1, torch.addmm(x / 0, x, x, beta=n)

    check(function, torch.eye(2, device=place), (2, 3, 0), compiled)


CHECKED = {
    "clamp": (lambda x, n: x.clamp(max=n), 300),
    "masked_fill": (lambda x, n: x.masked_fill(x > 1, n), 300),
    "alpha": (lambda x, n: torch.add(x, x, alpha=n), 300),
    "power": (lambda x, n: x**n, -2),
}


@pytest.mark.parametrize("name", CHECKED)
def test_an_int_that_eager_refuses_is_refused(name, compiled, place):
    (function, refused), x = CHECKED[name], torch.tensor([0, 2, 100], dtype=torch.int8, device=place)
    ours, _ = compiled(function)
    for number in 5, 7:
        assert torch.equal(ours(x, number), function(x, number))
    for either in function, ours:
        with pytest.raises(RuntimeError, match=r"without overflow|negative integer powers"):
            either(x, refused)
