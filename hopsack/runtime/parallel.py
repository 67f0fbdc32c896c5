"""Parallel arrays as a caller holds them: their checks, and the arguments that a call gives each rank."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, final

from hopsack.ir.arrays.binding import spec_of
from hopsack.ir.arrays.views import kind_of, span, view_of
from hopsack.ir.errors import LaunchError
from hopsack.ir.peers import DEFAULT_PAD_BYTES, Peers
from hopsack.ir.specs import Spec

_HANDLE = (
    *("rank", "world_size", "device", "buffer_ptrs", "buffer_size", "offset", "multicast_ptr"),
    *("signal_pad_ptrs", "signal_pad_size"),
)
"""The attributes of PyTorch's handle that are used."""


@final
class ParallelArray:
    """An array of which every rank has a shard, as an argument of `hs.kernel`.

    `shard` is a tensor in PyTorch's symmetric memory, or a view of one, and `handle` is what its `rendezvous`
    returned. For the simulator, `shard` is a list of every rank's array, and there is no handle.

    `multicast` requires or forbids the `multimem` instructions; by default they are used if the handle has
    them. `between_barriers` tells the simulator that barriers over all ranks stand before and after each
    launch, so that a kernel needs none of its own to reach the peers' shards.
    """

    def __init__(
        self,
        shard: Any,
        handle: Any = None,
        /,
        *,
        multicast: bool | None = None,
        between_barriers: bool = False,
    ) -> None:
        if not (multicast is None or isinstance(multicast, bool)):
            raise LaunchError(f"multicast is {multicast!r}; expected True, False or None.")
        if not isinstance(between_barriers, bool):
            raise LaunchError(f"between_barriers is {between_barriers!r}; expected True or False.")
        self._is_simulated = isinstance(shard, list | tuple) and handle is None
        self._shard: Any = tuple(shard) if self._is_simulated else shard
        self._handle = handle  # which keeps the peers' memory mapped
        self._peers = (
            _of_list(shard, multicast) if self._is_simulated else _of_handle(shard, handle, multicast)
        )
        self._between_barriers = between_barriers

    @property
    def shard(self) -> Any:
        """This rank's tensor; or, for the simulator, a new list of every rank's array."""
        return list(self._shard) if self._is_simulated else self._shard

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of each shard."""
        return tuple((self._shard[0] if self._is_simulated else self._shard).shape)

    @property
    def rank(self) -> int | None:
        """This process's rank, or None for the simulator, which runs them all."""
        return None if self._is_simulated else self._peers.rank

    @property
    def world_size(self) -> int:
        """The number of ranks, each of which has a shard."""
        return len(self._peers.shards)

    @property
    def has_multicast(self) -> bool:
        """Whether kernels use `multimem` on this array."""
        return self._peers.multicast is not None

    def __repr__(self) -> str:
        return f"<hopsack parallel array: {_place(self)}>"


def _place(array: ParallelArray) -> str:
    if array.rank is None:
        return f"a list of {array.world_size} shards"
    return f"rank {array.rank} of {array.world_size}"


def _of_list(shards: Sequence[Any], multicast: bool | None) -> Peers:
    if not shards:
        raise LaunchError("The list of shards is empty; expected an array for each rank.")
    specs = [spec_of(shard, f"The shard of rank {rank}") for rank, shard in enumerate(shards)]
    for rank, spec in enumerate(specs):
        for what in ("shape", "dtype", "strides", "offset"):
            if (found := getattr(spec, what)) != (first := getattr(specs[0], what)):
                raise LaunchError(
                    f"The shard of rank {rank} has {what} {found}, and that of rank 0 has {first}; expected "
                    "the same shape, type, strides and offset from a 16-byte boundary on every rank."
                )
    nowhere = (0,) * len(shards)
    return Peers(0, nowhere, 0 if multicast else None, nowhere, DEFAULT_PAD_BYTES)


def _of_handle(shard: Any, handle: Any, multicast: bool | None) -> Peers:
    if kind_of(shard) != "torch" or not all(hasattr(handle, name) for name in _HANDLE):
        raise LaunchError(
            f"ParallelArray got a {type(shard).__name__} and a {type(handle).__name__}; expected a tensor in "
            "PyTorch's symmetric memory and the handle from its rendezvous, or only a list of arrays."
        )
    view, rank, buffers = view_of(shard, "The shard"), handle.rank, handle.buffer_ptrs
    _check_peers(handle)
    if view.gpu != handle.device.index:
        place = "the host" if view.gpu is None else f"GPU {view.gpu}"
        raise LaunchError(
            f"The shard is on {place}, but the handle's rank {rank} is on GPU {handle.device.index}."
        )
    # An empty tensor has no address, and nothing can be read through it.
    start = view.address - buffers[rank] if view.address else handle.offset
    _check_inside(view.spec, start, handle)
    if multicast and not handle.multicast_ptr:
        raise LaunchError(
            "multicast is True, but the handle has no multicast pointer: that takes a GPU for each rank, "
            "joined by NVSwitch. Leave multicast= out, and the same kernel uses the peers' pointers."
        )
    # PyTorch counts the peers' pointers from the start of the allocation, and this one from the tensor's.
    alias = handle.multicast_ptr - handle.offset + start
    return Peers(
        rank,
        tuple(buffer + start for buffer in buffers),
        alias if handle.multicast_ptr and multicast is not False else None,
        tuple(handle.signal_pad_ptrs),
        handle.signal_pad_size,
        start,
    )


def _check_peers(handle: Any) -> None:
    count = handle.world_size
    if not 0 <= handle.rank < count:
        raise LaunchError(f"The handle has rank {handle.rank}, and a world size of {count}.")
    for what, pointers in (("buffer", handle.buffer_ptrs), ("signal pad", handle.signal_pad_ptrs)):
        if len(pointers) != count:
            raise LaunchError(
                f"The handle has the {what}s of {len(pointers)} peers; expected {count}, one for each rank."
            )
        if not all(pointers):
            raise LaunchError(
                f"The handle has no pointer to the {what} of rank {list(pointers).index(0)}; expected every "
                "rank to be within reach of loads and stores, as the GPUs of one machine are."
            )


def _check_inside(spec: Spec, start: int, handle: Any) -> None:
    """Checks a shard that starts `start` bytes into the handle's buffer."""
    size, own = span(spec)[1], handle.buffer_ptrs[handle.rank]
    # In a pool, what lies before the handle's offset belongs to other tensors.
    is_inside = handle.offset <= start <= handle.buffer_size
    if size > (room := handle.buffer_size - start * is_inside):
        raise LaunchError(
            f"A shard of shape {spec.shape} and type {spec.dtype} spans {size:,} bytes, but the handle's "
            f"buffer has {room:,} for it; expected the tensor of that rendezvous, or a view of it."
        )
    if not is_inside:
        raise LaunchError(
            f"The shard is not the handle's own buffer: it starts at {own + start:#x}, and the buffer at "
            f"{own + handle.offset:#x}. Expected the tensor of that rendezvous or a view of it, not a copy."
        )


class ParallelCall:
    """A call of a kernel that has parallel arrays. Its first argument is a tuple, the launch's shape.

    `names` gives the name of each argument, from the number of positional ones and the keywords.
    """

    def __init__(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        names: Callable[[int, Sequence[str]], Sequence[str]],
    ) -> None:
        self._given, self._count, self._keywords = [*args, *kwargs.values()], len(args), tuple(kwargs)
        self._names = names
        self._arrays = {at: x for at, x in enumerate(self._given) if type(x) is ParallelArray}
        (first_at, first), *others = self._arrays.items()
        for at, other in others:
            if (other.rank, other.world_size) != (first.rank, first.world_size):
                raise LaunchError(
                    f"{self._name(at)} is {_place(other)}, but {self._name(first_at)} is {_place(first)}; "
                    "expected all parallel arrays to share their rank and world size."
                )
        self.is_simulated, self.world_size = first.rank is None, first.world_size
        self.rank = first.rank or 0
        """The rank of this process, or else the first."""

    @property
    def between_barriers(self) -> dict[str, bool]:
        """That option of each parallel array, by the name of its parameter."""
        return {self._name(at): array._between_barriers for at, array in self._arrays.items()}

    def of_rank(self, rank: int) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """A rank's arguments, with a shard for each parallel array. Its `Peers` join the first one."""
        given = self._given.copy()
        for at, array in self._arrays.items():
            peers, given[at] = array._peers, array.shard
            if self.is_simulated:
                peers = replace(peers, rank=rank)
            elif given[at].data_ptr() != peers.shards[rank] and given[at].numel():
                raise LaunchError(
                    f"The shard of {self._name(at)} is no longer the handle's own buffer: the tensor has "
                    "been given other memory since the ParallelArray was made."
                )
            given[0] += ((at, peers),)
        if self.is_simulated:
            given = [self._entry(at, x, rank) if isinstance(x, list) else x for at, x in enumerate(given)]
        return tuple(given[: self._count]), dict(zip(self._keywords, given[self._count :], strict=True))

    def _entry(self, at: int, entries: list[Any], rank: int) -> Any:
        if len(entries) != self.world_size:
            raise LaunchError(
                f"{self._name(at)} is a list of {len(entries)}; expected an entry for each of "
                f"{self.world_size} ranks."
            )
        return entries[rank]

    def _name(self, at: int) -> str:
        return self._names(self._count, self._keywords)[at]
