"""One test for each kind of failure that random schedules have found."""

import pytest

import hopsack as hs
from hopsack.codegen.lower import lower
from tests.support.scheduled import Case, matmul, matmul_case


def test_threads_that_load_one_element_into_registers_may_not_overwrite_it():
    def in_place(width):
        s = Case(lambda x: x * x, "N", N=300).schedule()
        outer, _ = s["y"].split(s["y"].axes[0], width)
        s.cache_read("x", "register").compute_at(s["y"].bind(outer, "block"), outer)
        return lower(s).module.spec.in_place

    assert (in_place(7), in_place(128)) == (set(), {("x", "y")})


@pytest.mark.parametrize(("level", "allowed"), [(0, False), (1, True)], ids=["outside", "inside"])
def test_warpgroups_that_alternate_may_overwrite_only_what_they_load_in_turn(level, allowed):
    s = Case(lambda x: x * x, "MN", fixed="N", M=8, N=24).schedule()
    y = s["y"]
    y.alternate(y.split(y.axes[1], 2)[0])
    s.cache_read("x", "shared").compute_at(y, y.loops[level])
    assert bool(lower(s).module.spec.in_place) == allowed


@pytest.mark.parametrize(("factor", "allowed"), [(3, False), (4, True)], ids=["ragged", "even"])
def test_a_tile_under_a_fused_axis_may_be_overwritten_only_if_it_ends_with_its_block(factor, allowed):
    s = Case(lambda x: x * x, "MN", M=8, N=24).schedule()
    y = s["y"]
    outer, inner = y.split(y.fuse(*y.axes), 8)
    y.split(inner, factor)
    s.cache_read("x", "shared").compute_at(y.bind(outer, "block"), outer)
    assert bool(lower(s).module.spec.in_place) == allowed


@pytest.mark.parametrize("fixed", ["M", "N", "K", "MNK"])
def test_a_small_fixed_size_does_not_shrink_the_tiles_of_wgmma(device, fixed):
    case = matmul_case(fixed=fixed, M=16, N=24, K=40)
    case.check(matmul(case.schedule(), stmatrix=True, tma_store=True), device)


def test_wgmma_takes_a_from_a_part_of_a_larger_register_tile(device):
    case = matmul_case(M=72, N=32, K=64)
    s = matmul(case.schedule(), wgmma=False, a_in_registers=True)
    acc = s["acc"]
    step, inner = acc.split(acc.loops[-1], 16)
    acc.reorder(step, *acc.axes).tensorize((*acc.axes, inner), hs.wgmma())
    case.check(s, device)


def test_a_quotient_and_a_remainder_of_the_same_sizes_are_different_parameters(device):
    case = Case(lambda x: x + 1, "MN", fixed="M", M=3, N=1)
    s = case.schedule()
    y = s["y"]
    s.assume(s.symbols["N"] <= 4)
    outer, lane = y.split(y.axes[1], 8)
    y.vectorize(y.fuse(y.axes[0], outer)).remap(y.loops[0], group=3).bind(lane, "lane")
    case.check(s, device)


def test_a_reduction_inside_its_own_serial_loop_stores_from_the_registers_that_it_has(device):
    case = Case(lambda x: hs.sum(x, axis=0), "MN", fixed="N", M=5, N=8)
    s = case.schedule()
    y = s["y"]
    y.reorder(*y.reduce_axes, *y.axes)
    s.cache_read("x", "register").compute_at(y, y.axes[0])
    case.check(s, device)


def test_a_product_masks_the_steps_that_pass_the_end_of_its_register_tiles(device):
    case = Case(lambda x, w: (x + 1) @ (w + 1), "MK KN", fixed="K", M=2, N=3, K=4)
    s = case.schedule()
    outer, _ = s["y"].split(s["y"].reduce_axes[0], 16)
    for operand in s["y"].producers:
        operand.compute_at("y", outer)
    case.check(s, device)


def test_a_kernel_without_tiles_needs_no_shared_memory():
    s = Case(lambda x: x + 1, "N", N=4).schedule(target=hs.Target(shared_bytes=1))
    assert lower(s).module.spec.launches[0].shared_bytes == 0


def test_a_loop_of_placements_ends():
    s = Case(lambda x: ((x + 1).named("a") * 2).named("b") - 3, "N", N=4).schedule()
    s["b"].compute_at("a", s["a"].axes[0])
    s["a"].compute_with("b")
    s.cache_read("x", "register").compute_at("b", s["b"].axes[0])
    with pytest.raises(hs.ScheduleError, match="is placed inside itself"):
        lower(s)


def test_an_empty_loop_inside_a_sum_stores_nothing(device):
    case = Case(lambda x: hs.sum(x, axis=0), "MN", M=5, N=1)
    s = case.schedule()
    s.assume(s.symbols["N"] <= 1)
    y = s["y"]
    outer, inner = y.split(y.reduce_axes[0], 2)
    s.cache_read("x", "shared").compute_at(y.reorder(outer, y.axes[0], inner), y.axes[0])
    for size in (1, 0):
        case.check(s, device, N=size)


def test_guards_do_not_multiply_along_a_chain_of_placed_stages():
    case = Case(lambda x: x + 1, "MN", M=5, N=7)
    s = case.schedule()
    s["y"].split(s["y"].axes[0], 2)
    outer, _ = s["y"].split(s["y"].axes[1], 4)
    tile = s["x"]
    for _ in range(30):
        tile = s.cache_read(tile, "shared").compute_at("y", outer)
    case.check(s, "sim")
