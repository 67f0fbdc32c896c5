"""Attention of changing length avoids cuDNN, where another of PyTorch's fast kernels will do."""

from contextlib import contextmanager

import pytest

torch = pytest.importorskip("torch")

from torch.backends import cuda  # noqa: E402
from torch.nn.attention import SDPBackend, sdpa_kernel  # noqa: E402
from torch.nn.functional import scaled_dot_product_attention  # noqa: E402

import hopsack.torch  # noqa: E402
from hopsack.torch.attention import choice  # noqa: E402


def attend(q, mask=None):
    return scaled_dot_product_attention(q, q * 2, value=q, attn_mask=mask, scale=0.1)


def switches():
    return cuda.cudnn_sdp_enabled(), cuda.flash_sdp_enabled(), cuda.math_sdp_enabled()


@pytest.fixture
def seen(monkeypatch):
    """The switches under which the backend traces attention, on a host where cuDNN and flash seem to suit."""
    found = []
    monkeypatch.setattr(cuda, "can_use_cudnn_attention", lambda params: True)
    monkeypatch.setattr(cuda, "can_use_flash_attention", lambda params: cuda.flash_sdp_enabled())

    @contextmanager
    def watched(kernels):
        with sdpa_kernel(kernels):
            found.append(switches())
            yield

    monkeypatch.setattr(choice, "sdpa_kernel", watched)
    yield found
    torch._dynamo.reset()


def simulated(function, dynamic=True):
    return torch.compile(function, backend=hopsack.torch.backend, options={"device": "sim"}, dynamic=dynamic)


def test_a_changing_length_is_traced_without_cudnn_or_the_slow_path(seen):
    before, ours = switches(), simulated(attend)
    for length in 5, 7:
        q = torch.randn(2, 3, length, 8, requires_grad=True)
        found, wanted = ours(q), attend(q)
        torch.testing.assert_close(found, wanted)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), q) for y in (found, wanted)))
    assert set(seen) == {(False, True, False)}
    assert switches() == before


def test_a_fixed_length_keeps_pytorchs_choice(seen):
    simulated(attend, dynamic=False)(torch.randn(2, 3, 5, 8))
    assert not seen


def test_kernels_that_are_switched_off_stay_off(seen):
    q = torch.randn(2, 3, 5, 8)
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH]):
        torch.testing.assert_close(simulated(attend)(q), attend(q))
    assert not seen


def test_the_kernels_are_asked_about_the_types_that_autocast_gives(seen, monkeypatch):
    types = set()
    monkeypatch.setattr(cuda, "can_use_cudnn_attention", lambda params: types.add(params.query.dtype))
    with torch.autocast("cpu", torch.bfloat16):
        assert simulated(attend)(torch.randn(2, 3, 5, 8)).dtype is torch.bfloat16
    assert types == {torch.bfloat16}


def test_the_result_keeps_the_layout_that_later_views_rely_on(seen, monkeypatch):
    def heads_inside(*args, **options):
        return scaled_dot_product_attention(*args, **options).transpose(1, 2).contiguous().transpose(1, 2)

    monkeypatch.setattr(choice, "scaled_dot_product_attention", heads_inside)
    q = torch.randn(2, 3, 5, 8)
    found = choice._steered(q, q, q, order=[0, 1, 2, 3])
    assert found.is_contiguous()
    assert torch.equal(found, scaled_dot_product_attention(q, q, q))


@pytest.mark.gpu
@pytest.mark.parametrize("is_masked", [False, True])
def test_a_gpu_uses_another_fast_kernel_for_every_length(is_masked):
    torch._dynamo.reset()
    report = hopsack.torch.Report()
    ours = torch.compile(attend, backend=hopsack.torch.backend, options={"report": report}, dynamic=True)
    for length in 37, 48:
        # With a gradient, since only training leaves attention to PyTorch.
        q = torch.randn(2, 4, length, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        mask = torch.ones(length, length, dtype=torch.bool, device="cuda").tril() if is_masked else None
        torch.testing.assert_close(ours(q, mask), attend(q, mask), rtol=2e-2, atol=2e-2)
    kernels = {entry.operation for entry in report.entries if "attention" in entry.operation}
    assert kernels and all("flash" in kernel or "efficient" in kernel for kernel in kernels)
