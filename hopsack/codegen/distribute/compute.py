"""Maps and reductions: evaluates a statement's values for a thread's points, and stores or folds them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import reduce

from hopsack.codegen.distribute import matrices, memory
from hopsack.codegen.distribute.cuts import when_cut
from hopsack.codegen.distribute.pairs import Pairs
from hopsack.codegen.distribute.points import Points, points_of
from hopsack.codegen.distribute.registers import find_registers, read_registers, written_registers
from hopsack.codegen.distribute.scans import scanned
from hopsack.codegen.distribute.scope import Scope
from hopsack.ir.bounds import least
from hopsack.ir.dtypes import bool_, float32, int32
from hopsack.ir.index import Condition, Index, symbols_in
from hopsack.ir.instructions import CP_ASYNC, LDMATRIX, STMATRIX
from hopsack.ir.kernel.statements import InlinePtx
from hopsack.ir.kernel.values import Call, Value, call, constant, join, pick
from hopsack.ir.launch import Scalar
from hopsack.ir.maths import identity
from hopsack.ir.order import operands_first
from hopsack.ir.symbols import SymbolKind
from hopsack.ir.tile import expressions as ex
from hopsack.ir.tile import statements as t

_FEW_POINTS = 8
"""Masking fewer points than this is cheaper than a branch."""
_EXACT_FLOAT32 = 2**24


def emit_map(scope: Scope, statement: t.Map, barrier: Callable[[], None]) -> None:
    """`barrier` emits one over the role, which a scan needs."""
    with points_of(scope, statement) as points:
        guards = [_store_guards(points, statement.tile, write) for write in statement.writes]
        if statement.instruction == CP_ASYNC:
            memory.copy_async(points, statement, guards[0])
            return
        evaluator = _Evaluator(points, statement, guards, barrier)
        if any(
            isinstance(s, t.Mma) and s.a.source is statement.writes[0].buffer for s in t.walk(scope.role.body)
        ):
            evaluator.pairs = Pairs.of(points, statement.writes[0].buffer.dtype, evaluator.value)
        is_whole = any(isinstance(write.buffer, t.Registers) for write in statement.writes) or any(
            isinstance(node, ex.Scanned) for node in ex.in_order(write.value for write in statement.writes)
        )
        for part in [evaluator] if is_whole else evaluator.by_vectors():
            _write(statement, part, guards)


def _write(statement: t.Map, evaluator: _Evaluator, guards: Sequence[Sequence[Condition]]) -> None:
    points, values = evaluator.points, evaluator.run([write.value for write in statement.writes])
    for write, value, own in zip(statement.writes, values, guards, strict=True):
        if write.expects:
            _trap_unless_expected(points, write)
        if isinstance(write.buffer, t.Registers):
            _assign(points, statement.tile, write, value)
        elif statement.instruction == STMATRIX:
            matrices.store_matrices(points, statement, value, own)
        elif write.atomic:
            memory.fold(points, write, value, own)
        else:
            memory.store(points, write, value, own)


def _trap_unless_expected(points: Points, write: t.Write) -> None:
    indices, builder = points.scope.indices, points.scope.builder
    exists = [guard for guard in write.guards if not SymbolKind.UNKNOWN.occurs_in(guard.index)]
    for condition in write.expects:
        rows = list(dict.fromkeys(points.guards([*exists, ~condition])))
        fails = indices.mask(rows) or constant(bool_, True)
        with builder.when(reduce(Value.__or__, (pick(fails, [at]) for at in range(fails.width)))):
            builder.add(InlinePtx((), "trap;", (), _raise_index_error))


def _raise_index_error() -> None:
    """What the simulator does in place of a trap."""
    raise IndexError("An index is out of range.")


def emit_reduce(scope: Scope, statement: t.Reduce) -> None:
    (write,) = statement.writes
    builder, register = scope.builder, scope.registers[write.buffer]
    with points_of(scope, statement) as points:
        evaluator = _Evaluator(points, statement, [write.guards])
        value, is_plain = write.value, register.width == 1 and not points.layout.primary
        if is_plain and isinstance(value, ex.Choose) and _is_neutral(value.args[1], statement.reducer):
            for part in evaluator.by_vectors():
                total = (_fold_peeled if points.is_peeled else _fold_masked)(statement.reducer, value, part)
                builder.assign(register, call(statement.reducer, register, total))
            return
        values = evaluator.run(value.args if statement.fused else (value,))
        layout = points.layout
        summed = {
            name
            for axis, value in layout.axes.items()
            if axis in statement.tile.reduced
            for name in value.symbols
        }
        if once := scope.indices.mask(points.guards(c for c in layout.primary if c.symbols & summed)):
            neutral = identity(statement.reducer, register.dtype)
            values = [builder.let(call("where", once, value, neutral)) for value in values]
        groups: dict[int, list[int]] = defaultdict(list)
        for point, target in enumerate(written_registers(points, write.buffer)):
            groups[target].append(point)
        # Term by term, with one element of each for every register.
        order = [point for term in zip(*groups.values(), strict=True) for point in term]
        terms = [pick(value, [point % value.width for point in order]) for value in values]
        count, total = len(groups), pick(register, list(groups))
        if statement.fused:
            for first in range(0, len(order), count):
                total = builder.let(
                    call("fma", *(pick(x, range(first, first + count)) for x in terms), total)
                )
        else:
            total = call(statement.reducer, total, _fold(scope, statement.reducer, terms[0], count))
        builder.assign(register, total, tuple(groups))


def _is_neutral(value: ex.Expr, reducer: str) -> bool:
    return isinstance(value, ex.Literal) and value.number == identity(reducer, value.dtype)


def _fold_peeled(reducer: str, masked: ex.Choose, evaluator: _Evaluator) -> Value:
    """Folds one masked vector. Its elements are masked one by one only in a thread where it is cut."""
    points, scope = evaluator.points, evaluator.scope
    rows, builder = points.guards(masked.conditions), scope.builder
    if len(set(rows)) == 1:
        return _fold_masked(reducer, masked, evaluator)
    value, neutral = evaluator.run(masked.args)
    value = pick(value, [point % value.width for point in range(points.count)])
    whole = scope.indices.test(guard for row in rows for guard in row)
    assert whole
    total = builder.declare(
        "total", value.dtype, 1, call("where", whole, _fold(scope, reducer, value, 1), neutral)
    )
    with when_cut(scope, rows, whole) as mask:
        assert mask
        builder.assign(total, _fold(scope, reducer, builder.let(call("where", mask, value, neutral)), 1))
    return total


def _fold_masked(reducer: str, masked: ex.Choose, evaluator: _Evaluator) -> Value:
    """Folds a masked value. Points that share a guard are folded first, so that one select serves them."""
    points, scope = evaluator.points, evaluator.scope
    value, neutral = evaluator.run(masked.args)
    runs: dict[tuple[Condition, ...], list[int]] = defaultdict(list)
    for point, guards in enumerate(points.guards(masked.conditions)):
        runs[guards].append(point % value.width)
    totals = join(*(_fold(scope, reducer, pick(value, run), 1) for run in runs.values()))
    if mask := scope.indices.mask(list(runs)):
        totals = scope.builder.let(call("where", mask, totals, neutral))
    return _fold(scope, reducer, totals, 1)


def _fold(scope: Scope, reducer: str, terms: Value, count: int) -> Value:
    """Folds `terms` down to `count` elements in pairs, which is quicker and more accurate than in a row."""
    while terms.width > count:
        half = terms.width // count // 2 * count
        pairs = call(reducer, pick(terms, range(half)), pick(terms, range(half, 2 * half)))
        odd = [pick(terms, range(2 * half, terms.width))] if terms.width > 2 * half else []
        terms = scope.builder.let(join(pairs, *odd))
    return terms


def _assign(points: Points, tile: t.Tile, write: t.Write, value: Value) -> None:
    scope, buffer = points.scope, write.buffer
    if write.updates:
        places = find_registers(points, tile, ex.Read(buffer.dtype, buffer, write.indices), write.guards)
    else:
        places = written_registers(points, buffer)
    sources = {target: point % value.width for point, target in enumerate(places)}
    targets = sorted(sources)
    value = pick(value, [sources[target] for target in targets])
    if buffer in scope.registers:
        scope.builder.assign(scope.registers[buffer], value, tuple(targets))
    else:
        scope.registers[buffer] = scope.builder.let(value, buffer.name)


def _mask_edge(points: Points, condition: Condition, value: Value, fill: Value) -> Value:
    """`value`, with `fill` where `condition` fails. A warp in which it never fails branches past that."""
    scope, builder = points.scope, points.scope.builder
    rows, lowest = points.guards([condition]), least_in_warp(points, condition)

    def masked(kept: Value) -> Value:
        mask = scope.indices.mask(rows)
        return call("where", mask, kept, fill) if mask else kept

    if not any(rows):
        return value
    if lowest is None or len(set(rows)) == 1 or len(rows) < _FEW_POINTS or (lowest < 0).always:
        return builder.let(masked(value))
    result = builder.declare("masked", value.dtype, points.count, value)
    with scope.when([lowest < 0]):
        builder.assign(result, masked(result))
    return result


def least_in_warp(points: Points, condition: Condition) -> Index | None:
    """An index that is negative if `condition` fails at any point of the warp."""
    return least(points.generic(condition.index), points.numbers.keys() | points.scope.lane.symbols)


def _is_exact(points: Points, value: Index, converted: ex.Expr) -> bool:
    """Whether an index that varies over the points becomes a float32 that holds any part of it exactly."""
    fits = converted.dtype is float32 and max(-value.lo, value.hi, abs(value.constant)) < _EXACT_FLOAT32 // 2
    return fits and len(set(points.each(value))) > 1


def _store_guards(points: Points, tile: t.Tile, write: t.Write) -> tuple[Condition, ...]:
    """The conditions for storing `write`. They pick one of the threads that compute the same element."""
    if isinstance(write.buffer, t.Registers):
        return write.guards
    layout = points.layout
    places = (*write.indices, *write.origin, *(guard.index for guard in write.guards))
    used = symbols_in(value.substitute(layout.axes) for value in places)
    used |= {digit.name for digit in getattr(write.buffer, "private_to", ())}
    digits = [digit for digit in (*tile.digits, *layout.digits) if digit.name in used]
    replica = points.scope.one_replica(digits, of_cluster=isinstance(write.buffer, t.Global))
    return (*write.guards, *(c for c in layout.primary if c.symbols <= used), *replica)


def _is_gathered(read: ex.Read) -> bool:
    return SymbolKind.UNKNOWN.occurs_in(*read.indices, *(guard.index for guard in read.guards))


class _Evaluator:
    """Turns a statement's expressions into values with an element for every point, or one for all."""

    def __init__(
        self,
        points: Points,
        statement: t.Compute,
        guards: Sequence[Sequence[Condition]],
        barrier: Callable[[], None] | None = None,
    ) -> None:
        self.barrier, self._guards = barrier, guards
        self.points, self.statement, self.scope = points, statement, points.scope
        shared = (guard for guard in guards[0] if all(guard in others for others in guards))
        self.matters = [guard for guard in shared if not SymbolKind.UNKNOWN.occurs_in(guard.index)]
        """The guards that all writes share. Where one of them fails, nothing is kept of a point."""
        # Replicas need not read what they will not store, and must not where an output overwrites it.
        keeps = any(isinstance(write.buffer, t.Registers) for write in statement.writes)
        own = {guard for write in statement.writes for guard in write.guards}
        self.worth_reading = [] if keeps else [guard for guard in self.matters if guard not in own]
        self.pairs: Pairs | None = None
        """If it is set, it computes what it can for two points at once."""
        self._values: dict[ex.Expr, Value] = {}

    def by_vectors(self) -> Iterator[_Evaluator]:
        """Yields this evaluator, or in a peeled tile one for each vector.

        Few values then live across the branches for cut vectors. The loads from the largest arrays still
        come first, and are all in flight together.
        """
        points, statement = self.points, self.statement
        if not points.is_peeled or len(points.local) < 2:
            yield self
            return
        loads = [read for read in statement.reads if isinstance(read.source, t.Global)]
        rank = max([len(x.indices) for x in statement.writes] + [len(x.indices) for x in statement.reads])
        ahead = [x for x in loads if len(x.indices) == rank and not _is_gathered(x)]
        loaded = dict(zip(ahead, self.run(ahead), strict=True))
        for number, vector in enumerate(points.vectors()):
            part, own = (
                _Evaluator(vector, statement, self._guards),
                range(number * vector.count, (number + 1) * vector.count),
            )
            part._values = {read: pick(x, own) if x.width > 1 else x for read, x in loaded.items()}
            yield part

    def run(self, roots: Sequence[ex.Expr]) -> list[Value]:
        values, pairs = self._values, self.pairs

        def needed(node: ex.Expr) -> Sequence[ex.Expr]:
            return () if node in values or (pairs and pairs.takes(node)) else node.args

        for node in operands_first(roots, needed):
            if node not in values and pairs and pairs.takes(node):
                values[node] = pairs.value(node)
            elif node not in values:
                values[node] = self._node(node, [values[arg] for arg in node.args])
        return [values[root] for root in roots]

    def value(self, node: ex.Expr) -> Value:
        return self.run([node])[0]

    def _node(self, node: ex.Expr, args: list[Value]) -> Value:
        points, builder, indices = self.points, self.scope.builder, self.scope.indices
        match node:
            case ex.Literal(dtype, number):
                return constant(dtype, number)
            case ex.ScalarArgument(dtype, name):
                return builder.parameter(Scalar(name, dtype))
            case ex.IndexValue(dtype, index):
                each = points.each(index)
                # Summed in its own type: unlike a position, a number need not fit the kernel's width.
                return indices.numbers(each if len(set(each)) > 1 else each[:1], dtype)
            case ex.Read(source=t.Registers()):
                return read_registers(points, self.statement.tile, node, self.matters)
            case ex.Read(source=t.SharedTile()) if self.statement.instruction == LDMATRIX:
                assert isinstance(self.statement, t.Map)
                return matrices.load_matrices(points, self.statement, node)
            case ex.Read():
                return memory.load(points, node, self.worth_reading)
            case ex.Mask(conditions=conditions):
                return reduce(lambda value, x: _mask_edge(points, x, value, args[1]), conditions, args[0])
            case ex.Apply(parts=(ex.IndexValue(index=index),), function="cast") if _is_exact(
                points, index, node
            ):
                # One conversion serves all points, since that instruction is several times slower than a sum.
                each = points.each(index)
                bases = {
                    x: indices.value(x, int32).astype(float32)
                    for x in dict.fromkeys(x - x.constant for x in each)
                }
                offsets = constant(float32, *(x.constant for x in each))
                return builder.let(join(*(bases[x - x.constant] for x in each)) + offsets)
            case ex.Choose(conditions=conditions):
                mask = indices.mask(points.guards(conditions))
                return builder.let(call("where", mask, *args)) if mask else args[0]
            case ex.Define():
                self._define(node, args[0])
                return args[0]
            case ex.Scanned():
                assert self.barrier
                return scanned(points, self.statement.tile, node, args[0], self.barrier)
            case ex.Given():
                return args[1]
            case ex.Apply():
                width = max(arg.width for arg in args)
                return builder.let(Call(node.dtype, width, node.function, tuple(args), node.fast))
            case _:
                raise TypeError(f"A {type(node).__name__} cannot be lowered to kernel IR.")

    def _define(self, node: ex.Define, value: Value) -> None:
        """Points that are sure to have one value share a symbol, so that their accesses can be vectors."""
        points, indices = self.points, self.scope.indices
        inputs = dict.fromkeys([*ex.indices_of([node]), *self.worth_reading] if value.width > 1 else ())
        columns = [points.each(x) if isinstance(x, Index) else points.guards([x]) for x in inputs]
        bound: dict[object, Index] = {}
        own = []
        for element in range(value.width):
            if (key := tuple(column[element] for column in columns)) not in bound:
                bound[key] = indices.bind("at", pick(value, [element]), node.symbol.hi)
            own.append(bound[key])
        points.defined[node.symbol.name] = own * (points.count // value.width)
