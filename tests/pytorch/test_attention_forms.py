"""Each form in which attention reaches the backend becomes one Hopsack operation, with eager's meaning."""

import math

import pytest

torch = pytest.importorskip("torch")

from torch.nn.attention import SDPBackend, sdpa_kernel  # noqa: E402
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention  # noqa: E402
from torch.nn.functional import pad  # noqa: E402
from torch.nn.functional import scaled_dot_product_attention as attend  # noqa: E402

import hopsack as hs  # noqa: E402
from hopsack.torch.partition import Partition  # noqa: E402

aten = torch.ops.aten


def arrays(place, queries=9, keys=9, heads=4, key_heads=4, size=16, dtype=torch.bfloat16):
    shapes = (2, heads, queries, size), *[(2, key_heads, keys, size)] * 2
    return [torch.randn(shape, device=place).to(dtype) for shape in shapes]


def reference(q, k, v, mask=None, **options):
    """In float64 on the host."""
    mask = mask if mask is None else mask.to("cpu", mask.dtype if mask.dtype is torch.bool else torch.float64)
    return attend(*(x.cpu().double() for x in (q, k, v)), mask, enable_gqa=True, **options)


def assert_close(found, exact):
    """The weights and the result are each rounded once to 8 bits, and the values are about 1."""
    torch.testing.assert_close(found.cpu().double(), exact, rtol=2**-7, atol=2**-6)


def operations(report):
    return [(entry.operation, entry.reason) for entry in report.entries]


ALONE = [("aten.scaled_dot_product_attention", None)]


def repeated(x, times=2):
    """As Hugging Face's models repeat the heads of keys and values."""
    batch, heads, length, size = x.shape
    return x[:, :, None].expand(batch, heads, times, length, size).reshape(batch, -1, length, size)


@pytest.fixture(params=["kernel", "maths"])
def form(request):
    """Has PyTorch trace attention as its own choice of kernel, or as products and a softmax."""
    everything = [x for x in SDPBackend.__members__.values() if x.name not in ("ERROR", "OVERRIDEABLE")]
    with sdpa_kernel(SDPBackend.MATH if request.param == "maths" else everything):
        yield


@pytest.mark.usefixtures("form")
@pytest.mark.parametrize("kind", ["none", "bools", "floats", "broadcast along keys"])
def test_a_mask_is_read_as_the_caller_passed_it(kind, compiled, place):
    q, k, v = arrays(place, 5, 11)
    seen = torch.rand(2, 1, 5, 11, device=place) < 0.6
    seen[..., 0] = True
    mask = {
        "none": None,
        "bools": seen,
        "floats": torch.randn(5, 11, device=place).bfloat16(),
        "broadcast along keys": seen[..., :1].expand(2, 1, 5, 11),
    }[kind]
    function, report = compiled(lambda *x: attend(*x, scale=0.3))
    assert_close(function(q, k, v, mask), reference(q, k, v, mask, scale=0.3))
    assert operations(report) == ALONE


@pytest.mark.usefixtures("form")
@pytest.mark.parametrize(("queries", "keys"), [(9, 9), (3, 12), (12, 3)])
def test_causal_attention_aligns_the_first_query_with_the_first_key(queries, keys, compiled, place):
    given = arrays(place, queries, keys)
    function, report = compiled(lambda *x: attend(*x, is_causal=True))
    assert_close(function(*given), reference(*given, is_causal=True))
    assert ALONE[0] in operations(report)


@pytest.mark.usefixtures("form")
@pytest.mark.parametrize("key_heads", [1, 2])
@pytest.mark.parametrize("is_repeated", [False, True])
def test_shared_heads_are_not_copied(key_heads, is_repeated, compiled, place):
    def shared(q, k, v):
        if is_repeated:
            return attend(q, repeated(k, 4 // key_heads), repeated(v, 4 // key_heads))
        return attend(q, k, v, enable_gqa=True)

    given = arrays(place, key_heads=key_heads)
    function, report = compiled(shared)
    assert_close(function(*given), reference(*given))
    assert operations(report) == ALONE


@pytest.mark.parametrize("change", [lambda x: x.repeat(1, 2, 1, 1), lambda x: torch.cat([x, x * 2], 1)])
def test_heads_that_are_not_repeated_as_neighbours_keep_their_order(change, compiled, place):
    def tiled(x):
        return x[:, None].expand(2, 2, 2, 9, 16).reshape(2, 4, 9, 16)

    q, k, v = arrays(place, key_heads=2)
    function, _ = compiled(lambda q, k, v: attend(q, tiled(k), tiled(v)) + attend(q, repeated(k), change(v)))
    wanted = reference(q, tiled(k), tiled(v)) + reference(q, repeated(k), change(v))
    torch.testing.assert_close(function(q, k, v).cpu().double(), wanted, rtol=2**-6, atol=2**-5)


def as_floats(mask, hidden=-math.inf):
    return torch.where(mask, 0.0, torch.scalar_tensor(hidden, dtype=torch.bfloat16, device=mask.device))


GPU_KERNELS = {
    "cudnn": lambda q, k, v, mask: aten._scaled_dot_product_cudnn_attention(
        q, k, v, as_floats(mask, -65504.0), False
    ),
    "efficient": lambda q, k, v, mask: aten._scaled_dot_product_efficient_attention(
        q, k, v, pad(as_floats(mask), (0, 7))[..., :9].expand(2, 4, 9, 9), False
    ),
    "flash": lambda q, k, v, mask: aten._scaled_dot_product_flash_attention(q, k, v, is_causal=True),
}


@pytest.mark.parametrize("name", GPU_KERNELS)
def test_the_calls_of_a_gpus_kernels_are_taken(name, compiled, place):
    given, mask = arrays(place), torch.ones(2, 1, 9, 9, dtype=torch.bool, device=place).tril()
    function, report = compiled(lambda *x: GPU_KERNELS[name](*x)[0])
    assert_close(function(*given, mask), reference(*given, mask))
    assert operations(report) == ALONE


def test_a_row_that_a_large_number_hides_is_still_weighed(compiled, place):
    given, seen = arrays(place), torch.ones(9, 9, dtype=torch.bool, device=place).triu(1)
    function, _ = compiled(lambda q, k, v, seen: attend(q, k, v, as_floats(seen, -1e9)))
    assert_close(function(*given, seen)[:, :, -1], given[2].cpu().double().mean(2))


def test_one_graph_serves_every_length_of_a_cache(compiled, place):
    def step(q, k, v):
        seen = torch.arange(k.shape[2], device=place) <= torch.arange(q.shape[2], device=place)[:, None] + 2
        return attend(q, repeated(k), repeated(v), seen).transpose(1, 2).flatten(2)

    function, report = compiled(step, dynamic=True)
    for queries, keys in (4, 7), (5, 20):
        q, k, v = arrays(place, queries, keys, heads=6, key_heads=3)
        seen = torch.ones(queries, keys, dtype=torch.bool).tril(2)
        assert_close(function(q, k, v), reference(q, k, v, seen).transpose(1, 2).flatten(2))
    assert {(entry.graph, entry.fusion) for entry in report.entries} == {(report.entries[0].graph, 0)}, report


def test_an_attention_that_a_fusion_refuses_after_all_has_the_traced_strides(compiled, place, monkeypatch):
    def refuse(*args):
        raise hs.DefinitionError("refused")

    monkeypatch.setattr(Partition, "_program", refuse)
    given = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in arrays(place)]
    with sdpa_kernel(SDPBackend.MATH):
        function, report = compiled(lambda *x: attend(*x).view(-1))
        function(*given)
    assert operations(report) == [("aten.scaled_dot_product_attention", "refused")]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"dtype": torch.float32}, "Hopsack would store the scores of torch.float32"),
        ({"size": 264}, "Hopsack would store the scores of heads over 256"),
    ],
)
def test_the_report_says_why_attention_stays_with_pytorch(options, reason, compiled, place):
    given = arrays(place, **options)
    function, report = compiled(lambda *x: attend(*x))
    assert_close(function(*given), reference(*given))
    assert [found for _, found in operations(report)] == [reason]


def test_attention_that_the_caller_widens_stays_in_float32(compiled, place):
    with sdpa_kernel(SDPBackend.MATH):
        function, report = compiled(lambda *given: attend(*(x.float() for x in given)).bfloat16())
        function(*arrays(place))
    assert ("aten._safe_softmax", None) in operations(report)


CONSTANT_MASKS = {
    "causal": (lambda at: at <= at[:, None], True),
    "causal floats": (lambda at: as_floats(at <= at[:, None], torch.finfo(torch.bfloat16).min), True),
    "open": (lambda at: (at >= 0)[:, None].expand(9, 9), True),
    "one key more": (lambda at: at <= at[:, None] + 1, False),
    "a window": (lambda at: (at <= at[:, None]) & (at > at[:, None] - 3), False),
    "a bias": (lambda at: as_floats(at <= at[:, None]) + (at / 8).bfloat16(), False),
    "a small penalty": (lambda at: as_floats(at <= at[:, None], -2.0), False),
}


@pytest.mark.parametrize("name", CONSTANT_MASKS)
@pytest.mark.parametrize("trains", [False, True])
def test_a_constant_mask_is_dropped_if_it_is_causal_or_open(name, trains, compiled, place):
    make, is_dropped = CONSTANT_MASKS[name]

    def masked(*given):
        return attend(*given, make(torch.arange(9, device=place)))

    given = [x.requires_grad_(trains) for x in arrays(place)]
    function, report = compiled(masked)
    found, exact = function(*given), reference(*given, make(torch.arange(9)))
    assert_close(found, exact)
    assert all("attention" in operation for operation, _ in operations(report)) == is_dropped
    if trains:
        ours, wanted = (torch.autograd.grad(y.square().sum(), given) for y in (found, exact))
        assert all((a - b).norm() < 2**-5 * b.norm() for a, b in zip(ours, wanted, strict=True))
        reasons = [reason for operation, reason in operations(report) if "attention" in operation]
        assert reasons == [
            "PyTorch's backward kernel needs its results",
            "PyTorch's backward kernel is faster",
        ]


def test_a_random_mask_is_drawn_in_each_call(compiled, place):
    given = arrays(place)
    function, _ = compiled(lambda *x: attend(*x, torch.rand(9, 9, device=place) < 0.7))
    assert not torch.equal(function(*given), function(*given))


def test_flex_attention_takes_its_score_and_mask_functions(compiled, place):
    slopes, document = torch.rand(4, device=place), torch.arange(20, device=place) // 7

    def score(s, b, h, m, n):
        return 30 * torch.tanh(s / 30) + slopes[h] * (n - m)

    def mask(b, h, m, n):
        return (n <= m) & (document[m] == document[n])

    blocks = create_block_mask(mask, None, None, 20, 20, device=place)
    q, k, v = arrays(place, 20, 20, key_heads=2)
    function, report = compiled(lambda *x: flex_attention(*x, score, blocks, enable_gqa=True))
    at, heads = torch.arange(20, device=place), torch.arange(4, device=place)[:, None, None]
    scores = score(q.double() @ repeated(k).double().mT / 4, 0, heads, at[:, None], at)
    weights = scores.masked_fill(~mask(0, 0, at[:, None], at), -math.inf).softmax(-1)
    assert_close(function(q, k, v), (weights @ repeated(v).double()).cpu())
    assert operations(report) == [("flex_attention", None)]


def test_flex_attention_gives_its_log_sum_exp(compiled, place):
    q, k, v = arrays(place)
    function, report = compiled(lambda *x: flex_attention(*x, return_aux=AuxRequest(lse=True))[1].lse)
    torch.testing.assert_close(function(q, k, v), (q.double() @ k.double().mT / 4).logsumexp(-1).float())
    assert ("flex_attention", None) in operations(report)


def test_a_score_function_that_hopsack_lacks_stays_with_pytorch(compiled, place):
    def scored(*given):
        return flex_attention(*given, lambda s, b, h, m, n: torch.lgamma(s.abs() + 1))

    given = arrays(place)
    function, report = compiled(scored)
    torch.testing.assert_close(function(*given), scored(*given))
    assert ("flex_attention", "its function uses aten.lgamma.default") in operations(report)
