"""What a kernel says at run time, and what the simulator and `debug` say about it."""

import numpy as np
import pytest

import hopsack as hs
from tests.support.written import launch, marked_line


def test_print_formats_as_python_does(device, capsys):
    def speak(x):
        if (i := hs.block.rank) == 1:
            print("{x}", i, x[i], f"{x[i]:.3f}|{i:>3}", x.load(0, 2), (i > 0, 7), sep=" ", end="!\n")
            print(hs.astype(-1, hs.int64).astype(hs.uint64), x.dtype)

    launch(speak, device, np.float32([np.inf, 0.1]), block=4)
    assert (
        capsys.readouterr().out == "{x} 1 0.1 0.100|  1 [inf, 0.1] (True, 7)!\n18446744073709551615 float32\n"
    )


def test_print_finds_run_time_values_however_they_are_given(capsys):
    def speak():
        i = hs.block.rank + 5
        print("<" + str(i) + ">", format(i, "03"), [(i, 1), 2], flush=True)

    launch(speak, "sim")
    assert capsys.readouterr().out == "<5> 005 [(5, 1), 2]\n"


def test_too_much_printing_is_cut_with_a_warning(device, capsys, caplog):
    def chatter():
        print(hs.zeros(61, dtype=hs.int32))

    launch(chatter, device, grid=3, block=1024)
    assert len(capsys.readouterr().out.splitlines()) == 2046
    assert "printed more than its log of 1,048,576 bytes holds" in caplog.text


@pytest.mark.parametrize("synchronises", [False, True])
def test_a_failed_assert_stops_its_thread_and_raises(device, synchronises):
    def scatter(at, y):
        i = at[hs.grid.rank]
        assert i < len(y), f"{i} is too far"  # here
        if synchronises:
            hs.grid.sync()
        y[i] = 1

    at, y = np.arange(128), np.zeros(128)
    at[64] = 2**30
    with pytest.raises(
        hs.LaunchError, match=r"Assertion failed: 1073741824 is too far\n.*thread 0 of block 1"
    ) as e:
        launch(scatter, device, at, y, grid=2, block=64)
    assert e.value.location == marked_line(scatter)
    launch(scatter, device, np.arange(128), y, grid=2, block=64)
    assert y.all()


def past_a_row(x):
    x[0, hs.block.rank + 1] = 1  # here


def past_shared(x):
    tile = hs.shared(4, hs.int32)
    tile.atomic_exchange(hs.block.rank - 1, 1)  # here


def misaligned(x):
    x[0, 0] = hs.sum(x.load((1, (hs.block.rank == 2) * 1), 2))  # here


@pytest.mark.parametrize(
    "function, checked, simulated",
    [
        (
            past_a_row,
            r"write of x\[0, 4\]; its shape is \(2, 4\)",
            r"x\[0, 4\] by thread 3; its shape is \(2, 4\)",
        ),
        (past_shared, r"update of tile\[-1\]; its shape is \(4,\)", r"Out-of-bounds access to tile\[-1\]"),
        (misaligned, r"Misaligned read of x\[1, 1\] and the next 1", "last index must be a multiple of 2"),
    ],
)
def test_each_index_is_checked_along_its_axis(device, function, checked, simulated):
    x = np.zeros((2, 4), np.float32)
    with pytest.raises(hs.LaunchError, match=checked) as caught:
        launch(function, device, x, block=4, debug=True)
    assert caught.value.location == marked_line(function) and not x[1].any()
    with pytest.raises(hs.SimulationError, match=simulated) as caught:
        hs.kernel(function, device="sim")(x, grid=1, block=4)
    assert caught.value.location == marked_line(function)


def test_debug_names_a_kernel_that_makes_a_nan(device):
    def divide(x):
        x[hs.block.rank] /= hs.grid.sum(0.0)

    with pytest.raises(
        hs.LaunchError, match=r"divide is the first to produce NaN or infinity: x\[0\] is inf"
    ):
        launch(divide, device, np.ones(1), debug="nan")


def race_in_a_warp(y):
    tile = hs.shared(64, hs.int32)
    tile[hs.block.rank] = 1  # there
    y[hs.grid.rank] = tile[hs.block.rank ^ 1]  # here


def read_beside_atomics(y):
    y.atomic_add(0, 1)  # there
    y[hs.grid.rank + 1] = y[0]  # here


def atomic_beside_a_write(y):
    if hs.grid.rank == 0:
        y[0] = 0  # there
    y.atomic_add(0, 1)  # here


def race_after_a_grid_sync(y):
    hs.grid.sync()
    if hs.grid.rank == 0:
        y[0] = 1  # there
    if hs.block.index == 1:
        y[hs.grid.rank] = y[0]  # here


def two_barriers(y):
    if hs.block.rank < 32:
        hs.block.sync()  # there
    hs.block.sync()  # here


def half_a_warp(y):
    if hs.block.rank < 16:
        hs.block.sync()  # here


def early_return(y):
    if hs.block.rank >= 32:
        return
    hs.block.sync()  # here


def one_block_syncs_the_grid(y):
    if hs.block.index == 1:
        hs.grid.sync()  # here


def lock(y):
    while y.atomic_compare_and_swap(0, 0, 1):  # here
        pass
    y.atomic_exchange(0, 0)


def no_model(y):
    hs.ptx("nanosleep.u32 10;")  # here


def bad_model(y):
    y[hs.grid.rank] = hs.ptx("mov.b32 $0, 1;", dtype=hs.int32, model=lambda: np.ones(3))  # here


def silent_model(y):
    y[hs.grid.rank] = hs.ptx("mov.b32 $0, 1;", dtype=hs.int32, model=lambda: None)  # here


@pytest.mark.parametrize(
    "function, expected",
    [
        (
            race_in_a_warp,
            r"Race on shared tile\[1\]: this read by thread 0, and the write by Store tile at {there}",
        ),
        (read_beside_atomics, "Race on y at offset 0: this read .* and the atomic by Atomic y at {there}"),
        (atomic_beside_a_write, "Race on y at offset 0: this atomic .* and the write by Store y at {there}"),
        (race_after_a_grid_sync, r"Race on y at offset 0: .* at {there} \(thread 0 of block 0\)"),
        (two_barriers, "Barrier in divergent code: threads 0-31 wait at Barrier at {there}"),
        (half_a_warp, "Collective under divergence: only threads 0-15"),
        (early_return, "waits for threads 32-63: a barrier in divergent code"),
        (one_block_syncs_the_grid, "Barrier in divergent code: block 0 ends, and block 1 waits"),
        (lock, "This loop never ends"),
        (no_model, "The simulator cannot run PTX"),
        (bad_model, r"The model gave shape \(3,\); expected one number for each of 64 threads"),
        (silent_model, "The model gave 0 results; the PTX has 1"),
    ],
)
def test_the_simulator_names_the_lines(function, expected):
    if "{there}" in expected:
        expected = expected.replace("{there}", ".*:{1}".format(*marked_line(function, "# there")))
    with pytest.raises(hs.SimulationError, match=expected) as caught:
        hs.kernel(function, device="sim")(np.zeros(129, np.int32), grid=2, block=64)
    assert caught.value.location == marked_line(function)


def test_a_warp_sync_is_enough_within_a_warp(device):
    def neighbours(y):
        tile = hs.shared(64, hs.int32)
        tile[hs.block.rank] = hs.block.rank
        hs.warp.sync()
        y[hs.block.rank] = tile[hs.block.rank ^ 1]

    launch(neighbours, device, y := np.zeros(64, np.int32), block=64)
    np.testing.assert_array_equal(y, np.arange(64) ^ 1)
