"""Stream-K gives every block equally many steps, and adds each tile's parts in a fixed order."""

import numpy as np
import pytest

import hopsack as hs
from tests.support.automatic import normal
from tests.support.matmuls import biased, check, equal, integers, operands, params_of, product
from tests.support.quantized import block_scaled, quantized

STREAM = {"split_k_through": "stream"}


@pytest.mark.parametrize(
    ("sizes", "pins"),
    [
        ((24, 72, 136), {"tile": (24, 64, 64), "split_k": 8}),
        ((130, 200, 1000), {"tile": (64, 64, 64), "split_k": 3}),
        ((520, 904, 192), {"tile": (64, 64, 64), "split_k": 2}),
        ((200, 296, 520), {"tile": (128, 128, 64), "cluster": (2, 1), "split_k": 4}),
        ((70, 75, 64), {"tile": (64, 64, 64), "split_k": 2}),
    ],
    ids=["fewer steps than blocks", "three blocks a tile", "more tiles than blocks", "multicast", "one step"],
)
def test_any_share_of_steps_and_tiles_is_exact(sizes, pins, device):
    plan = check(biased, (*operands(*sizes), integers((sizes[1],))), device, **STREAM, **pins)
    assert len(plan.kernels) == 2 and params_of(plan).split_k_through == "stream"


def test_batches_shared_operands_and_several_summed_axes(device):
    pins = STREAM | {"tile": (64, 64, 64), "split_k": 3}
    check(product, operands(70, 72, 320, "NT", batch=(3,)), device, **pins)
    (x, gate), up = operands(40, 136, 520), integers((136, 520), seed=2).T
    check(lambda x, gate, up: hs.relu(x @ gate) * (x @ up), (x, gate, up), device, **pins)
    inputs = integers((3, 70, 64)), integers((3, 70, 72))
    check(lambda a, b: hs.einsum("bsk,bsn->kn", a, b), inputs, device, **pins)


@pytest.mark.parametrize("through", ["stream", "workspace"])
def test_a_workspace_with_more_axes_than_tma_takes(through, device):
    inputs = operands(8, 64, 128, batch=(2, 2, 2))
    assert params_of(check(product, inputs, device, split_k=2, split_k_through=through)).store == "direct"


def test_products_whose_widths_are_only_assumed_equal(device):
    (x, keys), values = operands(40, 72, 320), integers((320, 72), seed=2)
    check(lambda x, keys, values: (x @ keys, x @ values), (x, keys, values), device, **STREAM)


def test_debug_does_not_scan_the_parts_that_a_tile_lacks(device):
    pins, (a, b) = hs.MatmulParams(tile=(64, 64, 64), split_k=8, **STREAM), operands(70, 72, 200)
    found = hs.jit(product, schedule=pins, debug="nan", device=device)(a, b)
    equal(found, a.astype(np.float64) @ b.astype(np.float64))


def test_quantised_products_stream_exactly(device):
    pins = STREAM | {"split_k": 3}
    check(product, operands(72, 136, 656, dtype=hs.float8_e4m3fn), device, **pins)
    check(lambda *x: hs.scaled_matmul(*x), block_scaled(72, 136, 640), device, **pins)
    inputs = integers((16, 1024)), *quantized("hopsack", 320, 1024, exact=True)[0]
    check(lambda x, *w: x @ hs.dequantize(*w, packing="hopsack").T, inputs, device, **pins)


def test_a_pinned_split_alone_never_streams_and_pingpong_is_refused():
    inputs = operands(200, 5120, 1024)
    plan = hs.jit(product, schedule=hs.MatmulParams(split_k=3)).lower(*inputs)
    assert params_of(plan).split_k_through != "stream"
    with pytest.raises(hs.ScheduleError, match="stream-K needs persistent, and no pingpong"):
        hs.jit(product, schedule=hs.MatmulParams(pingpong=True, **STREAM)).lower(*inputs)


@pytest.mark.gpu
def test_two_streams_and_a_replayed_graph_give_the_same_bits():
    torch = pytest.importorskip("torch")
    x, w = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in ((200, 5120), (5120, 5120)))
    program = hs.jit(product, schedule=hs.MatmulParams(**STREAM))
    first, results = program(x, w.T), []
    assert torch.allclose(first.float(), x.float() @ w.float().T, rtol=2**-7, atol=1e-2)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = program(x, w.T)
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    torch.cuda.synchronize()
    for stream in streams * 100:
        with torch.cuda.stream(stream):
            results.append(program(x, w.T))
        graph.replay()
        results.append(replayed.clone())
    torch.cuda.synchronize()
    assert all(torch.equal(first, result) for result in results)


@pytest.mark.parametrize("walks", [True, False])
@pytest.mark.parametrize("shape", [(7, 500), (1, 3), (40, 33), (3, 0)])
def test_it_serves_any_reduction(shape, walks, device):
    f = hs.Fusion()
    total = f.output(hs.sum(f.input("x", ("M", "N"), hs.float32), axis=1).named("total"))
    s = hs.Schedule(f)
    step, thread = s[total].split(s[total].reduce_axes[0], 32)
    partial = s[total].stream_k(step, tile=[2], blocks=5, parts=3).compute_root()
    partial.bind(partial.walk_parts()[0] if walks else partial.axes[0], "block").bind(thread, "thread")
    partial.skip(partial.reduce_axes[0])
    x = np.round(normal(*shape) * 8)
    np.testing.assert_array_equal(hs.compile(s, device=device)(x), x.sum(axis=1))
    np.testing.assert_array_equal(hs.compile(s.copy(), device=device)(x), x.sum(axis=1))
