"""The choices that the matmul scheduler makes, any of which a user can pin."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, fields
from typing import Literal

from hopsack.ir.errors import ScheduleError
from hopsack.ir.target import SWIZZLES

_CHOICES: dict[str, tuple[object, ...]] = {
    "smem_swizzle": SWIZZLES,
    "store": ("tma", "direct", "staged"),
    "load": ("tma", "threads", "copy"),
    "epilogue_load": ("tma", "direct"),
    "split_k_through": ("cluster", "workspace", "stream"),
}
_LENGTHS = {"tile": 3, "cluster": 2}
_COUNTS = ("stages", "split_k", "tile_group", "warpgroups")


@dataclass(frozen=True, kw_only=True, repr=False)
class MatmulParams:
    """Pins some choices of the matmul scheduler, when passed as `schedule=` to `hs.jit` or `hs.compile`.

    A field that is None is left to the scheduler. Any other is honoured, or refused with a `ScheduleError`.
    It is never ignored. `plan.kernels[i].params` has the choices that were made for a kernel.
    """

    tile: tuple[int, int, int] | None = None
    """The tile `(m, n, k)`: what one block computes of M and N, and how much of K it loads at a time."""
    stages: int | None = None
    """How many slots the ring of operand tiles has."""
    smem_swizzle: int | None = None
    """The swizzle in bytes (0, 32, 64 or 128) of the operand tiles and the staged result. By default, each
    tile gets the widest that divides its rows."""
    warp_specialized: bool | None = None
    """Whether warps of their own load the operands."""
    persistent: bool | None = None
    """Whether a block takes one tile after another."""
    pingpong: bool | None = None
    """Whether two teams of warpgroups take whole tiles in turn, which hides each one's epilogue."""
    cluster: tuple[int, int] | None = None
    """How many blocks along M and along N share their loads by multicast."""
    split_k: int | None = None
    """How many blocks share the sum of one tile."""
    split_k_through: Literal["cluster", "workspace", "stream"] | None = None
    """Where the blocks that share a sum add up their parts: in each other's shared memory ("cluster"), or in
    a second kernel ("workspace"). "stream" is the latter with stream-K: all blocks take equally many steps,
    and `split_k` is only a bound."""
    store: Literal["tma", "direct", "staged"] | None = None
    """How results are stored: through shared memory and TMA ("tma"), straight from registers ("direct"), or
    through shared memory with plain stores ("staged")."""
    load: Literal["tma", "threads", "copy"] | None = None
    """How the operands that TMA cannot take are loaded, or all operands if it can take them all. "threads"
    uses cp.async or plain loads, "copy" first writes them to padded arrays, and "tma" refuses them."""
    prologue: bool | None = None
    """Whether arithmetic on an operand is done in registers, after TMA has loaded its source."""
    epilogue_load: Literal["tma", "direct"] | None = None
    """Whether TMA ("tma") or plain loads ("direct") bring the matrices that the epilogue reads, and its
    vectors along wgmma's N."""
    swap: bool | None = None
    """Whether the second operand is wgmma's A, which lets M be any multiple of 8."""
    warpgroups: int | None = None
    """How many warpgroups share one tile."""
    tile_group: int | None = None
    """How many tiles along M make one band. Tiles are visited band by band, which keeps operands in the
    L2."""
    launch_early: bool | None = None
    """Whether the kernel may start before the one ahead of it ends (programmatic dependent launch)."""

    def __post_init__(self) -> None:
        for name, value in self.pinned().items():
            if name in _LENGTHS:
                wanted = f"{_LENGTHS[name]} positive whole numbers"
                valid = (
                    isinstance(value, list | tuple)
                    and len(value) == _LENGTHS[name]
                    and all(map(_counts, value))
                )
                object.__setattr__(self, name, tuple(value) if isinstance(value, list) else value)
            elif name in _CHOICES:
                wanted = f"one of {_CHOICES[name]}"
                valid = isinstance(value, Hashable) and value in _CHOICES[name] and value is not False
            elif name in _COUNTS:
                wanted, valid = "a positive whole number", _counts(value)
            else:
                wanted, valid = "True or False", isinstance(value, bool)
            if not valid:
                raise ScheduleError(f"MatmulParams.{name} is {value!r}; expected {wanted}, or None.")

    def pinned(self) -> dict[str, object]:
        """The fields that are not None, by name."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if value is not None}

    def __repr__(self) -> str:
        return f"MatmulParams({', '.join(f'{name}={value!r}' for name, value in self.pinned().items())})"


def _counts(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value > 0
