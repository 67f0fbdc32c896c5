"""What lowering refuses, once the whole schedule is known."""

import re

import pytest

import hopsack as hs
from hopsack.codegen.lower import lower
from tests.support.scheduled import Case, matmul, matmul_case, split_k, streamed

CHAIN = Case(lambda x: ((x + 1).named("a") * 2).named("b") - 3, "MN", fixed="MN", M=32, N=128)
OPEN = Case(lambda x: ((x + 1).named("a") * 2).named("b") - 3, "MN", M=32, N=128)
FORK = Case(lambda x: ((a := (x + 1).named("a")) * 2, a * 3), "MN", fixed="MN", M=32, N=128)
FED = Case(lambda x: ((z := x + 1) * 2, z), "MN", fixed="MN", M=32, N=128)
SUMS = Case(lambda x: (hs.sum(x, axis=1), hs.max(x, axis=1)), "MN", fixed="MN", M=32, N=128)
SUM = Case(lambda x: hs.sum(x, axis=1), "MN", fixed="MN", M=32, N=128)
PAIR = Case(lambda x, b: x + b, "MN MN", fixed="MN", M=32, N=128)
MATMUL = matmul_case()
REFUSALS = {}


def refuses(case, message):
    """Marks a function as one that makes a schedule of `case` that lowering refuses with `message`."""
    return lambda build: REFUSALS.setdefault(build.__name__, (case, message, build))[2]


def rows(s):
    return s["y"], s["y"].axes[0]


def tile_of(s, name="x", load=None):
    """A shared copy of eight rows at a time."""
    y = s["y"]
    if y.loops[0] is y.axes[0]:
        y.split(y.axes[0], 8)
    tile = s.cache_read(name, "shared").compute_at(y, y.loops[0])
    return tile.tensorize(tile.axes, load()) if load else tile


def over_ranks(s, ranks=2):
    y = s["y"]
    rank, _ = y.split(y.axes[0], parts=ranks)
    y.bind(rank, "cluster_rank")
    return y, rank


# Placement


@refuses(CHAIN, "b leads other stages, so it must be placed too")
def unplaced_leader(s):
    s["a"].compute_with("b")


@refuses(CHAIN, "b is placed in a, which does not read it")
def placed_in_its_producer(s):
    s["b"].compute_at("a", s["a"].axes[0])


@refuses(CHAIN, "is placed inside itself, by way of")
def placed_in_a_circle(s):
    s["b"].compute_at("a", s["a"].axes[0])
    s["a"].compute_with("b")


@refuses(FORK, "a_shared is in shared memory, so it must be computed in a loop of the one kernel")
def shared_between_kernels(s):
    s.cache_read("a", "shared")


@refuses(FORK, "a is computed inside the kernel of y, but is read by [z]")
def read_outside_its_kernel(s):
    s["a"].compute_at(*rows(s))


@refuses(CHAIN, "x_global is cached in global memory, so it cannot be computed inside y")
def global_cache_with_an_inner_stage(s):
    s.cache_read("x", "global").compute_with(s["b"].compute_at(*rows(s)))


@refuses(
    Case(lambda x: ((y := hs.sum(x, axis=1)), hs.sum(x + y[:, None], axis=1)), "MN", M=4, N=4),
    "z reads y, a reduction that the same kernel stores",
)
def reads_its_own_reduction(s):
    s["z"].compute_with("y")


@refuses(CHAIN, "must wait for the next, so none can be computed first")
def kernels_in_a_circle(s):
    s["b"].compute_root()
    s["a"].compute_with("y")


@refuses(CHAIN, "a is in global memory; store_at is for shared memory")
def store_at_of_a_root(s):
    s["a"].compute_root().store_at(*rows(s))


@refuses(CHAIN, "a is in global memory, which cannot be swizzled")
def swizzled_temporary(s):
    s["a"].compute_root().set_layout(swizzle=32)


@refuses(CHAIN, "a is in registers; store_at and set_layout are for shared memory")
def layout_of_an_inlined_stage(s):
    s["a"].set_layout(padding=1)


@refuses(CHAIN, "launch_early and alternate are for a kernel's root, y, not a")
def launch_early_of_an_inlined_stage(s):
    s["a"].launch_early()


@refuses(CHAIN, "not around all of its readers. The legal places are: (y, i), (b, i), (b, j)")
def inside_a_loop_that_misses_its_reader(s):
    s["b"].compute_at(*rows(s))
    s["a"].compute_at("y", s["y"].axes[1])


@refuses(
    Case(lambda x, w: hs.concat([x, (w + 1).named("a")])[:4], "N N", fixed="N", N=4),
    "No element of a is read",
)
def never_read(s):
    s["a"].compute_at(*rows(s))


@refuses(
    Case(lambda x, i: hs.take((x + 1).named("a"), i), "N N", hs.int32, N=4),
    "y gathers from a, so that must be in global memory",
)
def gathered_on_chip(s):
    s["a"].compute_at(*rows(s))


@refuses(OPEN, "has no fixed size that fits on chip. Place it further in, bound its sizes with assume")
def unbounded_footprint(s):
    s["a"].compute_at(*rows(s))


@refuses(CHAIN, "x_shared cannot be stored at j; the loops around it are [io]")
def stored_inside_where_it_is_computed(s):
    tile_of(s).store_at("y", s["y"].axes[1])


@refuses(
    Case(lambda x: ((z := x + 1)[1:] + z[:-1], z), "N", fixed="N", N=9), "z would not be stored exactly once"
)
def output_in_overlapping_tiles(s):
    s["z"].compute_at(*rows(s))


@refuses(
    Case(lambda x, b: (x + 1).named("a") + (b * 2).named("c"), "MN N", fixed="MN", M=4, N=4),
    "On chip, c can be computed only with a stage of its own shape",
)
def paired_with_a_larger_stage(s):
    s["c"].compute_with(s["a"].compute_at(*rows(s)))


@refuses(SUMS, "do not fold the same terms")
def paired_partials_of_other_terms(s):
    y, z = s["y"], s["z"]
    runs = y.rfactor(y.split(y.reduce_axes[0], parts=3)[0])
    strided = z.rfactor(z.split(z.reduce_axes[0], 3)[1])
    strided.compute_with(runs.compute_root())


@refuses(matmul_case(lambda x, w: x @ (w + 1).T.named("v")), "Nothing reads v, so scheduling it")
def view_that_a_rounding_replaced(s):
    s["v"].compute_root()


# Loops and threads


@refuses(OPEN, "Loop n of y has extent N, but needs a fixed bound of at most 32,768 to be given to 'thread'")
def unbounded_binding(s):
    s["y"].bind(s["y"].axes[1], "thread")


@refuses(CHAIN, "Loop i of y is vectorized, so it must be among the innermost of [i, j]")
def vector_around_a_stage(s):
    s["a"].compute_at("y", s["y"].axes[1])
    s["y"].vectorize(s["y"].axes[0])


@refuses(CHAIN, 'a is placed inside a kernel, so j cannot be bound to "block"')
def inner_stage_over_blocks(s):
    s["a"].compute_at(*rows(s)).bind(s["a"].axes[1], "block")


@refuses(CHAIN, "ask for [32] blocks. Each must divide the largest, which may be at most 16")
def cluster_too_large(s):
    over_ranks(s, 32)


@refuses(CHAIN, "loop j takes 128 threads, but each iteration of i, which is bound to 'warp', has 32")
def threads_past_a_warp(s):
    s["y"].bind(s["y"].axes[0], "warp").bind(s["y"].axes[1], "thread")


@refuses(CHAIN, "Binding j to 'lane' takes 128 threads; a warp has 32")
def lanes_past_a_warp(s):
    s["y"].bind(s["y"].axes[1], "lane")


@refuses(CHAIN, "y needs 1,056 threads (1024 for the consumer, 32 for the producer of x_shared)")
def no_threads_left_for_a_producer(s):
    s.warp_specialize(s.circular_buffer([tile_of(s, load=hs.tma_load)], stages=2))
    s["y"].bind(s["y"].loops[1], "warpgroup")


@refuses(CHAIN, "of y adds 4,094 statements; the limit is 1,024")
def too_much_unrolling(s):
    y = s["y"]
    outer, _ = y.split(y.axes[1], 2)
    s["a"].compute_at(y.unroll(y.axes[0]).unroll(outer), outer)


# Shared memory and rings


@refuses(CHAIN, 'A shared tile can bind only the outermost part of one axis to "cluster_rank"')
def interleaved_over_a_cluster(s):
    tile = tile_of(s)
    tile.bind(tile.split(tile.axes[1], 2)[1], "cluster_rank")


@refuses(CHAIN, "is spread over a cluster, so it can have no ring and no TMA")
def ring_over_a_cluster(s):
    tile = tile_of(s)
    tile.bind(tile.split(tile.axes[1], parts=2)[0], "cluster_rank")
    s.circular_buffer([tile], stages=2)


@refuses(PAIR, "The tiles of a ring, [x_shared, b_shared], must be computed at one loop")
def ring_at_two_loops(s):
    s.circular_buffer([tile_of(s), tile_of(s, "b").compute_at("y", s["y"].loops[1])], stages=2)


@refuses(PAIR, "Stages that are computed with each other must share their ring")
def half_a_pair_in_a_ring(s):
    tile = tile_of(s)
    s.cache_read("b", "shared").compute_with(tile)
    s.circular_buffer([tile], stages=2)


@refuses(CHAIN, "a_shared is in a ring, so it is computed ahead of time and cannot read x_shared")
def ring_reads_a_tile(s):
    tile_of(s)
    s.circular_buffer([tile_of(s, "a")], stages=2)


@refuses(FED, "An output cannot be stored while z_shared fills a ring")
def output_inside_a_ring(s):
    tile = tile_of(s, "z")
    s["z"].compute_at(tile, tile.axes[0])
    s.circular_buffer([tile], stages=2)


@refuses(CHAIN, "so its ring must be filled by ordinary stores of the same warps")
def specialized_store_ring(s):
    s.warp_specialize(streamed(s, tma_store=True).rings[1])


@refuses(MATMUL, "a block has 232,448.\n  12 x x_shared: bfloat16[128, 64] take 196,608")
def too_many_stages(s):
    matmul(s, stages=12)


@refuses(CHAIN, "tma_load needs the rows of x_shared to be a multiple of 16 bytes, with no padding")
def padded_tma_tile(s):
    tile_of(s, load=hs.tma_load).set_layout(padding=4)


@refuses(MATMUL, "A swizzle of 128 bytes does not divide the 64-byte rows of x_shared")
def swizzle_wider_than_a_row(s):
    matmul(s, tile=(64, 64, 32))["x_shared"].set_layout(swizzle=128)


@refuses(CHAIN, "Outputs and warp-specialised rings must lie inside the loop that alternates")
def ring_outside_the_alternation(s):
    s.warp_specialize(s.circular_buffer([tile_of(s)], stages=2))
    s["y"].alternate(s["y"].loops[1])


@refuses(MATMUL, "Warpgroups that alternate cannot also reduce across a cluster")
def alternation_with_split_k(s):
    split_k(s)["y"].alternate(s["y"].loops[1])


@refuses(CHAIN, "x_shared can be multicast only if it is tensorized with tma_load")
def multicast_without_tma(s):
    y, rank = over_ranks(s)
    s.cache_read("x", "shared").compute_at(y, rank).multicast(rank)


@refuses(CHAIN, "The blocks along io do not read the same tile of x_shared")
def multicast_of_different_tiles(s):
    _, rank = over_ranks(s)
    tile_of(s, load=hs.tma_load).multicast(rank)


# Instructions


@refuses(CHAIN, "Cannot use wgmma for y: wgmma is for matrix products")
def wgmma_of_a_map(s):
    s["y"].tensorize(s["y"].axes, hs.wgmma())


@refuses(SUM, "Cannot use wgmma for y: it is not a matrix product")
def wgmma_of_a_sum(s):
    s["y"].tensorize(s["y"].loops, hs.wgmma())


@refuses(FED, "it is an output placed inside another stage")
def tensorized_placed_output(s):
    s["z"].compute_at(*rows(s)).tensorize(s["z"].axes, hs.tma_store())


@refuses(CHAIN, "Cannot use stmatrix for x_shared: it moves 16-bit elements, not float32")
def stmatrix_of_floats(s):
    tile_of(s, load=hs.stmatrix)


@refuses(CHAIN, "Cannot use tma_load for y: it writes to shared memory, not global memory")
def tma_load_to_global(s):
    s["y"].tensorize(s["y"].axes, hs.tma_load())


@refuses(CHAIN, "the stage must be a plain copy from global memory")
def tma_load_with_arithmetic(s):
    tile_of(s, "a", hs.tma_load)


@refuses(CHAIN, "TMA clips only at the tensor's edge, but the tile is cut short by")
def tma_of_a_ragged_part(s):
    tile = tile_of(s)
    tile.tensorize((tile.split(tile.axes[0], 3)[1], tile.axes[1]), hs.tma_load())


@refuses(
    Case(lambda x: hs.reshape(x, (8, 128)).named("a") + 1, "MN", fixed="MN", M=32, N=32),
    "it is not a strided view of x",
)
def tma_of_a_reshape(s):
    tile_of(s, "a", hs.tma_load)


@refuses(PAIR, "the stages computed with it also tensorize [i]")
def pair_tensorized_differently(s):
    tile = tile_of(s, load=hs.tma_load)
    s.cache_read("b", "shared").compute_with(tile).tensorize(tile.axes[1:], hs.tma_load())


@refuses(Case(lambda x: x + 1, "MN", fixed="MN", M=1, N=32), "but the tile is cut short by io <= 0")
def tma_in_a_loop_that_passes_the_end_of_its_tile(s):
    tile = s.cache_read("x", "shared").compute_at(*rows(s))
    tile.tensorize(tile.axes[1:], hs.tma_load()).split(tile.axes[0], parts=4)


def product(s, tile=(64, 64, 64), cached=True):
    """The loops (m, n, k) of one wgmma."""
    y = s["y"]
    (mo, mi), (no, ni), (ko, ki) = (y.split(axis, size) for axis, size in zip(y.loops, tile, strict=True))
    y.reorder(mo, no, ko, mi, ni, ki)
    for source in y.producers if cached else ():
        s.cache_read(source, "shared").compute_at(y, ko)
    return mi, ni, ki


@refuses(MATMUL, "it takes axes (m, n, k), of which k is summed, not (ki < 64, ni < 64, mi < 64)")
def wgmma_axes_out_of_order(s):
    s["y"].tensorize(product(s)[::-1], hs.wgmma())


@refuses(MATMUL, "each operand must be cached in shared memory")
def wgmma_from_global(s):
    s["y"].tensorize(product(s, cached=False), hs.wgmma())


@refuses(
    MATMUL, "the tile is 32x64x64. For bfloat16, m must be a multiple of 64, n of 8 up to 256, and k of 16"
)
def wgmma_of_half_a_tile(s):
    s["y"].tensorize(product(s, (32, 64, 64)), hs.wgmma())


@refuses(matmul_case(dtype=hs.float32), "it cannot sum float32 times float32 in float32")
def wgmma_of_true_floats(s):
    s["y"].tensorize(product(s), hs.wgmma())


@refuses(MATMUL, "must be in shared memory. Swap m and n")
def b_in_registers(s):
    s.cache_read(matmul(s).rings[0].members[1], "register").compute_at("acc", s["acc"].loops[0])


@refuses(
    Case(lambda x, w: hs.einsum("mnk,k->mn", x, w), "MNK K", hs.bfloat16, M=8, N=8, K=8),
    "x_shared must vary with mi and ki, but not ni",
)
def wgmma_of_a_batch(s):
    s["y"].tensorize(product(s, (64, 8, 16)), hs.wgmma())


@refuses(MATMUL, "wgmma needs a whole warpgroup, but y is inside mio, bound to 'warp'")
def wgmma_in_a_warp(s):
    mi, ni, ki = product(s, (128, 64, 64))
    warp, mi = s["y"].split(mi, 64)
    s["y"].bind(warp, "warp").tensorize((mi, ni, ki), hs.wgmma())


@refuses(MATMUL, "its tile is cut short by")
def wgmma_of_a_ragged_part(s):
    acc = matmul(s, wgmma=False)["acc"]
    outer, inner = acc.split(acc.axes[1], 24)
    acc.reorder(outer, acc.axes[0]).tensorize((acc.axes[0], inner, acc.loops[-1]), hs.wgmma())


@pytest.mark.parametrize("name", REFUSALS)
def test_lowering_says_why_it_refuses(name):
    case, message, build = REFUSALS[name]
    s = case.schedule()
    build(s)
    with pytest.raises(hs.ScheduleError, match=re.escape(message)) as caught:
        lower(s)
    assert "/tests/" in caught.value.location.file
