import os

import pytest

torch = pytest.importorskip("torch")

from benchmarks import llama  # noqa: E402

PRODUCTS = {"aten.mm", "aten.addmm", "aten.matmul", "aten.linear"}


def fused_products(report):
    products = [entry for entry in report.entries if entry.operation in PRODUCTS]
    assert all(entry.fusion is not None for entry in products)
    return len(products)


def check_as_close_as_eager(found, eager, exact):
    """Both round to bfloat16 at their own points, so each is measured against float32."""
    assert (found.dtype, found.shape) == (eager.dtype, eager.shape)
    assert (found.float() - exact).norm() < 2 * (eager.float() - exact).norm()


@torch.no_grad()
def test_distilgpt2_gives_eager_logits_with_every_linear_layer_fused(device, place, compiled):
    transformers = pytest.importorskip("transformers")
    if device == "cuda":
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6))
    else:
        try:
            model = transformers.GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2")
        except OSError as error:
            pytest.skip(f"cannot download the weights: {error}")
        if not os.environ.get("HOPSACK_WHOLE_MODEL"):  # which keeps the simulator busy for a minute
            del model.transformer.h[1:]
            model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight[:512])
    model, prompt = model.eval().to(place), torch.tensor([[464, 3139, 286, 4881, 318]], device=place)
    exact = model(prompt, use_cache=False).logits
    ours, report = compiled(model.bfloat16())
    found, eager = (f(prompt, use_cache=False).logits for f in (ours, model))
    check_as_close_as_eager(found, eager, exact)
    assert fused_products(report) == 4 * len(model.transformer.h) + 1


@torch.no_grad()
def test_a_layer_serves_every_length_and_batch_with_one_graph(place, compiled):
    layer = llama.DecoderLayer(width=32, hidden=48, heads=4, shared_heads=2).to(place)
    ours, report = compiled(layer, dynamic=True)
    for batch, tokens in (3, 5), (2, 7):
        x, cos, sin = layer.inputs(tokens)
        x = torch.randn(batch, *x.shape[1:], device=place)
        torch.testing.assert_close(ours(x, cos, sin), layer(x, cos, sin), rtol=1e-4, atol=1e-4)
    assert len({entry.graph for entry in report.entries}) == 1
    # On a GPU, PyTorch has no attention kernel for float32 with shared heads, and uses two more products.
    has_kernel = any("attention" in entry.operation for entry in report.entries)
    assert fused_products(report) == (7 if has_kernel else 9)


@torch.no_grad()
def test_the_benchmark_layer_leaves_nothing_to_pytorch(place, compiled):
    layer = llama.DecoderLayer(width=128, hidden=192, heads=4, shared_heads=2).to(place)
    inputs = layer.inputs(16)
    exact = layer(*inputs)
    ours, report = compiled(layer.bfloat16())
    inputs = [x.bfloat16() for x in inputs]
    check_as_close_as_eager(ours(*inputs), layer(*inputs), exact)
    assert fused_products(report) == 7
    assert all(entry.fusion is not None for entry in report.entries)


@pytest.mark.parametrize(
    ("window", "options", "is_product"),
    [
        ((4, 8), {"stride": (4, 8)}, True),
        (2, {"stride": 2, "bias": False}, True),
        (4, {"stride": 2}, False),
        (3, {"stride": 3}, False),
        (4, {"stride": 4, "padding": 2}, False),
    ],
)
def test_a_convolution_whose_windows_tile_the_image_is_a_product(
    window, options, is_product, place, compiled
):
    layer = torch.nn.Conv2d(3, 16, window, **options).to(place, torch.bfloat16)
    x = torch.randint(-1, 2, (2, 3, 8, 16), device=place).bfloat16()
    for parameter in layer.parameters():
        parameter.data.random_(-2, 3)
    ours, report = compiled(layer)
    found, wanted = ours(x), layer(x)
    assert torch.equal(found, wanted) and found.stride() == wanted.stride()
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), layer.weight) for y in (found, wanted)))
    assert fused_products(report) == is_product


@pytest.mark.parametrize(
    ("channels", "filters", "last"), [(1, 8, "image"), (1, 8, "weight"), (1, 8, None), (3, 1, None)]
)
def test_a_convolution_of_patches_has_the_strides_of_eager(channels, filters, last, place, compiled):
    def convolve(image, weight):
        return torch.nn.functional.conv2d(image, weight, stride=2)

    given = [
        torch.randint(-2, 3, shape, device=place).to(
            torch.bfloat16, memory_format=torch.channels_last if name == last else torch.contiguous_format
        )
        for name, shape in (("image", (2, channels, 4, 4)), ("weight", (filters, channels, 2, 2)))
    ]
    torch.testing.assert_close(compiled(convolve)[0](*given), convolve(*given), check_stride=True)
