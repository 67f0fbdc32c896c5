import copy
from importlib import metadata

import pytest

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

import hopsack.torch  # noqa: E402
from tests.support.reports import left  # noqa: E402


def relative_error(found, wanted):
    return ((found.double() - wanted.double()).norm() / wanted.double().norm()).item()


def mlp(place, width=16):
    return nn.Sequential(nn.Linear(width, 32), nn.GELU(), nn.Linear(32, 8)).to(place)


CASES = {
    "arithmetic": lambda x, y: (torch.add(x, y, alpha=2) / (1 - y.abs().clamp(max=0.5)) - x**3).tanh(),
    "promotion": lambda x, y: (x.bfloat16() * y.sum().double(), (x * 4).int() / 2, x.int() > 0.5),
    "masks": lambda x, y: torch.where((x > 0) & ~(y > 1), x, 0.5).masked_fill(y < -1, -2.0).tril(1),
    "shifts": lambda x, y: (
        (x * 99).int() << 3,
        x.long() >> 1,
        x.int() << (y * 30).int(),
        x.int() >> (y * 30).int(),
    ),
    "reductions": lambda x, y: (x.std(1), x.amax(1), x.argmax(1), (y > 0).sum(1), y.mean(1, keepdim=True)),
    "norms": lambda x, y: F.layer_norm(x, (8,), y[0], y[1]).softmax(-1) + F.rms_norm(x, (8,), y[2]),
    "views": lambda x, y: torch.cat([(x + 1).split(3, 1)[2], (y * 2)[:, None, 1::2].squeeze(1)], 1).t(),
    "strides": lambda x, y: ((x.t() * 2).t().view(-1), x.t() + 1),
    "batches": lambda x, y: (x.view(2, 1, 3, 8) @ y.view(1, 2, 3, 8).mT).relu(),
}


@pytest.mark.parametrize("name", CASES)
def test_fusions_give_eager_values_types_and_strides(name, compiled, place):
    x, y = torch.randn(2, 6, 8, device=place)
    function, report = compiled(CASES[name])
    torch.testing.assert_close(function(x, y), CASES[name](x, y), check_stride=True)
    assert report.entries
    assert not left(report)


CORNERS = {
    "roots": lambda x: (x**0.5, x**-0.5),
    "norms of one element": lambda x: (x * 1e25)[..., None].norm(dim=2),
    "no product": lambda x: torch.addmm(x, x, x, alpha=0),
    "lazy negation": lambda x: torch.complex(x, x).conj().imag + 1,
}


@pytest.mark.parametrize("name", CORNERS)
def test_corner_cases_follow_eager(name, compiled):
    x = torch.tensor([[-torch.inf, 4], [1, 2]])
    torch.testing.assert_close(compiled(CORNERS[name])[0](x), CORNERS[name](x), equal_nan=True)


def test_constants_take_the_default_type(compiled, place):
    x = torch.zeros(2, dtype=torch.float64, device=place)
    torch.set_default_dtype(torch.float64)
    try:
        assert compiled(lambda x: x + torch.full((2,), 0.1, device=place))[0](x).tolist() == [0.1, 0.1]
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_result_that_is_not_row_major_can_be_changed_in_place(compiled, place):
    x = torch.ones(3, 4, device=place, requires_grad=True)
    compiled(lambda x: x.t() * 2)[0](x).mul_(3).sum().backward()
    assert (x.grad == 6).all()


def test_the_report_says_what_stayed_with_pytorch_and_why(compiled, place):
    def function(x):
        return (x.exp().cumprod(0) * 2).div(3, rounding_mode="floor")

    x = torch.randn(8, device=place)
    ours, report = compiled(function)
    torch.testing.assert_close(ours(x), function(x))
    assert str(report).splitlines()[1:] == [
        "  fusion 0: aten.exp",
        "  PyTorch (no translation): aten.cumprod",
        "  fusion 1: aten.mul",
        "  PyTorch (it rounds a quotient, and not one of integers by a constant): aten.div",
    ]


def test_sizes_that_depend_on_data_stay_with_pytorch(compiled, place):
    def function(x):
        return (x[x > 0] * 2).sum() + x

    x = torch.randn(9, device=place)
    ours, report = compiled(function)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        torch.testing.assert_close(ours(x), function(x))
    assert "PyTorch (a size depends on data): aten.index, aten.mul, aten.sum" in str(report)


def test_mutated_inputs_and_returned_views_behave_as_in_eager(compiled, place):
    def function(x):
        y = x.mul_(2) + 1
        return y, y[1:]

    x = torch.ones(4, device=place)
    y, tail = compiled(function)[0](x)
    tail.zero_()
    assert (x.tolist(), y.tolist()) == ([2] * 4, [3, 0, 0, 0])


def test_one_graph_serves_dynamic_shapes_forwards_and_backwards(compiled, place):
    model = mlp(place)
    ours, report = compiled(model, dynamic=True)
    for shape in (2, 5, 16), (3, 7, 16):
        x = torch.randn(shape, device=place, requires_grad=True)
        found, wanted = (
            torch.autograd.grad(f(x).square().mean(), [x, model[0].weight]) for f in (ours, model)
        )
        torch.testing.assert_close(found, wanted)
    assert len({entry.graph for entry in report.entries}) == 2
    assert not left(report)


def test_autocast_runs_products_in_bfloat16(compiled, place):
    model, x = mlp(place), torch.randn(2, 8, 16, device=place)
    ours, report = compiled(model)
    with torch.autocast(place, torch.bfloat16):
        found, wanted = ours(x), model(x)
    assert found.dtype == torch.bfloat16
    assert relative_error(found, wanted) < 2**-7
    gradients = [torch.autograd.grad(y.float().square().sum(), model[0].weight)[0] for y in (found, wanted)]
    assert gradients[0].dtype == torch.float32
    assert relative_error(*gradients) < 2**-7
    assert not left(report)


def test_a_float32_island_keeps_its_gradient_when_backward_autocast_is_off(compiled, place):
    def function(x, w):
        with torch.autocast(place, enabled=False):
            return x @ w

    def gradient(function):
        x, w = torch.ones(8, 8, device=place, requires_grad=True), torch.full((8, 8), 1e4, device=place)
        with torch.autocast(place, torch.float16):
            y = function(x, w)
        return torch.autograd.grad(y.sum(), x)[0]

    assert (gradient(function) == 8e4).all()
    assert gradient(compiled(function)[0]).isinf().all()  # PyTorch's default, which the manual warns of
    torch._dynamo.reset()
    with torch._functorch.config.patch(backward_pass_autocast="off"):
        assert (gradient(compiled(function)[0]) == 8e4).all()


class Transformer(nn.Module):
    def __init__(self, words=16, width=16):
        super().__init__()
        self.embedding, self.head = nn.Embedding(words, width), nn.Linear(width, words)
        self.norm, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, tokens):
        x = self.embedding(tokens[:, :-1])
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (6, -1)).transpose(1, 2).chunk(3, 1)
        x = x + F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        x = x + self.down(F.gelu(self.up(x)))
        return F.cross_entropy(self.head(x).flatten(0, 1), tokens[:, 1:].flatten())


def test_fifty_training_steps_follow_eager_loss(compiled, place):
    model, tokens = Transformer().to(place), torch.randint(16, (2, 9), device=place)
    ours, report = compiled(copy.deepcopy(model))

    def losses(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(50):
            optimizer.zero_grad()
            loss = model(tokens)
            loss.backward()
            optimizer.step()
            yield loss.item()

    wanted = list(losses(model))
    assert wanted[-1] < wanted[0] / 2
    assert list(losses(ours)) == pytest.approx(wanted, rel=1e-4)
    assert all("attention" in operation for operation in left(report))


@pytest.mark.gpu
def test_a_compiled_model_replays_in_a_cuda_graph():
    model, x = mlp("cuda"), torch.randn(64, 16, device="cuda")
    ours, graph = torch.compile(model, backend=hopsack.torch.backend), torch.cuda.CUDAGraph()
    with torch.no_grad():
        ours(x)
        with torch.cuda.graph(graph):
            y = ours(x)
        x.normal_()
        graph.replay()
        torch.testing.assert_close(y, model(x))


def test_an_installed_package_registers_the_backend_by_name():
    if not any(metadata.distributions(name="hopsack")):
        pytest.skip("Hopsack is not installed")
    assert torch._dynamo.lookup_backend("hopsack") is hopsack.torch.backend


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"mode": "fast"}, "mode is 'fast'; expected one of default, reduce-overhead, max-autotune"),
        ({"options": {"fast": True}}, "option 'fast'; expected one of device, debug, tune, report"),
        ({"options": {"report": True}}, "report is True; expected a hopsack.torch.Report"),
    ],
)
def test_bad_options_are_refused(keywords, message):
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=message):
        torch.compile(lambda x: x + 1, backend=hopsack.torch.backend, **keywords)(torch.ones(2))
