"""Rows that are flattened for a norm or a product, and then reshaped back, cost no kernel."""

import pytest

import hopsack as hs
from tests.support.automatic import check, kernels, normal


def flattened(function):
    def wrapped(x, *others):
        y = function(hs.reshape(x, (-1, x.shape[-1])), *others)
        return hs.reshape(y, (*x.shape[:-1], -1))

    return wrapped


def half(*shape):
    return normal(*shape, dtype=hs.bfloat16)


def mlp(x, gate, up, down):
    rows = flattened(lambda h: (hs.silu(h @ gate.T) * (h @ up.T)) @ down.T)
    return x + rows(hs.rms_norm(x, eps=1e-5))


ROWS = {
    "softmax": hs.softmax,
    "layer_norm": lambda x: hs.layer_norm(x, eps=1e-5),
    "scale on the left": lambda x: 1 / hs.sum(e := hs.exp(x), axis=1, keepdims=True) * e,
    "logsumexp": lambda x: hs.logsumexp(x, axis=1, keepdims=True),
}


@pytest.mark.parametrize("name", ROWS)
@pytest.mark.parametrize("shape", [(3, 5, 72), (2, 3, 4, 33)])
def test_a_reduction_of_flattened_rows_is_one_kernel(device, name, shape):
    assert len(check(device, flattened(ROWS[name]), normal(*shape), error=1e-5).kernels) == 1


def test_rows_may_be_strided_or_read_by_something_else(device):
    check(device, flattened(hs.softmax), normal(5, 3, 40).transpose(1, 0, 2), error=1e-5)
    check(device, flattened(lambda x: hs.softmax(x) - hs.softmax(x, axis=0)), normal(3, 5, 40), error=1e-5)


def test_a_product_of_flattened_rows_keeps_its_epilogue(device):
    def layer(x, w, b):
        return x + flattened(lambda rows: hs.gelu(hs.linear(rows, w, b)))(x)

    assert len(check(device, layer, half(2, 128, 64), half(64, 64), half(64), error=2**-7).kernels) == 1


@pytest.mark.parametrize("shape", [(2, 128, 64), (1, 40, 64), (4, 1, 64)])
def test_an_mlp_of_flattened_rows_is_three_kernels(device, shape):
    w = (half(64, 64) / 8).astype(hs.bfloat16.numpy)
    assert len(check(device, mlp, half(*shape), w, w, w, error=2**-7).kernels) == 3


def test_short_runs_of_rows_need_no_copy_and_pinned_products_stay_flat():
    product = flattened(lambda x, w: (x @ w.T).named("p"))
    w, params = hs.Spec((256, 256), hs.bfloat16), hs.MatmulParams(stages=2)
    assert len(kernels(product, hs.Spec((64, 32, 256), hs.bfloat16), w)) == 1
    pinned = hs.jit(product, schedule={"p": params}).lower(hs.Spec((4, 512, 256), hs.bfloat16), w)
    assert pinned.kernels[0].params.stages == 2
