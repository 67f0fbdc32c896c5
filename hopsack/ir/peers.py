"""How a launch tells a kernel where the other ranks' memory is.

A rank is one of the processes, each with its GPU, that run a kernel together. Every address is an argument
of the kernel, so reaching a peer takes no load from a table.

Each rank has a *signal pad*, which PyTorch lays out as 32-bit words [channel][sending rank]. Kernels leave
its first channels to PyTorch, and give the rest in turn to barriers and to the user's flags:

    channel   0 to 31    32          33       34          35
              PyTorch's  barrier 0   flag 0   barrier 1   flag 1   ...
"""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from dataclasses import dataclass

from hopsack.ir.dtypes import int32, int64
from hopsack.ir.index import symbol
from hopsack.ir.launch import RESERVED, Computed
from hopsack.ir.specs import Spec

PYTORCH_CHANNELS = 32
"""The channels that PyTorch's own collectives use, one for each of their blocks."""
FLAG_BYTES = 4
DEFAULT_PAD_BYTES = 9216
"""The size of a signal pad, unless PyTorch is told another."""
PAD = f"{RESERVED}signal_pad"
"""Stands for the signal pad where `peer_address` takes an array's name."""

RANK = Computed(f"{RESERVED}rank", int32, symbol(f"{RESERVED}rank"))
FLAGS = Computed(f"{RESERVED}flags", int32, symbol(f"{RESERVED}flags"))
"""How many flags a signal pad has room for, and as many barriers."""
FINGERPRINT = Computed(f"{RESERVED}fingerprint", int32, symbol(f"{RESERVED}fingerprint"))
"""A hash of the shape, type, strides and start of each shard, which debug kernels send as their signal."""
FINGERPRINT_BIT = 1 << 30
"""The highest bit of every fingerprint. No other signal has it."""


def peer_address(array: str, rank: int) -> Computed:
    """The address, as this GPU sees it, of the first element of a rank's shard."""
    return _address(f"{array}.peers[{rank}]")


def multicast_address(array: str) -> Computed:
    """The address at which `multimem` reaches the first element of every rank's shard."""
    return _address(f"{array}.multicast")


def _address(name: str) -> Computed:
    return Computed(name, int64, symbol(name, 0, 2**63 - 1))


@dataclass(frozen=True)
class Peers:
    """One rank's view of a parallel array. The simulator needs no addresses, and has 0 for each."""

    rank: int
    shards: tuple[int, ...]
    """The address of each rank's shard."""
    multicast: int | None
    """The multicast address, if the kernel is to use one."""
    pads: tuple[int, ...]
    """The address of each rank's signal pad."""
    pad_bytes: int
    start: int = 0
    """How many bytes into its allocation the shard starts."""

    @property
    def flags(self) -> int:
        """The value of `FLAGS`."""
        channels = self.pad_bytes // (FLAG_BYTES * len(self.shards))
        return max(channels - PYTORCH_CHANNELS, 0) // 2


def pad_bytes_for(flags: int, ranks: int) -> int:
    """The size of the smallest signal pad that has so many flags."""
    return (PYTORCH_CHANNELS + 2 * flags) * FLAG_BYTES * ranks


def bind_peers(arrays: Mapping[str, Peers], specs: Mapping[str, Spec]) -> dict[str, int]:
    """The launch symbols that a call's parallel arrays define. The first array lends its signal pads."""
    values: dict[str, int] = {}
    for name, peers in arrays.items():
        if not values:
            values = {
                RANK.name: peers.rank,
                FLAGS.name: peers.flags,
                FINGERPRINT.name: _fingerprint(arrays, specs),
            }
            values |= {peer_address(PAD, rank).name: pad for rank, pad in enumerate(peers.pads)}
        values |= {peer_address(name, rank).name: shard for rank, shard in enumerate(peers.shards)}
        values[multicast_address(name).name] = peers.multicast or 0
    return values


def _fingerprint(arrays: Mapping[str, Peers], specs: Mapping[str, Spec]) -> int:
    shards = [
        (specs[x].shape, specs[x].dtype.name, specs[x].strides, arrays[x].start) for x in sorted(arrays)
    ]
    return zlib.crc32(repr(shards).encode()) % FINGERPRINT_BIT | FINGERPRINT_BIT
