"""Deals the points of every tile out to threads.

    tile i < 1024:       =>     tile i < 1024:
      y[i] = x[i]                 # i = 4*(128*step + thread) + v, with step < 2, v < 4
                                  y[i] = x[i]

wgmma and thread bindings fix a layout. An open tile adopts that of the registers it reads, or else
that of the statement which reads its own; failing both it is spread, coalesced. Nothing is ever
converted: where two layouts disagree, `distribute` finds the element missing and says so.

Loops whose symbols pick registers are marked unrolled here.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from math import gcd, prod

import numpy as np

from hopsack.codegen.fragments import accumulator_layout, operand_layout, thread_digit
from hopsack.ir.errors import ScheduleError
from hopsack.ir.index import Condition, Index, symbols_in, undecided
from hopsack.ir.points import every_point
from hopsack.ir.target import BANK_BYTES, VECTOR_BYTES
from hopsack.ir.tile import statements as t
from hopsack.ir.tile.layouts import Digit, Layout, RegisterLayout, flatten

MAX_REGISTER_ELEMENTS = 1024
"""The most elements of one stage that a thread may hold in registers."""
MAX_UNROLL = 1024
"""The most iterations that an unrolled loop may have."""
_UNBOUNDED = 2**30
"""A count of elements from here on can only come from a run-time size that has no bound."""


def assign_layouts(kernel: t.TileKernel) -> t.TileKernel:
    assignment = _Assignment(kernel)
    assignment.run()
    picking = {name for s in t.computes(kernel.body) for name in _register_symbols(s)}
    picking |= {digit.name for held in assignment.registers.values() for digit in held.local}

    def finish(statement: t.Statement) -> t.Body:
        if isinstance(statement, t.Loop) and (statement.unrolled or statement.symbol.name in picking):
            if statement.extent.hi > MAX_UNROLL:
                raise ScheduleError(
                    f"Loop {statement.symbol} must be unrolled, but has up to {statement.extent.hi:,} "
                    f"iterations; the limit is {MAX_UNROLL:,}. Split it, and place any stages that it keeps "
                    "in registers further in.",
                    kernel.location,
                )
            return (replace(statement, unrolled=True),)
        if isinstance(statement, t.Combine):
            across = _summed_digits(statement.tile, assignment.layouts[statement.tile])
            across = tuple(d for d in across if not (statement.is_within_tile and d in statement.tile.digits))
            return (replace(statement, across=across),) if across else ()
        return (statement,)

    kernel = kernel.with_body(t.rewrite(kernel.body, finish))
    return replace(kernel, layouts=assignment.layouts, registers=assignment.registers)


def _summed_digits(tile: t.Tile, layout: Layout) -> tuple[Digit, ...]:
    """The threads and ranks that hold parts of one sum."""
    names = symbols_in(value for name, value in layout.axes.items() if name in tile.reduced) | tile.reduced
    return tuple(d for d in (*tile.digits, *layout.digits) if d.unit != "local" and d.name in names)


def _register_symbols(statement: t.Compute) -> set[str]:
    """The symbols that pick a register in a statement, other than its own axes."""
    return symbols_in(statement.register_indices) - {axis.name for axis in statement.tile.axes}


class _Assignment:
    """Settles the `layouts` of a kernel's tiles one by one, and with them those of its `registers`."""

    def __init__(self, kernel: t.TileKernel) -> None:
        self.kernel = kernel
        self.statements: list[t.Compute] = [
            s for s in t.computes(kernel.body) if not isinstance(s, t.Transfer)
        ]
        self.reads = {statement: statement.reads for statement in self.statements}
        self.serial = {
            s.symbol.name: Digit(s.symbol, "local") for s in t.walk(kernel.body) if isinstance(s, t.Loop)
        }
        self.layouts: dict[t.Tile, Layout] = {}
        self.registers: dict[t.Buffer, RegisterLayout] = {}

    def run(self) -> None:
        for statement in self.statements:
            if isinstance(statement, t.Mma):
                self._decide(statement, accumulator_layout(statement))
            elif statement.tile not in self.layouts and not (statement.tile.is_open and statement.tile.axes):
                self._decide(statement, self._spread(statement, Layout((), {}), team=1))
        while waiting := [s for s in self.statements if s.tile not in self.layouts]:
            following = next(((s, found) for s in waiting if (found := self._follow_operands(s))), None)
            if following:
                self._decide(*following)
                continue
            # A plain reduction does best to take the layout that its operand gets from other readers.
            eager = [s for s in waiting if not isinstance(s, t.Reduce) or s.fused]
            last = ([s for s in eager if not s.writes[0].updates] or waiting)[-1]
            self._decide(last, self._follow_readers(last) or self._spread(last, Layout((), {})))

    def _decide(self, statement: t.Compute, layout: Layout) -> None:
        """Settles the layout of all statements on this one's tile, and of the registers that they define."""
        self.layouts[statement.tile] = layout
        for write in (x for other in self.statements if other.tile is statement.tile for x in other.writes):
            if isinstance(buffer := write.buffer, t.Registers) and not write.updates:
                at = tuple(value.substitute(layout.axes) for value in write.indices)
                valid = undecided(guard.substitute(layout.axes) for guard in write.guards)
                used = symbols_in((*at, *valid))
                known = {d.name: d for d in (*self.serial.values(), *statement.tile.digits, *layout.digits)}
                digits = tuple(digit for name, digit in known.items() if name in used)
                primary = tuple(condition for condition in layout.primary if condition.symbols <= used)
                found = self.registers[buffer] = RegisterLayout(digits, at, primary, valid)
                if not used <= known.keys() or found.size > MAX_REGISTER_ELEMENTS:
                    is_bounded = used <= known.keys() and found.size < _UNBOUNDED
                    count = f"{found.size:,}" if is_bounded else "unboundedly many"
                    raise ScheduleError(
                        f"Each thread would hold {count} elements of {statement.tile.stage} in registers; "
                        f"the limit is {MAX_REGISTER_ELEMENTS:,}. Give it a smaller tile, as by placing it "
                        "further in, or bind more threads.",
                        buffer.location,
                    )

    def _follow_operands(self, statement: t.Compute) -> Layout | None:
        """A layout in which each thread computes from the registers that it holds, if there is one."""
        options = []
        for read in self.reads[statement]:
            if isinstance(read.source, t.Registers) and (held := self.registers.get(read.source)):
                primary = (*held.primary, *held.valid)
                layout = self._adopt(statement, read.indices, held.coordinates, held.digits, primary)
                if layout and _is_exact(statement.tile, layout):
                    options.append(layout)
        extents = {axis.name: axis.extent for axis in statement.tile.axes}
        best = max(options, key=lambda layout: prod(extents[name] for name in layout.axes), default=None)
        return best and self._spread(statement, best)

    def _follow_readers(self, statement: t.Compute) -> Layout | None:
        """A layout in which each thread computes the registers that it will read, if that is settled."""
        writes = {write.buffer: write for write in statement.writes if isinstance(write.buffer, t.Registers)}
        for reader in reversed(self.statements):
            for read in self.reads[reader]:
                if (
                    isinstance(read.source, t.Registers)
                    and read.source in writes
                    and reader.tile in self.layouts
                ):
                    theirs = (
                        operand_layout(reader) if isinstance(reader, t.Mma) else self.layouts[reader.tile]
                    )
                    wanted = [value.substitute(theirs.axes) for value in read.indices]
                    digits = (*self.serial.values(), *reader.tile.digits, *theirs.digits)
                    layout = self._adopt(
                        statement, writes[read.source].indices, wanted, digits, theirs.primary
                    )
                    stores = len(writes) < len(statement.writes)
                    folds = layout and not statement.tile.reduced.isdisjoint(layout.axes)
                    if layout and (not (stores or folds) or _is_exact(statement.tile, layout)):
                        return self._spread(statement, layout, team=1)
        return None

    def _adopt(
        self,
        statement: t.Compute,
        mine: Sequence[Index],
        theirs: Sequence[Index],
        digits: Sequence[Digit],
        primary: Sequence[Condition],
    ) -> Layout | None:
        """A layout under which the coordinates `mine`, of the tile's axes, are `theirs`, of `digits`."""
        tile = statement.tile
        axes: dict[str, Index] = {}
        conditions = list(primary)
        for own, other in zip(mine, theirs, strict=True):
            for axis in tile.axes:
                part, rest = own.partition([axis.name])
                step = part.divisor
                if axis.name not in axes and step and part is axis.symbol * step:
                    axes[axis.name] = other // step % axis.extent
                    if rest.hi < step:
                        conditions.append(other < step * axis.extent)
        used = symbols_in(axes.values())
        if not axes or not used <= {digit.name for digit in digits}:
            return None
        fresh = {
            d.name: self._local(d.name, d.extent, d.unrolled)
            for d in digits
            if d.unit == "local" and d.name in used
        }
        renamed = {name: digit.symbol for name, digit in fresh.items()}
        layout = self._tidy(
            Layout(
                tuple(dict.fromkeys(fresh.get(digit.name, digit) for digit in digits if digit.name in used)),
                {name: value.substitute(renamed) for name, value in axes.items()},
                undecided(condition.substitute(renamed) for condition in conditions),
            )
        )
        vectors = symbols_in(value for name, value in layout.axes.items() if name in tile.vectorized)
        if any(digit.name in vectors and digit.unit != "local" for digit in layout.digits):
            return None
        only_global = all(not isinstance(write.buffer, t.SharedTile) for write in statement.writes)
        fits = all(
            _are_disjoint(d for d in (*tile.digits, *layout.digits) if d.unit == u)
            for u in ("thread", "rank")
        )
        return layout if fits and (only_global or not layout.of_unit("rank")) else None

    def _spread(self, statement: t.Compute, layout: Layout, team: int | None = None) -> Layout:
        """Completes `layout`, dealing the remaining axes over the threads that it leaves together."""
        tile = statement.tile
        team = team or min([tile.team, *(digit.stride for digit in layout.of_unit("thread"))])
        rest = [axis for axis in tile.axes if axis.name not in layout.axes]
        free = [axis for axis in rest if not axis.unrolled and axis.name not in tile.reduced and team > 1]
        kept = {
            axis.name: self._local(axis.name, axis.extent, axis.unrolled) for axis in rest if axis not in free
        }
        axes = {**layout.axes, **{name: digit.symbol for name, digit in kept.items()}}
        digits, primary = [*layout.digits], [*layout.primary]
        if free:
            points = prod(axis.extent for axis in free)
            width = 1 if tile.vectorized else _vector_width(statement, free[-1].extent, points // team)
            vectors = points // width
            thread = thread_digit(1, min(team, vectors))
            step, element = (
                self._local("step", -(-vectors // thread.extent)),
                self._local("v", width, unrolled=True),
            )
            number = step.symbol * thread.extent + thread.symbol
            primary.append(number < vectors)
            flat = number % vectors * width + element.symbol
            for axis in reversed(free):
                axes[axis.name], flat = flat % axis.extent, flat // axis.extent
            digits += [digit for digit in (thread, step, element) if digit.extent > 1]
        ordered = {axis.name: axes[axis.name] for axis in tile.axes}
        return self._tidy(Layout((*digits, *kept.values()), ordered, undecided(primary)))

    def _local(self, name: str, extent: int, unrolled: bool = False) -> Digit:
        fresh = self.kernel.names.new(name.partition(".")[0] + "." + (name.partition(".")[2] or "e"))
        return replace(Digit.of(fresh, extent, "local"), unrolled=unrolled)

    def _tidy(self, layout: Layout) -> Layout:
        """Cuts digits in two where they are divided, and drops those that no axis depends on."""
        for name, base in _divisions(layout.axes.values()):
            digit = next((d for d in layout.digits if d.name == name and d.unit != "rank"), None)
            if digit is None or (digit.extent % base and digit.unit != "local"):
                continue
            if digit.unit == "local":
                high = self._local(name, -(-digit.extent // base), digit.unrolled)
                low = self._local(name, base, digit.unrolled)
            else:
                high, low = (
                    thread_digit(digit.stride * base, digit.extent // base),
                    thread_digit(digit.stride, base),
                )
            cut = {name: high.symbol * base + low.symbol}
            axes = {axis: value.substitute(cut) for axis, value in layout.axes.items()}
            if digit.extent % base == 0 or high.name not in symbols_in(axes.values()):
                digits = tuple(part for d in layout.digits for part in ((high, low) if d == digit else (d,)))
                return self._tidy(Layout(digits, axes, undecided(c.substitute(cut) for c in layout.primary)))
        used = symbols_in(layout.axes.values())
        digits = tuple(digit for digit in layout.digits if digit.name in used)
        return Layout(digits, layout.axes, tuple(c for c in layout.primary if c.symbols <= used))


def _divisions(values: Iterable[Index]) -> Iterator[tuple[str, int]]:
    """Each lone symbol that is divided by a number, with that number."""
    for atom in (atom for value in values for atoms, _ in value.terms for atom in atoms):
        if atom.op in ("div", "mod"):
            dividend, divisor = atom.args
            if dividend.atom and not dividend.atom.args and divisor.value:
                yield dividend.name, divisor.value
        yield from _divisions(atom.args)


def _vector_width(statement: t.Compute, row: int, per_thread: int) -> int:
    """The elements of a thread's vector: as many as one access takes, unless threads would then go idle."""
    buffers = [*t.buffers_read([statement]), *t.buffers_written([statement])]
    itemsize = max((b.dtype.itemsize for b in buffers if not isinstance(b, t.Registers)), default=BANK_BYTES)
    width = gcd(row, VECTOR_BYTES // itemsize)
    is_async = isinstance(statement, t.Map) and statement.instruction is not None
    while width > max(per_thread, 1) and not is_async:
        width //= 2
    return width


def _are_disjoint(digits: Iterable[Digit]) -> bool:
    return all(
        low.span <= high.stride for low, high in pairwise(sorted(digits, key=lambda digit: digit.stride))
    )


def _is_exact(tile: t.Tile, layout: Layout) -> bool:
    """Whether `layout` takes each point of its axes once, and no thread digit mixes kept and summed axes."""
    summed = symbols_in(value for name, value in layout.axes.items() if name in tile.reduced)
    mixed = summed & symbols_in(value for name, value in layout.axes.items() if name not in tile.reduced)
    if any(digit.name in mixed and (digit.unit != "local" or layout.primary) for digit in layout.digits):
        return False
    if any(c.symbols & summed and c.symbols - summed for c in layout.primary):
        return False
    shape = [axis.extent for axis in tile.axes if axis.name in layout.axes]
    flat = flatten([layout.axes[axis.name] for axis in tile.axes if axis.name in layout.axes], shape)
    points = every_point(digit.symbol for digit in layout.digits)
    if points is None:
        return False
    found, *masks = np.broadcast_arrays(
        flat.evaluate(points),
        True,
        *(c.evaluate(points) for c in layout.primary),
        *(np.ones_like(p, bool) for p in points.values()),
    )
    return bool((np.bincount(found[np.all(masks, axis=0)], minlength=prod(shape)) == 1).all())
