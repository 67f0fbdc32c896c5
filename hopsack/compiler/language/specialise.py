"""Compiles a kernel's function for the types of one call, and fits the result to a launch's sizes."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from hopsack.codegen.instrument import instrument
from hopsack.compiler.compiled import Kernels
from hopsack.compiler.debugging import Debug
from hopsack.compiler.language.arrays import Memory, Size
from hopsack.compiler.language.calls import invoke
from hopsack.compiler.language.trace import Trace, describe
from hopsack.compiler.language.world import declare_shard
from hopsack.compiler.unit import WrittenUnit
from hopsack.ir.arrays.views import dense_strides
from hopsack.ir.dtypes import DType, int32, int64
from hopsack.ir.errors import DefinitionError, Error, LaunchError, Location
from hopsack.ir.index import ONE, Index, index, symbol
from hopsack.ir.kernel import ranks
from hopsack.ir.kernel import statements as st
from hopsack.ir.kernel.builder import KernelBuilder
from hopsack.ir.kernel.values import Shared
from hopsack.ir.kernel.verify import verify
from hopsack.ir.launch import GRID_BARRIER, Array, Computed, Pointer, ProgramSpec, Scalar, stride_symbol
from hopsack.ir.peers import FLAGS, pad_bytes_for
from hopsack.ir.specs import Spec
from hopsack.ir.target import VECTOR_BYTES, Target


@dataclass(frozen=True)
class ArrayType:
    """The properties of an array that a kernel is compiled for."""

    dtype: DType
    rank: int
    has_dense_rows: bool
    alignment: int
    world_size: int = 0
    """How many ranks have a shard of it, if it is a parallel array."""
    has_multicast: bool = False

    @staticmethod
    def of(spec: Spec) -> ArrayType:
        strides = spec.strides or dense_strides(spec.shape)
        steps = [stride if size > 1 else 0 for size, stride in zip(spec.shape, strides, strict=True)]
        dense = not steps or steps[-1] == 1 or spec.shape[-1] <= 1
        alignment = math.gcd(VECTOR_BYTES // spec.dtype.itemsize, spec.offset, *steps[:-1])
        return ArrayType(spec.dtype, len(spec.shape), dense, alignment if dense else 1)


@dataclass(frozen=True)
class ScalarType:
    dtype: DType
    weak: bool


class Specialised:
    """A function as kernel IR, for one set of types.

    `arguments` has a type in place of each run-time one. The last of them are passed by `keywords`.
    """

    def __init__(
        self,
        function: Any,
        arguments: Mapping[str, Any],
        keywords: Sequence[str],
        *,
        block: int,
        cluster: int,
        wide: bool,
        debug: Debug,
    ) -> None:
        name = (
            function.__name__ if re.fullmatch(r"[A-Za-z]\w*|_\w+", function.__name__, re.ASCII) else "kernel"
        )
        arrays = [x for x in arguments.values() if isinstance(x, ArrayType)]
        world_size = max((x.world_size for x in arrays), default=0)
        builder = KernelBuilder(name, block=block, cluster=cluster, ranks=world_size)
        builder.location = Location(function.__code__.co_filename, function.__code__.co_firstlineno)
        trace, self._debug = Trace(builder, int64 if wide else int32, debug=bool(debug)), debug
        inputs: list[Array | Scalar] = []
        values = [_declare(trace, name, argument, inputs) for name, argument in arguments.items()]
        count = len(values) - len(keywords)
        _run(
            trace,
            lambda: invoke(function, *values[:count], **dict(zip(keywords, values[count:], strict=True))),
        )

        kernel = ranks.finish(builder.finish(ONE), has_multicast=any(x.has_multicast for x in arrays))
        static = -(-builder.shared_bytes // VECTOR_BYTES) * VECTOR_BYTES
        moved = {buffer: replace(buffer, start=static) for buffer in trace.dynamic}
        kernel = _with_buffers(kernel, moved, static, keep_addresses=False)
        self._dynamic = {moved[buffer]: extent for buffer, extent in trace.dynamic.items()}
        self._shared_bytes = trace.dynamic_bytes + static
        verify(kernel)
        counter = Array(GRID_BARRIER.name, GRID_BARRIER.dtype, (index(2),), (ONE,))
        temporaries = (*trace.temporaries, *[counter] * (GRID_BARRIER in kernel.launch.arguments))
        mutated = frozenset(st.arrays_written(kernel.body).keys() & {item.name for item in inputs})
        spec = ProgramSpec(tuple(inputs), (), (kernel.launch,), temporaries, mutated=mutated)
        module = st.Module(spec, (kernel,))
        self.module = instrument(module, nan=debug == "nan") if debug else module

    @cached_property
    def kernels(self) -> Kernels:
        return _Written(self.module, lines=bool(self._debug))

    def sized(self, grid: int, values: Mapping[str, int], target: Target) -> Sized:
        placed = {}
        for buffer, (start, count) in self._dynamic.items():
            if (elements := count.evaluate(values)) < 0:
                raise LaunchError(f"Shared {buffer.name} would have {elements} elements; expected 0 or more.")
            first, size = buffer.start + start.evaluate(values), elements * buffer.dtype.itemsize
            placed[buffer] = replace(buffer, start=first, size=size)
        if (shared_bytes := self._shared_bytes.evaluate(values)) > target.shared_bytes:
            raise LaunchError(
                f"The kernel needs {shared_bytes:,} bytes of shared memory; "
                f"a block has {target.shared_bytes:,}."
            )
        kernel = self.module.kernels[0]
        if kernel.ranks and (flags := ranks.flags_needed(kernel, grid)) > values[FLAGS.name]:
            raise LaunchError(
                f"The kernel needs {flags:,} flags, or barriers for as many blocks; with {kernel.ranks} "
                f"ranks the signal pad has room for {values[FLAGS.name]:,}. Use fewer, or call PyTorch's "
                f"set_signal_pad_size({pad_bytes_for(flags, kernel.ranks)}) before allocating."
            )
        first_launch, *scans = self.module.spec.launches
        launches = replace(first_launch, grid=index(grid), shared_bytes=shared_bytes), *scans
        return Sized(self, replace(self.module.spec, launches=launches), placed)


@dataclass(frozen=True, eq=False)
class Sized:
    """A kernel with its grid and its shared memory, neither of which its cubin depends on."""

    source: Specialised
    spec: ProgramSpec
    placed: Mapping[Shared, Shared]

    def module(self) -> st.Module:
        return self._module

    def cubins(self) -> Sequence[bytes]:
        return self.source.kernels.cubins()

    @cached_property
    def _module(self) -> st.Module:
        (kernel, *scans), launch = self.source.module.kernels, self.spec.launches[0]
        kernel = _with_buffers(kernel, self.placed, launch.shared_bytes, keep_addresses=True)
        return st.Module(self.spec, (replace(kernel, launch=launch), *scans))


class _Written(Kernels):
    """Kernels by hand. They are keyed on their code, since source does not say what its globals hold."""

    def __init__(self, module: st.Module, *, lines: bool) -> None:
        self._module, self.spec = module, module.spec
        self._units = [WrittenUnit(kernel, lines=lines) for kernel in module.kernels]

    @property
    def units(self) -> Sequence[WrittenUnit]:
        return self._units

    def module(self) -> st.Module:
        return self._module


def _declare(trace: Trace, name: str, argument: Any, inputs: list[Array | Scalar]) -> Any:
    """What the function gets for an argument. A run-time one is added to `inputs`."""
    b = trace.builder

    def parameter(value: Index) -> Size:
        return trace.tensor(b.parameter(Computed(value.name, trace.index_type, value)), origin=value)

    match argument:
        case ScalarType(dtype, weak):
            inputs.append(scalar := Scalar(name, dtype))
            return trace.tensor(b.parameter(scalar), weak=weak)
        case ArrayType(dtype, rank, dense, alignment, world_size, has_multicast):
            sizes = tuple(symbol(f"{name}.shape[{axis}]") for axis in range(rank))
            inputs.append(Array(name, dtype, sizes))
            pointer, shape = b.argument(Pointer(name, dtype)), tuple(map(parameter, sizes))
            strides = tuple(
                1 if dense and axis == rank - 1 else parameter(stride_symbol(name, axis))
                for axis in range(rank)
            )
            array = Memory(name, dtype, shape, strides, pointer, alignment)
            return declare_shard(b, array, has_multicast) if world_size else array
        case _:  # a constant
            return argument


def _run(trace: Trace, write: Callable[[], object]) -> None:
    """Calls `write` with the trace active, and blames any error on the line that was being compiled."""
    start = trace.builder.location
    try:
        with trace.active():
            result = write()
    except Error as error:
        raise DefinitionError(error.message, trace.builder.location) from None
    except Exception as error:
        raise DefinitionError(f"{type(error).__name__}: {error}", trace.builder.location) from error
    if result is not None:
        raise DefinitionError(
            f"The kernel returns {describe(result)}; it must write its results to arrays.", start
        )


def _with_buffers(
    kernel: st.Kernel, moved: Mapping[Shared, Shared], shared_bytes: int, *, keep_addresses: bool
) -> st.Kernel:
    """`kernel` with other buffers, whose accesses either go with them or stay where they are."""

    def move(s: st.Statement) -> st.Body:
        if not (isinstance(s, st.Load | st.Store | st.Atomic) and isinstance(s.buffer, Shared)):
            return (s,)
        new = moved.get(s.buffer, s.buffer)
        shift = (new.start - s.buffer.start) // new.dtype.itemsize * keep_addresses
        return (replace(s, buffer=new, offset=s.offset - shift if shift else s.offset),)

    return replace(
        kernel,
        launch=replace(kernel.launch, shared_bytes=shared_bytes),
        buffers=tuple(moved.get(buffer, buffer) for buffer in kernel.buffers),
        body=st.rewrite(kernel.body, move) if moved else kernel.body,
    )
