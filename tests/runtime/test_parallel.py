"""What is checked of parallel arrays before a launch, and what the driver is then given."""

import re
from types import SimpleNamespace

import numpy as np
import pytest

import hopsack as hs
from hopsack.compiler.language import program
from hopsack.ir.peers import FINGERPRINT, bind_peers
from tests.runtime.gpu.test_interchange import torch  # noqa: F401, a fixture

PEER, PADS, MULTICAST = 0x7000_0000_0000, (0x7100_0000_0000, 0x7200_0000_0000), 0x7300_0000_0000


@hs.kernel
def pull(x, y):
    hs.world.of(hs.block).sync()
    y[hs.grid.rank] = x.multicast.sum(hs.grid.rank)
    hs.world.of(hs.block).sync()


@pytest.fixture
def buffer(torch):  # noqa: F811
    return torch.zeros(64)


def handle_of(buffer, **changes):
    """As PyTorch's for rank 1 of 2."""
    usual = {
        "rank": 1,
        "world_size": 2,
        "device": SimpleNamespace(index=0),
        "buffer_ptrs": [PEER, buffer.data_ptr()],
        "buffer_size": buffer.nbytes,
        "offset": 0,
        "multicast_ptr": 0,
        "signal_pad_ptrs": list(PADS),
        "signal_pad_size": 9216,
    }
    return SimpleNamespace(**usual | changes)


def refused(message):
    return pytest.raises(hs.LaunchError, match=re.escape(message))


def test_a_launch_gets_every_address_and_is_cooperative(driver, buffer):
    driver.kernels["pull"] = "QiQQQiiQQ", None
    x, y = hs.ParallelArray(buffer, handle_of(buffer)), buffer.clone()
    assert (x.shard is buffer, x.shape, x.rank, x.world_size, x.has_multicast) == (True, (64,), 1, 2, False)
    kernel, own = hs.kernel(pull.__wrapped__), buffer.data_ptr()
    kernel(x, y, grid=2, block=32)
    driver.calls.clear()
    kernel(x, y, grid=2, block=32)
    assert {name for name in driver.calls if not name.startswith("cuCtx")} == {"cuLaunchKernelEx"}
    for launch in driver.launches:
        assert launch.arguments == [own, 64, PEER, own, y.data_ptr(), 64, 1, *PADS]
        assert (launch.cooperative, launch.dependent) == (True, False)
    kernel(hs.ParallelArray(buffer, handle_of(buffer, buffer_ptrs=[PEER + 512, own])), y, grid=2, block=32)
    assert driver.launches[-1].arguments[2] == PEER + 512 and driver.modules == 1


def test_a_view_in_a_pool_lies_as_far_into_every_buffer(driver, buffer):
    """The pool's allocation is `buffer`, in which the tensor of the rendezvous starts 64 bytes in."""
    driver.kernels["pull"] = "QiQQQ", None
    handle, view = handle_of(buffer, offset=64, multicast_ptr=MULTICAST + 64), buffer[24:56]
    hs.kernel(pull.__wrapped__)(hs.ParallelArray(view, handle), y=buffer.clone(), grid=1, block=32, stream=5)
    assert driver.launches[0].arguments == [view.data_ptr(), 32, PEER + 96, view.data_ptr(), MULTICAST + 96]
    assert not hs.ParallelArray(view, handle, multicast=False).has_multicast
    with refused("The shard is not the handle's own buffer"):
        hs.ParallelArray(buffer[:16], handle)


def test_only_equal_views_have_the_same_fingerprint(monkeypatch, torch, buffer):  # noqa: F811
    found = []
    monkeypatch.setattr(program, "bind_peers", lambda *given: found.append(bind_peers(*given)) or found[-1])

    def fingerprint(view, handle):
        pull.lower(hs.ParallelArray(view, handle), view, grid=1, block=8)
        return found[-1][FINGERPRINT.name]

    views = buffer[:16], buffer[:24], buffer[16:32], buffer[:32:2], buffer.view(torch.int32)[:16]
    prints = [fingerprint(view, handle_of(buffer)) for view in views]
    assert len(set(prints)) == len(views)
    other = buffer.clone()
    assert (
        fingerprint(other[:16], handle_of(other, rank=0, buffer_ptrs=[other.data_ptr(), PEER])) == prints[0]
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"buffer_size": 128},
            "shape (64,) and type float32 spans 256 bytes, but the handle's buffer has 128",
        ),
        ({"world_size": 3}, "The handle has the buffers of 2 peers; expected 3"),
        ({"signal_pad_ptrs": [PADS[0]]}, "The handle has the signal pads of 1 peers; expected 2"),
        ({"signal_pad_ptrs": [0, PADS[1]]}, "no pointer to the signal pad of rank 0"),
        ({"rank": 2}, "The handle has rank 2, and a world size of 2"),
        ({"device": SimpleNamespace(index=1)}, "The shard is on GPU 0, but the handle's rank 1 is on GPU 1"),
        ({"rank": 0}, "The shard is not the handle's own buffer"),
    ],
)
def test_a_shard_that_does_not_fit_its_handle_is_refused(buffer, changes, message):
    with refused(message):
        hs.ParallelArray(buffer, handle_of(buffer, **changes))


def test_a_copy_absent_multicast_and_what_is_no_handle_are_refused(buffer):
    with refused("The shard is not the handle's own buffer"):
        hs.ParallelArray(buffer.new_zeros(4096)[2048:2112], handle_of(buffer))
    with refused("multicast is True, but the handle has no multicast pointer"):
        hs.ParallelArray(buffer, handle_of(buffer), multicast=True)
    with refused("got a Tensor and a NoneType; expected a tensor in PyTorch's symmetric memory"):
        hs.ParallelArray(buffer)
    with refused("multicast is 'yes'"):
        hs.ParallelArray(buffer, handle_of(buffer), multicast="yes")


def test_a_call_is_refused_before_its_launch(driver, buffer):
    x, y, kernel = hs.ParallelArray(buffer, handle_of(buffer)), buffer.clone(), hs.kernel(pull.__wrapped__)
    first = handle_of(y, rank=0, buffer_ptrs=[y.data_ptr(), PEER])
    third = handle_of(y, world_size=3, buffer_ptrs=[PEER, y.data_ptr(), PEER], signal_pad_ptrs=[1, 2, 3])
    with refused("y is rank 0 of 2, but x is rank 1 of 2; expected all parallel arrays to share"):
        kernel(x, hs.ParallelArray(y, first), grid=1, block=32)
    with refused("y is rank 1 of 3, but x is rank 1 of 2"):
        kernel(x, y=hs.ParallelArray(y, third), grid=1, block=32)
    with refused("needs 9 flags, or barriers for as many blocks; with 2 ranks the signal pad has room for 8"):
        kernel(hs.ParallelArray(buffer, handle_of(buffer, signal_pad_size=384)), y, grid=9, block=1)
    with refused("all 265 blocks must be resident"):
        kernel(x, y, grid=265, block=1)
    buffer.data = y
    with refused("The shard of x is no longer the handle's own buffer"):
        kernel(x, y, grid=1, block=32)
    assert not driver.launches


def test_the_size_that_a_refusal_advises_is_just_enough(driver, buffer):
    def launch(size):
        x = hs.ParallelArray(buffer, handle_of(buffer, signal_pad_size=size))
        hs.kernel(pull.__wrapped__)(x, buffer.clone(), grid=9, block=1)

    with refused("set_signal_pad_size(400)"):
        launch(399)
    launch(400)
    assert len(driver.launches) == 1


def zeros(*shapes, dtype=np.float32):
    return [np.zeros(shape, dtype) for shape in shapes]


@pytest.mark.parametrize(
    ("shards", "message"),
    [
        ([], "The list of shards is empty"),
        (zeros(4, 5), "The shard of rank 1 has shape (5,), and that of rank 0 has (4,)"),
        (zeros(4) + zeros(4, dtype=np.int32), "The shard of rank 1 has dtype int32"),
        ([*zeros(4), zeros(8)[0][::2]], "The shard of rank 1 has strides (2,)"),
        (list(np.zeros((2, 3), np.float32)), "The shard of rank 1 has offset"),
        ([*zeros(4), None], "The shard of rank 1 is of type NoneType"),
    ],
)
def test_shards_in_a_list_must_be_alike(shards, message):
    with refused(message):
        hs.ParallelArray(shards)


def test_no_shard_can_be_swapped_for_one_that_was_not_checked():
    x = hs.ParallelArray(shards := zeros(4, 4))
    x.shard[1] = shards[1] = np.ones(4, np.int32)
    assert x.shard[1].dtype == np.float32


def test_a_simulated_call_is_refused_before_it_runs():
    x, (y,) = hs.ParallelArray(zeros(4, 4)), zeros(4)
    with refused("y is a list of 3; expected an entry for each of 2 ranks"):
        pull(x, zeros(4, 4, 4), grid=1, block=4)
    with refused("y is a list of 3 shards, but x is a list of 2 shards"):
        pull(x, hs.ParallelArray(zeros(4, 4, 4)), grid=1, block=4)
    with refused("writes to y of rank 0, which overlaps y of rank 1; expected a list"):
        pull(x, y, grid=1, block=4)
    with refused('Got device="cuda", but a parallel array that is a list runs only in the simulator'):
        hs.kernel(pull.__wrapped__, device="cuda")(x, zeros(4, 4), grid=1, block=4)
    with refused("with 8 ranks the signal pad has room for 128"):
        pull(hs.ParallelArray(zeros(*[4] * 8)), zeros(*[4] * 8), grid=129, block=4)
