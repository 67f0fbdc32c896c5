"""The hand-built matmul is right, and every bug planted in it is reported."""

from dataclasses import replace

import numpy as np
import pytest

from hopsack.ir.errors import SimulationError
from hopsack.ir.kernel import statements as st
from hopsack.ir.kernel.values import constant, pick
from hopsack.runtime.simulator import estimate_seconds, simulate
from tests.support.hand_matmul import HandMatmul
from tests.support.kernels import module_of, run_kernel
from tests.support.simulated import LANDINGS

# Two tiles for each block, when the GPU has one cluster's worth of multiprocessors.
SINGLE = HandMatmul(256, 128, 192, stages=2)
PAIRED = HandMatmul(512, 128, 192, stages=2, multicast=True)


def simulated(problem, kernel, **options):
    arrays, expected = problem.arrays()
    simulate(module_of(kernel, **arrays), arrays, multiprocessors=1, **options)
    return np.array_equal(arrays["d"], expected)


def mutated(problem, kind, change=lambda statement: (), *, which=None):
    """The kernel with its statements of one kind changed or removed: all, or the `which`th."""
    kernel = problem.kernel()
    found = [statement for statement in st.walk(kernel.body) if isinstance(statement, kind)]
    chosen = found if which is None else [found[which]]
    return replace(kernel, body=st.rewrite(kernel.body, lambda s: change(s) if s in chosen else (s,)))


@pytest.mark.parametrize("swizzle", [0, 32, 64, 128])
@pytest.mark.parametrize(
    ("a_k_major", "b_k_major", "multicast"),
    [(True, True, False), (True, False, True), (False, True, True), (False, False, False)],
)
def test_every_layout_is_exact_at_a_ragged_size(device, swizzle, a_k_major, b_k_major, multicast):
    problem = HandMatmul(
        136, 136, 200, swizzle=swizzle, a_k_major=a_k_major, b_k_major=b_k_major, multicast=multicast
    )
    arrays, expected = problem.arrays()
    run_kernel(problem.kernel(), device, **arrays)
    np.testing.assert_array_equal(arrays["d"], expected)


@pytest.mark.parametrize(("tile_m", "tile_n"), [(128, 256), (64, 64)])
def test_large_and_small_tiles_are_exact(device, tile_m, tile_n):
    problem = HandMatmul(256, 512, 320, tile_m, tile_n)
    arrays, expected = problem.arrays()
    run_kernel(problem.kernel(), device, **arrays)
    np.testing.assert_array_equal(arrays["d"], expected)


@pytest.mark.parametrize("landing", LANDINGS)
@pytest.mark.parametrize("problem", [SINGLE, PAIRED])
def test_several_waves_are_exact_however_transfers_land(problem, landing):
    assert simulated(problem, problem.kernel(), landing=landing, seed=3)


def test_counters_give_no_conflict_and_each_tile_its_sectors():
    arrays, _ = SINGLE.arrays()
    counters = run_kernel(SINGLE.kernel(), "sim", **arrays)
    assert [(label.split(" at ")[0], n) for label, n in counters.bank_conflicts.items()] == [
        ("Stmatrix staged", 0)
    ]
    assert {label.split(" at ")[0]: sectors * 32 for label, sectors in counters.sectors.items()} == {
        "TmaLoad a_ring": arrays["a"].nbytes,
        "TmaLoad b_ring": 2 * arrays["b"].nbytes,
        "TmaStore staged": arrays["d"].nbytes,
    }


def test_the_estimate_grows_with_the_work():
    def estimate(size):
        problem = HandMatmul(size, size, size)
        shapes = {name: np.broadcast_to(np.float16(0), (size, size)) for name in "abd"}
        return estimate_seconds(module_of(problem.kernel(), **shapes), {})

    assert 6 < estimate(8192) / estimate(4096) < 9
    assert estimate(256) < 1 < 60 < estimate(8192)


def changed(**fields):
    return lambda statement: (replace(statement, **fields),)


def expecting(change):
    return lambda s: (replace(s, expect_bytes=s.expect_bytes + change),)


def peek(statement):
    register = statement.registers[0]
    return st.Let(replace(register, name="peek", width=1), pick(register, [5])), statement


BUGS = {
    "no barrier after init": (
        SINGLE,
        st.Barrier,
        None,
        0,
        r"mbarrier \w+\[0\] of block 0 is not ordered after MbarrierInit",
    ),
    "no init fence": (PAIRED, st.Fence, None, 0, "no mbarrier_init fence after MbarrierInit"),
    "no dependency wait": (SINGLE, st.GridDependency, None, 0, "Access to a in a dependent launch, before"),
    "no full wait": (
        SINGLE,
        st.MbarrierWait,
        None,
        0,
        r"a_ring\[0\].*(never written|TmaLoad a_ring.*role producer)",
    ),
    "no empty wait": (SINGLE, st.MbarrierWait, None, 1, r"Over-arrival on mbarrier full\[0\]"),
    "no release": (
        SINGLE,
        st.MbarrierArrive,
        None,
        0,
        r"(?s)Deadlock.*role producer.*phase 0 of mbarrier empty\[0\] of block 0, missing 2 of 2 arrivals",
    ),
    "too many bytes expected": (
        SINGLE,
        st.MbarrierArrive,
        expecting(16),
        2,
        r"(?s)Deadlock.*role consumer.*full\[0\].*missing 0 of 1 arrivals and 16 of 32784 bytes",
    ),
    "too few bytes expected": (
        SINGLE,
        st.MbarrierArrive,
        expecting(-16),
        2,
        "Wrong byte count.*expects 32752 bytes, and is sent 32768",
    ),
    "a whole box unexpected": (
        SINGLE,
        st.MbarrierArrive,
        expecting(-16384),
        2,
        r"Wrong byte count on mbarrier full\[0\]",
    ),
    "empty counts one consumer": (
        SINGLE,
        st.MbarrierInit,
        changed(count=1),
        None,
        r"Over-arrival on mbarrier empty\[0\]",
    ),
    "slot released early": (
        SINGLE,
        st.WgmmaWait,
        changed(pending=2),
        0,
        r"Race on shared a_ring.*the read by Wgmma at .* in role consumer",
    ),
    "no wgmma fence": (SINGLE, st.WgmmaFence, None, None, "Missing wgmma fence: no WgmmaFence comes before"),
    "fence omits the accumulator": (
        SINGLE,
        st.WgmmaFence,
        changed(registers=()),
        None,
        r"Missing wgmma fence: total\[0\] has been touched",
    ),
    "no commit": (
        replace(SINGLE, k=64),
        st.WgmmaCommit,
        None,
        None,
        r"Accumulator total\[0\] is touched before its wait: no WgmmaCommit follows Wgmma",
    ),
    "accumulator read early": (
        SINGLE,
        st.WgmmaWait,
        peek,
        1,
        r"Accumulator total\[5\] is touched before its wait: no WgmmaWait has retired",
    ),
    "wait omits the accumulator": (
        SINGLE,
        st.WgmmaWait,
        changed(registers=()),
        1,
        "not among the registers of the WgmmaWait",
    ),
    "accumulator never zeroed": (SINGLE, st.Assign, None, 2, r"register total\[0\], which is undefined"),
    "no proxy fence": (
        SINGLE,
        st.Fence,
        None,
        1,
        r"Missing proxy fence: shared staged\[0\].*write by Stmatrix staged",
    ),
    "no barrier before the store": (
        SINGLE,
        st.Barrier,
        None,
        2,
        r"Race on shared staged.*the write by Stmatrix staged",
    ),
    "staging reused early": (
        SINGLE,
        st.BulkWait,
        changed(pending=2),
        0,
        r"Race on shared staged.*the read by TmaStore staged",
    ),
    "no wait before exit": (
        SINGLE,
        st.BulkWait,
        None,
        -1,
        "Transfer outstanding at exit: block 0 never waits for TmaStore staged",
    ),
    "no barrier before exit": (
        PAIRED,
        st.ClusterWait,
        None,
        -1,
        r"empty of block \d, which has exited|may have exited before MbarrierArrive empty",
    ),
    "no registers freed": (
        SINGLE,
        st.SetMaxRegisters,
        None,
        1,
        r"(?s)Deadlock.*setmaxnreg, needing 8192 more registers with 0 free",
    ),
    "registers in the wrong direction": (
        SINGLE,
        st.SetMaxRegisters,
        changed(increase=True),
        1,
        "setmaxnreg cannot increase 168 registers a thread to 40",
    ),
    "odd register count": (
        SINGLE,
        st.SetMaxRegisters,
        changed(count=44),
        1,
        "asks for 44 registers; it takes a multiple of 8",
    ),
    "a piece never stored": (
        SINGLE,
        st.TmaStore,
        None,
        1,
        r"16384 elements of output d were never written; the first is \[0, 64\]",
    ),
}


@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_is_reported_however_transfers_land(name):
    problem, kind, change, which, message = BUGS[name]
    kernel = mutated(problem, kind, change or (lambda statement: ()), which=which)
    for landing in LANDINGS:
        with pytest.raises(SimulationError, match=message):
            simulated(problem, kernel, landing=landing)


def test_a_report_names_buffer_roles_statements_and_lines():
    kernel = mutated(SINGLE, st.WgmmaWait, changed(pending=2), which=0)
    load, wgmma = (
        next(s for s in st.walk(kernel.body) if isinstance(s, kind)) for kind in (st.TmaLoad, st.Wgmma)
    )
    with pytest.raises(SimulationError) as caught:
        simulated(SINGLE, kernel)
    assert caught.value.location == load.location
    assert f"TmaLoad a_ring at {load.location} in role producer, run by thread 256 of block 0" in str(
        caught.value
    )
    assert f"Wgmma at {wgmma.location} in role consumer" in str(caught.value)


SYNCHRONISATION = (
    *(st.Barrier, st.ClusterArrive, st.ClusterWait, st.Fence, st.GridDependency),
    *(st.MbarrierInit, st.MbarrierArrive, st.MbarrierWait, st.BulkCommit, st.BulkWait),
    *(st.WgmmaFence, st.WgmmaCommit, st.WgmmaWait),
)


def test_removing_any_synchronisation_is_reported_in_one_run():
    count = sum(isinstance(statement, SYNCHRONISATION) for statement in st.walk(PAIRED.kernel().body))
    assert count > 25
    for which in range(count):
        with pytest.raises(SimulationError):
            simulated(PAIRED, mutated(PAIRED, SYNCHRONISATION, which=which))


@pytest.mark.parametrize("bit", [1, 17, 33, 49, 62], ids=["address", "leading", "stride", "base", "mode"])
def test_a_corrupt_descriptor_field_is_reported_or_gives_a_wrong_value(bit):
    problem = HandMatmul(128, 128, 64, b_k_major=False)
    kernel = mutated(problem, st.Wgmma, lambda s: (replace(s, b=s.b ^ constant(s.b.dtype, 1 << bit)),))
    try:
        assert not simulated(problem, kernel)
    except SimulationError as error:
        assert "descriptor" in str(error).lower() or "never written" in str(error)
