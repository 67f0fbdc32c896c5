"""What stays with PyTorch is done once, unless a caller could tell."""

from collections import Counter

import pytest

torch = pytest.importorskip("torch")

from torch.nn.functional import pad  # noqa: E402


def operations_of(function, *args):
    function(*args)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function(*args)
    return Counter(event.name for event in profile.events())


def test_layers_share_a_padded_mask(compiled, place):
    def layers(x, mask):
        for _ in range(3):
            x = (x + pad(mask, (0, 2)).real).cumprod(0)
        return x

    x, mask = torch.randn(4, 8, device=place), torch.randn(4, 6, device=place, dtype=torch.complex64)
    function, _ = compiled(layers)
    torch.testing.assert_close(function(x, mask), layers(x, mask))
    assert operations_of(function, x, mask)["aten::constant_pad_nd"] == 1


def ones(count, place):
    """Of a type that stays with PyTorch."""
    return torch.ones(count, device=place, dtype=torch.complex64)


def test_results_do_not_share_memory(compiled, place):
    function, _ = compiled(lambda x: (pad(x, (0, 1)), pad(x, (0, 1))[1:], pad(x, (0, 1)).diag_embed()))
    first, second, _ = function(ones(3, place))
    first.zero_()
    assert second.tolist() == [1, 1, 0]


def test_numbers_that_only_compare_equal_are_told_apart(compiled, place):
    function, _ = compiled(lambda x: 1 / pad(x, (0, 1), value=0.0).real > 1 / pad(x, (0, 1), value=-0.0).real)
    assert function(ones(1, place)).tolist() == [False, True]


def test_random_numbers_are_drawn_each_time(compiled, place):
    function, _ = compiled(lambda x: torch.randn_like(x) - torch.randn_like(x))
    assert function(torch.ones(8, device=place)).any()
