"""Results have the traced strides, also on the axes where a stride moves no element."""

import itertools

import pytest

torch = pytest.importorskip("torch")

pytestmark = pytest.mark.usefixtures("traced_strides")


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_convolution_sees_that_one_channel_is_last(dynamic, compiled, place):
    def pixels(image, w):
        return torch.conv2d(image * 2, w).permute(0, 2, 3, 1).reshape(-1, 4)

    (ours, _), w = compiled(pixels, dynamic=dynamic), torch.randint(4, (4, 1, 3, 3), device=place).float()
    for size in 5, 7:
        grey = torch.randint(4, (2, size, size, 1), device=place).float().permute(0, 3, 1, 2)
        assert torch.equal(ours(grey, w), pixels(grey, w))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("shape", [(2, 1, 3), (1, 1, 3), (2, 0, 3)])
def test_every_order_of_the_axes_is_kept(shape, dynamic, compiled, place):
    def function(*tensors):
        return [x.clone() for x in tensors]

    ours, report = compiled(function, dynamic=dynamic)
    for more in 0, 2:
        sizes = [size + more if size > 1 else size for size in shape]
        orders = itertools.permutations(range(3))
        tensors = [torch.empty_permuted(sizes, order, device=place).normal_() for order in orders]
        for found, wanted in zip(ours(*tensors), function(*tensors), strict=True):
            assert torch.equal(found, wanted)
            assert found.stride() == wanted.stride()
    assert report.entries and all(entry.fusion is not None for entry in report.entries)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_copy_keeps_a_stride_that_its_sizes_do_not_explain(dynamic, compiled, place):
    def function(x):
        return x[:1, -1:].clone()

    ours, _ = compiled(function, dynamic=dynamic)
    for shape in (2, 5, 3), (4, 7, 6):
        x = torch.randn(shape, device=place)
        assert torch.equal(ours(x), function(x))
        assert ours(x).stride() == function(x).stride()


def test_a_dynamic_size_may_start_at_one(compiled, place):
    def function(x):
        return x[::4].t().clone(), x.t()[:, ::4] * 2

    ours, _ = compiled(function, dynamic=True)
    for rows in 3, 9:
        x = torch.randn(rows, 5, device=place)
        torch.testing.assert_close(ours(x), function(x))
