"""Circular buffers, however they are filled, shared and cut short."""

import pytest

import hopsack as hs
from hopsack.codegen.lower import lower
from hopsack.codegen.passes import insert_sync
from hopsack.ir.kernel import statements as st
from tests.support.scheduled import Case, matmul, matmul_case, streamed

POINTWISE = Case(lambda x, b: x * b + 1, "MN MN", M=12, N=328)
MATMUL = matmul_case()
LOADS = pytest.mark.parametrize("load", [hs.tma_load, hs.cp_async, None], ids=["tma", "cp_async", "plain"])
ROLES = pytest.mark.parametrize("specialized", [False, True], ids=["one_loop", "specialized"])


@LOADS
@ROLES
def test_a_ring_ends_after_any_number_of_trips(device, load, specialized):
    s = streamed(POINTWISE.schedule(), load=load, stages=3, specialized=specialized)
    for columns in (0, 8, 128, 456):
        POINTWISE.check(s, device, N=columns)


@LOADS
@ROLES
def test_a_ring_keeps_its_count_across_the_tiles_of_a_persistent_kernel(device, load, specialized):
    s = matmul(MATMUL.schedule(), load=load, stages=3, in_flight=1, specialized=specialized)
    for depth in (0, 64, 200):
        MATMUL.check(s, device, K=depth)


@ROLES
@pytest.mark.parametrize(("stages", "in_flight"), [(1, 0), (2, 1), (6, 0), (6, 3)])
def test_a_ring_of_any_depth_is_right(device, stages, in_flight, specialized):
    s = matmul(MATMUL.schedule(), stages=stages, in_flight=in_flight, specialized=specialized)
    for depth in (64, 456):
        MATMUL.check(s, device, M=72, K=depth)


@ROLES
def test_one_ring_takes_tiles_that_load_differently(device, specialized):
    case = Case(lambda a, b, c: a * b + c, "MN MN MN", M=12, N=328)
    s = streamed(case.schedule(), load=None, specialized=specialized)
    for name, load in (("a_shared", hs.tma_load()), ("b_shared", hs.cp_async())):
        s[name].tensorize(s[name].axes, load)
    case.check(s, device)


@ROLES
@pytest.mark.parametrize("inner_specialized", [False, True], ids=["inner_loop", "inner_specialized"])
def test_a_ring_feeds_the_loop_around_another(device, specialized, inner_specialized):
    case = Case(lambda x, b: x + b, "MN N", M=28, N=328)
    s = case.schedule()
    y = s["y"]
    (mo, mi), (no, ni) = y.split(y.axes[0], 8), y.split(y.axes[1], 64)
    y.reorder(no, mo, mi, ni)
    for source, loop, moved in (("b", no, specialized), ("x", mo, inner_specialized)):
        tile = s.cache_read(source, "shared").compute_at(y, loop)
        ring = s.circular_buffer([tile.tensorize(tile.axes, hs.tma_load())], stages=3)
        if moved:
            s.warp_specialize(ring)
    for rows in (28, 3):
        case.check(s, device, M=rows)


@ROLES
@pytest.mark.parametrize("tiles", [1, 4, 5])
def test_warpgroups_that_alternate_take_any_number_of_tiles(device, tiles, specialized):
    options = {"specialized": specialized, "pingpong": True, "stmatrix": True, "tma_store": True}
    s = matmul(MATMUL.schedule(), tile=(64, 64, 64), in_flight=1, **options)
    assert lower(s).module.spec.launches[0].block >= 256
    MATMUL.check(s, device, M=64 * tiles - 8, N=72)


@ROLES
def test_a_block_past_the_edge_still_multicasts(device, specialized):
    s = matmul(MATMUL.schedule(), tile=(64, 64, 64), multicast=True, specialized=specialized)
    loads = [x for x in st.walk(lower(s).module.kernels[0].body) if isinstance(x, st.TmaLoad)]
    assert {load.tensor_map.array for load in loads if load.multicast} == {"w"}
    MATMUL.check(s, device, M=64 * 3 - 8)


@pytest.mark.parametrize("how", [True, "ldmatrix"], ids=["plain", "ldmatrix"])
@pytest.mark.parametrize("in_flight", [0, 1])
def test_wgmma_takes_a_from_registers(device, how, in_flight):
    s = matmul(MATMUL.schedule(), a_in_registers=how, in_flight=in_flight)
    body = list(st.walk(lower(s).module.kernels[0].body))
    assert all(x.a.dtype is hs.bfloat16 for x in body if isinstance(x, st.Wgmma))
    assert any(isinstance(x, st.Ldmatrix) for x in body) == (how == "ldmatrix")
    MATMUL.check(s, device)


@pytest.mark.parametrize("stages", [0, 1, 3])
def test_tma_stores_go_through_a_ring_of_their_own(device, stages):
    MATMUL.check(matmul(MATMUL.schedule(), stmatrix=True, tma_store=True, store_stages=stages), device)


def proxy_fences(s):
    body = lower(s).module.kernels[0].body
    return sum(isinstance(x, st.Fence) and x.kind == "proxy_async" for x in st.walk(body))


@ROLES
def test_a_release_is_fenced_only_if_tma_will_overwrite_what_threads_read(specialized):
    def fences(case=POINTWISE, **options):
        return proxy_fences(streamed(case.schedule(), specialized=specialized, **options))

    assert fences() == 1
    assert fences(load=hs.cp_async) == fences(load=None) == 0
    assert fences(tma_store=True) == 1, "the fence before the store serves the release too"
    assert fences(Case(lambda x: x + 1, "MN", M=12, N=64, fixed="N")) == 0, "no slot is filled twice"
    assert proxy_fences(matmul(MATMUL.schedule(), specialized=specialized)) == 0, "only wgmma reads"
    assert proxy_fences(matmul(MATMUL.schedule(), specialized=specialized, a_in_registers=True)) == 1


@pytest.mark.parametrize("feeds_the_store", [False, True])
def test_a_tma_store_may_overwrite_an_input_only_after_its_loads(feeds_the_store):
    case = Case(lambda x, w: (x + w, w * 2) if feeds_the_store else (w * 2, x + w), "MN MN", M=8, N=64)
    s = case.schedule()
    y = s["y"]
    s["z"].compute_with(y)
    (mo, mi), (no, ni) = y.split(y.axes[0], 8), y.split(y.axes[1], 64)
    row, mi = y.split(mi, 8)
    y.reorder(mo, no, row, mi, ni).bind(mo, "block")
    s.cache_write(y, "shared").compute_at(y, no)
    s.cache_read("x", "register").compute_at(y, no if feeds_the_store else row)
    y.tensorize((mi, ni), hs.tma_store())
    assert (("x", "y") in lower(s).module.spec.in_place) == feeds_the_store


def test_a_deep_nest_is_not_synchronised_twice_at_every_depth(monkeypatch):
    case = Case(lambda x: x + 1, "N", N=2**12 * 128)
    s = case.schedule()
    y = s["y"]
    rest, _ = y.split(y.axes[0], 128)
    for _ in range(12):
        rest, _ = y.split(rest, 2)
    s.cache_read("x", "shared").compute_at(y, y.loops[-2])
    visits, body = [], insert_sync._Hazards.body
    monkeypatch.setattr(insert_sync._Hazards, "body", lambda *args: visits.append(1) or body(*args))
    lower(s)
    assert 12 < len(visits) < 12 * 12 * 2
