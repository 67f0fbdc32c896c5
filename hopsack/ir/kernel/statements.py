"""The statements of kernel IR. Those that stand for a PTX instruction carry its name and its rules.

Offsets count elements of the buffer's type. They are int32, or int64 into global memory, where
they may be negative. An access of `vector` elements takes one offset, and one element of the mask,
for each `vector` elements of its value; it spans at most 16 bytes and is aligned to its size.
A mask of width 1 covers all accesses, and one of None lets all through.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

from hopsack.ir.dtypes import DType
from hopsack.ir.errors import Location
from hopsack.ir.instructions import Eviction
from hopsack.ir.kernel.values import Register, Shared, Value
from hopsack.ir.launch import Launch, Pointer, ProgramSpec, TensorMap

Body: TypeAlias = "tuple[Statement, ...]"
AtomicOperation: TypeAlias = Literal["add", "minimum", "maximum", "exchange", "compare_and_swap"]
MultimemReducer: TypeAlias = Literal["add", "minimum", "maximum"]
MemoryScope: TypeAlias = Literal["gpu", "sys"]
"""The threads for which an access to global memory is atomic: those of one GPU, or those of all."""


@dataclass(frozen=True, eq=False)
class _Statement:
    location: Location | None = field(default=None, kw_only=True)
    """The user's line that this statement comes from."""


# Variables and control flow


@dataclass(frozen=True, eq=False)
class Let(_Statement):
    """Defines a register that never changes."""

    result: Register
    value: Value


@dataclass(frozen=True, eq=False)
class Declare(_Statement):
    """Defines a register that may change. Its elements are undefined until they are assigned."""

    register: Register


@dataclass(frozen=True, eq=False)
class Assign(_Statement):
    """Sets the listed elements of a declared register, or all. A value of width 1 is repeated."""

    register: Register
    value: Value
    elements: tuple[int, ...] | None = None


@dataclass(frozen=True, eq=False)
class If(_Statement):
    condition: Value
    body: Body
    otherwise: Body = ()


@dataclass(frozen=True, eq=False)
class For(_Statement):
    """`for counter in range(start, stop, step)`, bounds evaluated once; `step` > 0."""

    counter: Register
    start: Value
    stop: Value
    step: Value
    body: Body
    until: Value | None = None
    """A bool that is evaluated after each iteration, and ends the loop if it is true."""
    may_unroll: bool = False
    """Whether ptxas may unroll the loop. A schedule has already unrolled all that it wants."""


@dataclass(frozen=True, eq=False)
class Role(_Statement):
    """Code that only the listed warps run.

    Roles stand side by side and share no warp. They run at the same time. They stand at the top level, or
    in the branches that give each part of a launch its blocks and warps, but in no loop or other role.
    """

    name: str
    warps: range
    body: Body


# Memory


@dataclass(frozen=True, eq=False, kw_only=True)
class _Access(_Statement):
    """An access to memory. It may name its elements, so that the simulator and `debug` can check bounds."""

    index: Value | None = None
    shape: Value | None = None
    """The array's shape. Like `index`, it is int64, with an element for each axis."""
    run: int = 1
    """How many elements the access spans along the last axis, where `index` is a multiple of that."""


@dataclass(frozen=True, eq=False)
class Load(_Access):
    """Defines `result`. Elements that are masked off are zero."""

    result: Register
    buffer: Pointer | Shared
    offset: Value
    vector: int = 1
    mask: Value | None = None
    rank: Value | None = None
    """Whose memory is read, if not this thread's: one rank, or one for each access.

    In shared memory that is a block of the cluster, and in global memory one of the kernel's `ranks`.
    """
    multimem: MultimemReducer | None = None
    """Makes it `multimem.ld_reduce`, which folds the elements of every rank's shard with this function."""


@dataclass(frozen=True, eq=False)
class Store(_Access):
    buffer: Pointer | Shared
    offset: Value
    value: Value
    vector: int = 1
    mask: Value | None = None
    rank: Value | None = None
    multimem: bool = False
    """Makes it `multimem.st`, which writes to every rank's shard."""


@dataclass(frozen=True, eq=False)
class Atomic(_Access):
    """`atom.relaxed` on one element, which orders no other access. `result` is what was there, or zero."""

    result: Register
    buffer: Pointer | Shared
    offset: Value
    operation: AtomicOperation
    value: Value
    expected: Value | None = None
    """The bits that a compare-and-swap must find in order to replace them."""
    mask: Value | None = None
    rank: Value | None = None
    scope: MemoryScope = "gpu"


@dataclass(frozen=True, eq=False)
class Ballot(_Statement):
    """`vote.sync.ballot` over the whole warp: bit `i` of the uint32 `result` is lane `i`'s condition."""

    result: Register
    condition: Value


@dataclass(frozen=True, eq=False)
class InlinePtx(_Statement):
    """The user's own instructions, in which `$0` onwards stand for `results` and then `args`."""

    results: tuple[Register, ...]
    text: str
    args: tuple[Value, ...]
    model: Callable[..., Any] | None = field(default=None, repr=False)
    """What the simulator runs instead, on an array for each argument with an element for each thread."""


@dataclass(frozen=True, eq=False)
class Shuffle(_Statement):
    """`shfl.sync` over the whole warp, of any type: defines `result` as another lane's `value`."""

    result: Register
    value: Value
    mode: Literal["bfly", "idx"]
    lane: Value


@dataclass(frozen=True, eq=False)
class Stmatrix(_Statement):
    """`stmatrix.m8n8.b16` of 1, 2 or 4 matrices: `value` has two 16-bit elements for each.

    Lane `8 * i + r` gives the offset of row `r` of matrix `i`. Other lanes' offsets are ignored.
    """

    buffer: Shared
    offset: Value
    value: Value
    transpose: bool = False


@dataclass(frozen=True, eq=False)
class Ldmatrix(_Statement):
    """`ldmatrix.m8n8.b16`, the reverse of `Stmatrix`. `result` has 4 bytes for each matrix, in any type."""

    result: Register
    buffer: Shared
    offset: Value
    transpose: bool = False


# Barriers and fences


@dataclass(frozen=True, eq=False)
class Barrier(_Statement):
    """`barrier.sync`: waits until `threads` threads, in whole warps, reach barrier `name` (0 to 15)."""

    name: Value
    threads: int | None
    """None means the whole block, and then all its threads must reach this very statement."""


@dataclass(frozen=True, eq=False)
class BarrierArrive(_Statement):
    """`barrier.arrive`: counts whole warps among the `threads` that barrier `name` awaits, and goes on."""

    name: Value
    threads: int


@dataclass(frozen=True, eq=False)
class GridBarrier(_Statement):
    """Waits until every thread of a cooperative launch reaches this statement. Uses `GRID_BARRIER`."""


@dataclass(frozen=True, eq=False)
class WarpBarrier(_Statement):
    """`bar.warp.sync` over the whole warp."""


@dataclass(frozen=True, eq=False)
class ClusterArrive(_Statement):
    """`barrier.cluster.arrive`, with release semantics unless `relaxed`. Exited threads need not arrive."""

    relaxed: bool = False
    own_shared: bool = False
    """Releases only the block's own shared memory (`.sync_restrict`), and so waits for no global store."""


@dataclass(frozen=True, eq=False)
class ClusterWait(_Statement):
    """`barrier.cluster.wait.acquire`."""


@dataclass(frozen=True, eq=False)
class Mbarrier:
    """One of a buffer of mbarriers."""

    buffer: Shared
    slot: Value


@dataclass(frozen=True, eq=False)
class MbarrierInit(_Statement):
    barrier: Mbarrier
    count: int


@dataclass(frozen=True, eq=False)
class MbarrierArrive(_Statement):
    """`mbarrier.arrive`, once for each thread that runs it; with `.expect_tx` if `expect_bytes`."""

    barrier: Mbarrier
    expect_bytes: int = 0
    rank: Value | None = None
    """The block of the cluster that holds the barrier, if not this one."""
    cluster_scope: bool = False
    """`.release.cluster`, which hands this block's writes to another. Handing back reads needs none."""
    own_shared: bool = False
    """With `cluster_scope`, releases only the block's own shared memory, as in `ClusterArrive`."""


@dataclass(frozen=True, eq=False)
class MbarrierWait(_Statement):
    """Spins on `mbarrier.try_wait.parity` until the phase of this parity (0 or 1) is over."""

    barrier: Mbarrier
    parity: Value
    cluster_scope: bool = False
    """Adds `.acquire.cluster`, so that the thread sees what other blocks released."""


@dataclass(frozen=True, eq=False)
class TimedWait(_Statement):
    """An `MbarrierWait` that gives up after `seconds`, or once `alarm[alarm_offset]` is not 0."""

    result: Register
    """Whether the phase is over."""
    barrier: Mbarrier
    parity: Value
    cluster_scope: bool
    seconds: int
    alarm: Pointer
    alarm_offset: int


@dataclass(frozen=True, eq=False)
class Fence(_Statement):
    """`fence.proxy.async.shared::cta`, `fence.proxy.alias`, `fence.mbarrier_init`, or an acquire fence.

    The alias fence stands between a `multimem` access and an ordinary one to the same element.
    The last ends the thread's loads from peers. Without it, one whose value is not used yet can
    outlast a cluster barrier that is not a full release, and reach a block that has exited.
    """

    kind: Literal["proxy_async", "proxy_alias", "mbarrier_init", "peer_loads"]


# Flags between ranks


@dataclass(frozen=True, eq=False)
class Flag(_Statement):
    """A use of a word of a signal pad, which one rank raises and the pad's owner lowers. See `ir.peers`."""

    result: Register
    """The uint32 that was passed, or 0 if the thread gave up."""
    rank: Value
    """The rank at the other end."""
    number: Value
    of_barrier: bool = field(default=False, kw_only=True)
    """Whether `number` counts the barriers' flags, and not the user's."""
    carries: DType | None = field(default=None, kw_only=True)
    """The type of the number of which the signal is a piece, if it is one. Both ends must agree."""
    relaxed: bool = field(default=False, kw_only=True)
    """Leaves out the release or the acquire, so that only the value is passed."""
    scope: MemoryScope = field(default="sys", kw_only=True)
    seconds: int | None = field(default=None, kw_only=True)
    """If given, the thread gives up after so long, or once the log's alarm is raised."""


@dataclass(frozen=True, eq=False)
class RankSignal(Flag):
    """Waits until this rank's flag in the pad of `rank` is down, and raises it, with `atom.release.cas`."""

    value: Value
    """A uint32 that is not 0."""


@dataclass(frozen=True, eq=False)
class RankWait(Flag):
    """Waits until `rank` has raised its flag in this rank's pad, and lowers it, with `atom.acquire.exch`."""


# Asynchronous copies


@dataclass(frozen=True, eq=False)
class PrefetchTensorMap(_Statement):
    tensor_map: TensorMap


@dataclass(frozen=True, eq=False)
class TmaLoad(_Statement):
    """`cp.async.bulk.tensor` of one box into shared memory, once for each thread that runs it."""

    buffer: Shared
    offset: Value
    tensor_map: TensorMap
    coordinates: tuple[Value, ...]
    """The int32 coordinates of the box's first element, innermost axis first."""
    barrier: Mbarrier
    multicast: Value | None = None
    """An int32 bit mask of the ranks that receive the box, and count its bytes, at the same offsets."""
    eviction: Eviction = "normal"


@dataclass(frozen=True, eq=False)
class TmaStore(_Statement):
    """`cp.async.bulk.tensor` of one box out of shared memory, as part of the thread's next bulk group."""

    buffer: Shared
    offset: Value
    tensor_map: TensorMap
    coordinates: tuple[Value, ...]
    eviction: Eviction = "normal"


@dataclass(frozen=True, eq=False)
class BulkCommit(_Statement):
    """`cp.async.bulk.commit_group`."""


@dataclass(frozen=True, eq=False)
class BulkWait(_Statement):
    """`cp.async.bulk.wait_group.read`: all but the newest `pending` groups have read their source."""

    pending: int


@dataclass(frozen=True, eq=False)
class CpAsync(_Statement):
    """`cp.async` of 4, 8 or 16 bytes for each offset.

    `valid` is how many of the `vector` elements to read; the rest are written as zero. The source
    offset must be aligned even where it is 0. An access that is masked off does nothing.
    """

    buffer: Shared
    offset: Value
    source: Pointer
    source_offset: Value
    vector: int
    valid: Value | None = None
    mask: Value | None = None


@dataclass(frozen=True, eq=False)
class CpAsyncArrive(_Statement):
    """`cp.async.mbarrier.arrive.noinc`: one arrival, once all the thread's earlier `CpAsync` have landed."""

    barrier: Mbarrier


# Tensor cores


@dataclass(frozen=True, eq=False)
class Wgmma(_Statement):
    """`wgmma.mma_async` of shape 64 x `n` x 32 bytes, into `n / 2` elements of a declared register.

    `b` is a uint64 descriptor. So is `a`, unless it is a fragment: 16 bytes of type `a_dtype`, as a
    `Register` or a `Pick` of one. Operands of type float32 are read as tf32.
    """

    accumulator: Register
    first: int
    n: int
    a: Value
    b: Value
    a_dtype: DType
    b_dtype: DType
    accumulate: Value
    """A bool: if false, the product replaces the accumulator, which may then be undefined."""
    transpose_a: bool = False
    transpose_b: bool = False


@dataclass(frozen=True, eq=False)
class WgmmaFence(_Statement):
    """`wgmma.fence`, which orders earlier accesses to `registers` before the wgmmas that follow."""

    registers: tuple[Register, ...] = ()


@dataclass(frozen=True, eq=False)
class WgmmaCommit(_Statement):
    """`wgmma.commit_group`."""


@dataclass(frozen=True, eq=False)
class WgmmaWait(_Statement):
    """`wgmma.wait_group`. `registers` are the accumulators that it makes safe to touch."""

    pending: int
    registers: tuple[Register, ...] = ()


# Launch


@dataclass(frozen=True, eq=False)
class SetMaxRegisters(_Statement):
    """`setmaxnreg.inc` or `.dec`, which every thread of a warpgroup must run."""

    count: int
    increase: bool


@dataclass(frozen=True, eq=False)
class GridDependency(_Statement):
    """`griddepcontrol`. A dependent launch signals with `launch_dependents` only after its `wait`.

    Before the wait, it may touch global memory only to load arrays that the launch before does not write.
    """

    action: Literal["wait", "launch_dependents"]


@dataclass(frozen=True, eq=False)
class Abort(_Statement):
    """Ends a thread that has reported a fault. Barriers no longer wait for it, and order nothing."""


Statement: TypeAlias = (
    (Let | Declare | Assign | If | For | Role)
    | (Load | Store | Atomic | Ballot | InlinePtx | Shuffle | Stmatrix | Ldmatrix)
    | (Barrier | BarrierArrive | GridBarrier | WarpBarrier | ClusterArrive | ClusterWait | Fence)
    | (MbarrierInit | MbarrierArrive | MbarrierWait | TimedWait | RankSignal | RankWait)
    | (PrefetchTensorMap | TmaLoad | TmaStore | BulkCommit | BulkWait | CpAsync | CpAsyncArrive)
    | (Wgmma | WgmmaFence | WgmmaCommit | WgmmaWait)
    | (SetMaxRegisters | GridDependency | Abort)
)
"""The union is closed, so mypy names every `match` that a new statement has to be added to."""


@dataclass(frozen=True, eq=False)
class Kernel:
    launch: Launch
    buffers: tuple[Shared, ...]
    body: Body
    min_blocks: int = 1
    """How many blocks must fit on a multiprocessor, which caps the registers of each."""
    ranks: int = 0
    """How many ranks run the kernel together; 0 if it takes no parallel array."""


@dataclass(frozen=True, eq=False)
class Module:
    """A whole program, with one kernel for each of `spec.launches`."""

    spec: ProgramSpec
    kernels: tuple[Kernel, ...]


def walk(body: Body) -> Iterator[Statement]:
    """Every statement in `body`, each before those inside it."""
    for statement in body:
        yield statement
        if isinstance(statement, If | For | Role):
            yield from walk(statement.body)
        if isinstance(statement, If):
            yield from walk(statement.otherwise)


def is_multimem(statement: Statement) -> bool:
    return isinstance(statement, Load | Store) and bool(statement.multimem)


def arrays_written(body: Body) -> dict[str, Location | None]:
    """The arrays in global memory that `body` writes, each with the line of its last write."""
    written = {}
    for statement in walk(body):
        if isinstance(statement, Store | Atomic) and isinstance(statement.buffer, Pointer):
            written[statement.buffer.name] = statement.location
        elif isinstance(statement, TmaStore):
            written[statement.tensor_map.array] = statement.location
    return written


def rewrite(body: Body, change: Callable[[Statement], Body]) -> Body:
    """`body` with every statement that has no body of its own replaced by `change` of it."""
    result: list[Statement] = []
    for statement in body:
        if isinstance(statement, If):
            branches = rewrite(statement.body, change), rewrite(statement.otherwise, change)
            result.append(replace(statement, body=branches[0], otherwise=branches[1]))
        elif isinstance(statement, For | Role):
            result.append(replace(statement, body=rewrite(statement.body, change)))
        else:
            result.extend(change(statement))
    return tuple(result)
