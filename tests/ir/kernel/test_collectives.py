from functools import partial

import numpy as np
import pytest

from hopsack.ir.dtypes import bfloat16, bool_, float32, float64, int8, int32, int64
from hopsack.ir.errors import ScheduleError
from hopsack.ir.kernel import statements as st
from hopsack.ir.kernel.builder import KernelBuilder
from hopsack.ir.kernel.collectives import Team, all_reduce
from hopsack.ir.kernel.values import BLOCK, THREAD, constant
from tests.support.assembled import finish_and_run, pointer

ROWS = 3
LAYOUTS = {
    # name: (threads, digits, others, blocks, ranks, width)
    "warp": (64, [(1, 32)], [(32, 2)], 1, [], 1),
    "quad": (128, [(1, 4)], [(4, 32)], 1, [], 2),
    "block of 8 warps": (256, [(1, 256)], [], 1, [], 1),
    "block of 32 warps": (1024, [(1, 32), (32, 32)], [], 1, [], 2),
    "block of 13 warps": (416, [(1, 416)], [], 1, [], 1),
    "two rows of 96": (192, [(1, 96)], [(96, 2)], 1, [], 3),
    "rows of 48 and spare threads": (128, [(1, 48)], [(48, 2)], 1, [], 1),
    "rows of 5": (32, [(1, 5)], [(5, 6)], 1, [], 1),
    "columns": (256, [(8, 32)], [(1, 8)], 1, [], 8),
    "columns in two rounds": (1024, [(32, 32)], [(1, 32)], 1, [], 4),
    "columns of an odd count": (96, [(3, 32)], [(1, 3)], 1, [], 1),
    "digits apart": (256, [(1, 3), (12, 20)], [(3, 4)], 1, [], 1),
    "replicas": (128, [(1, 8), (64, 2)], [(8, 2)], 1, [], 1),
    "cluster": (128, [(1, 128)], [], 4, [(1, 4)], 2),
    "cluster of 3": (96, [(1, 96)], [], 3, [(1, 3)], 1),
    "half a cluster": (64, [], [(1, 64)], 4, [(2, 2)], 4),
    "cluster after a round": (256, [(32, 8)], [(1, 32)], 4, [(1, 2), (2, 2)], 1),
}


def number_from(digits, positions):
    number = np.zeros_like(positions)
    for stride, extent in digits:
        number = number * extent + positions // stride % extent
    return number


def cluster_sync(b):
    b.add(st.ClusterArrive())
    b.add(st.ClusterWait())


def reduce_rows(device, layout, reducer, dtype, make):
    """The kernel's results, and for each thread the values that it should have folded, on axis 0."""
    threads, digits, others, blocks, ranks, width = LAYOUTS[layout]
    thread, rank = np.arange(threads), np.arange(blocks)
    member, group = number_from(digits, thread), number_from(others, thread)
    peer = number_from(ranks, rank)
    party = np.unique(rank - sum(rank // s % e * s for s, e in ranks), return_inverse=True)[1]
    shape = (peer.max() + 1, member.max() + 1, party.max() + 1, group.max() + 1, ROWS, width)
    data = make(shape).astype(dtype.numpy)
    x = np.ascontiguousarray(data[peer[:, None], member, party[:, None], group])
    first = np.isin(thread, np.unique(member * threads + group, return_index=True)[1])
    out = np.zeros_like(x)

    b = KernelBuilder("reduce", block=threads, cluster=blocks)
    is_first = b.load(pointer(b, "first", first), THREAD)
    with b.loop("row", ROWS) as row:
        offset = b.let(((BLOCK * threads + THREAD) * ROWS + row) * width + constant(int32, *range(width)))
        total = all_reduce(
            b,
            b.load(pointer(b, "x", x), offset),
            reducer,
            digits,
            team=Team(THREAD, threads),
            barrier=b.barrier,
            others=others,
            primary=None if first.all() else is_first,
            ranks=ranks,
            cluster_sync=partial(cluster_sync, b),
        )
        b.store(pointer(b, "out", out), offset, total)
    finish_and_run(b, device, grid=blocks, x=x, first=first, out=out)
    return out, data.reshape(-1, *shape[2:])[:, party[:, None], group]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_thread_gets_the_same_bits_of_its_groups_sum(device, layout):
    got, terms = reduce_rows(device, layout, "add", float32, partial(np.random.default_rng(0).uniform, 1, 2))
    expected = terms.sum(axis=0, dtype=np.float64)
    np.testing.assert_allclose(got, expected, rtol=1e-6)
    assert len(set(zip(expected.flat, got.flat, strict=True))) == len(set(expected.flat))


@pytest.mark.parametrize(
    ("reducer", "dtype", "choices"),
    [
        ("maximum", float32, [np.nan, -np.inf, *range(-900, -1)]),
        ("add", float64, [-0.0]),
        ("minimum", int8, [3, *[100] * 200]),
        ("multiply", int64, [3, 5, -7]),
        ("maximum", bool_, [True, *[False] * 600]),
        ("minimum", bool_, [False, *[True] * 600]),
    ],
    ids=lambda value: "" if isinstance(value, list) else str(value),
)
def test_each_reducer_ignores_lanes_without_an_entry(device, reducer, dtype, choices):
    make = partial(np.random.default_rng(3).choice, choices)
    got, terms = reduce_rows(device, "block of 13 warps", reducer, dtype, make)
    expected = getattr(np, reducer).accumulate(terms, axis=0)[-1]
    assert repr(got.tolist()) == repr(expected.tolist())


@pytest.mark.parametrize(
    ("layout", "once", "in_a_loop"),
    [
        ("warp", "", ""),
        ("block of 32 warps", "b", "bb"),
        ("columns in two rounds", "bb", "bb"),
        ("cluster", "c", "cc"),
    ],
)
def test_barriers_are_few(layout, once, in_a_loop):
    threads, digits, others, blocks, ranks, _ = LAYOUTS[layout]
    b, syncs = KernelBuilder("reduce", block=threads, cluster=blocks), []
    options = {"barrier": partial(syncs.append, "b"), "cluster_sync": partial(syncs.append, "c")}
    run = partial(
        all_reduce, b, THREAD, "add", digits, team=Team(THREAD, threads), others=others, ranks=ranks
    )
    run(**options)
    syncs.append(" ")
    with b.loop("row", 2):
        run(**options)
    assert "".join(syncs) == f"{once} {in_a_loop}"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reducer": "subtract"}, "cannot reduce with 'subtract'; use one of add, multiply"),
        ({"value": constant(bfloat16, 1)}, "cannot reduce bfloat16; cast it to float32"),
        ({"team": Team(THREAD, 48)}, "team of 48 threads cannot reduce; it needs a multiple of 32"),
        ({"digits": [(4, 32)]}, "stride 4 and extent 32 spans 128 threads; the team has 64"),
        ({"ranks": [(1, 2)]}, "across 2 blocks needs a cluster_sync"),
    ],
)
def test_refusals(change, message):
    b = KernelBuilder("reduce", block=64)
    options = {"value": THREAD, "reducer": "add", "digits": [(1, 32)], "team": Team(THREAD, 64)}
    with pytest.raises(ScheduleError, match=message):
        all_reduce(b, **options | change, barrier=b.barrier)
