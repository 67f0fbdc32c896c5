"""What a role knows at one point of its program: who its threads are, and what each symbol stands for."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

from hopsack.codegen.distribute.indices import Indices
from hopsack.codegen.requirements import Requirements
from hopsack.ir.index import ZERO, Condition, Index, undecided
from hopsack.ir.kernel.builder import KernelBuilder
from hopsack.ir.kernel.collectives import Team
from hopsack.ir.kernel.values import CLUSTER_RANK, LANE, WARP_INDEX, Register, Shared
from hopsack.ir.target import WARP
from hopsack.ir.tile import statements as t
from hopsack.ir.tile.layouts import Digit, first_replica, flatten


class Scope:
    def __init__(
        self,
        builder: KernelBuilder,
        kernel: t.TileKernel,
        role: t.Role,
        shared: Mapping[t.Buffer, Shared],
        requirements: Requirements,
        wide: bool,
    ) -> None:
        self.builder, self.kernel, self.role, self.shared = builder, kernel, role, shared
        self.requirements = requirements
        self.indices = Indices(builder, requirements, kernel, wide)
        warps = role.threads // WARP
        warp = WARP_INDEX - role.first // WARP if role.first else WARP_INDEX
        in_role = self.indices.bind("warp", warp, warps * role.ways - 1)
        self.way = in_role // warps
        """Which of the sets of warpgroups that take turns this thread is in."""
        self.warp = self.indices.bind("warp", self.indices.value(in_role % warps), warps - 1)
        self.lane = self.indices.bind("lane", LANE, WARP - 1)
        self.rank = self.indices.bind("rank", CLUSTER_RANK, kernel.cluster - 1)
        self.thread = self.warp * WARP + self.lane
        self.symbols: dict[str, Index] = self.of_digits(kernel.digits)
        self.registers: dict[t.Buffer, Register] = {}
        self.slots: dict[t.Buffer, Index] = {}
        self.is_alone = False
        """Whether only the role's first thread is running."""
        self.elements = 0
        """How many tile elements have been written out, as a measure of code size."""

    @property
    def team(self) -> Team:
        """All the role's threads, with those of the sets that take turns."""
        role = self.role
        return Team(self.indices.value(self.way * role.threads + self.thread), role.threads * role.ways)

    def of_digits(self, digits: Iterable[Digit]) -> dict[str, Index]:
        who = {"thread": self.thread, "rank": self.rank}
        return {d.name: who[d.unit] // d.stride % d.extent for d in digits if d.unit != "local"}

    def here(self, value: Index) -> Index:
        """An index of tile IR, with each symbol replaced by what it stands for at this point."""
        return value.substitute(self.symbols)

    def holds(self, conditions: Iterable[Condition]) -> tuple[Condition, ...]:
        """Conditions of tile IR in this scope's symbols, without those that are sure to hold."""
        return undecided(condition.substitute(self.symbols) for condition in conditions)

    @contextmanager
    def binding(self, symbols: Mapping[str, Index]) -> Iterator[None]:
        outer, self.symbols = self.symbols, {**self.symbols, **symbols}
        yield
        self.symbols = outer

    def when(self, conditions: Iterable[Condition]) -> AbstractContextManager[None]:
        """Opens a branch on `conditions`, which must already be in this scope's symbols (see `holds`)."""
        test = self.indices.test(conditions)
        return self.builder.when(test) if test else nullcontext()

    def first_thread(self, *conditions: Condition) -> AbstractContextManager[None]:
        return self.when(conditions if self.is_alone else [self.thread < 1, *conditions])

    def one_replica(self, digits: Iterable[Digit], *, of_cluster: bool) -> tuple[Condition, ...]:
        """Picks one of the threads that agree on `digits`, in each block or in the whole cluster."""
        digits = list(dict.fromkeys(digits))
        picked = first_replica((digit for digit in digits if digit.unit == "thread"), self.thread)
        return picked + first_replica((d for d in digits if d.unit == "rank"), self.rank) * of_cluster

    def shared_offset(
        self, tile: t.SharedTile, coordinates: Sequence[Index], *, swizzled: bool = True
    ) -> Index:
        """The offset of an element in this thread's copy of the current slot, still in tile IR's symbols."""
        layout, ring = self.kernel.shared[tile], self.kernel.ring_of(tile)
        own = [digit.symbol for digit in tile.private_to]
        way = ZERO if ring and ring.specialized else self.way
        sizes = [1, ring.stages if ring else 1, *(digit.extent for digit in tile.private_to)]
        copy = flatten([way, self.slots.get(tile, ZERO), *own], sizes)
        return copy * layout.size + layout.offset(coordinates, swizzled=swizzled)
