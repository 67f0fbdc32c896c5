"""`kernel`, and the launcher that it returns."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, overload

import numpy as np

from hopsack.compiler.compiled import dump_folder
from hopsack.compiler.debugging import Debug, debug_level
from hopsack.compiler.language.source import definition_of
from hopsack.compiler.language.specialise import ArrayType, ScalarType, Sized, Specialised
from hopsack.compiler.memory_cache import kept
from hopsack.ir.arrays.binding import spec_of
from hopsack.ir.arrays.views import kind_of, span
from hopsack.ir.dtypes import DTYPES, float64
from hopsack.ir.errors import DefinitionError, LaunchError
from hopsack.ir.graph.ops.arguments import is_int
from hopsack.ir.peers import Peers, bind_peers
from hopsack.ir.specs import Spec
from hopsack.ir.target import MAX_BLOCKS, MAX_CLUSTER, MAX_THREADS, Target
from hopsack.runtime.call import Choice, Signature, constant_key
from hopsack.runtime.checks import bind_inputs
from hopsack.runtime.dispatch import Dispatcher, importable_name
from hopsack.runtime.parallel import ParallelArray, ParallelCall

Device = Literal["cuda", "sim"] | None

_NARROW = 2**30
"""Up to this many elements or threads, indices are int32, with room to step past the end."""


@dataclass(frozen=True)
class LoweredKernel:
    """The kernel that a call would launch, as `Kernel.lower` returns it."""

    _sized: Sized

    @property
    def shared_bytes(self) -> int:
        """The shared memory that each block takes."""
        return self._sized.spec.launches[0].shared_bytes

    @property
    def ptx(self) -> str:
        """The kernel's PTX. Reading it runs LLVM."""
        return self._sized.source.kernels.ptx(0)

    @property
    def registers(self) -> int:
        """The registers that each thread takes. Reading it runs LLVM and ptxas."""
        return self._sized.source.kernels.assembled().binaries[0].registers

    @property
    def spill_bytes(self) -> int:
        """The bytes of registers that ptxas spills to memory. Reading it runs LLVM and ptxas."""
        return self._sized.source.kernels.assembled().binaries[0].spill_bytes


class Kernel(Dispatcher):
    """A function that says what one thread does, as `kernel` returns it. Call it to launch it."""

    # The launch's shape travels through the dispatcher as a first, constant argument. A parallel array
    # travels as this rank's shard, and adds its position and its `Peers` to that constant.
    _has_constants = True

    def __init__(self, function: Callable[..., Any], device: Device, debug: Debug) -> None:
        if definition_of(function) is None:
            raise DefinitionError(
                f"kernel got {function!r}; expected a plain Python function whose source is in a file or a "
                "notebook's cell."
            )
        functools.update_wrapper(self, function, updated=())
        super().__init__(function.__name__, device)
        self._function, self._debug = function, debug_level(debug)
        self._takes = inspect.signature(function, follow_wrapped=False)
        self._token = object()
        """Stands for this kernel in the memory cache, which must not keep the function's closure alive."""

    def __call__(
        self,
        /,
        *args: Any,
        grid: Any = None,
        block: Any = None,
        cluster: Any = 1,
        stream: Any = None,
        **kwargs: Any,
    ) -> None:
        """Runs `grid` blocks of `block` threads, in clusters of `cluster` blocks."""
        args = (_launch_shape(grid, block, cluster), *args)
        if ParallelArray in map(type, (*args, *kwargs.values()) if kwargs else args):
            with self._named_in_errors():
                call = ParallelCall(args, kwargs, self._argument_names)
                if call.is_simulated:
                    self._simulate_ranks(call, stream)
                    return
                args, kwargs = call.of_rank(call.rank)
        if self._shortcuts and stream is None:
            try:
                if self._shortcuts.call(args, kwargs, None) is not None:
                    return
            except LaunchError:
                with self._named_in_errors():
                    raise
        self._call(args, kwargs, None, stream)

    def lower(
        self, /, *args: Any, grid: Any = None, block: Any = None, cluster: Any = 1, **kwargs: Any
    ) -> LoweredKernel:
        """The kernel that a call would launch. Takes arrays or `Spec`s, and needs no GPU."""

        def described(x: Any) -> Any:
            return spec_of(x, "An argument") if kind_of(x) else x

        args = (_launch_shape(grid, block, cluster), *args)
        if ParallelArray in map(type, (*args, *kwargs.values())):
            with self._named_in_errors():
                call = ParallelCall(args, kwargs, self._argument_names)
                args, kwargs = call.of_rank(call.rank)
        positional, keywords = tuple(map(described, args)), {name: described(x) for name, x in kwargs.items()}
        with self._named_in_errors():
            return LoweredKernel(self._size(Signature(positional, keywords, None, Target()))[0])

    def __reduce__(self) -> str | tuple[Any, ...]:
        return importable_name(self) or (Kernel, (self._function, self._device, self._debug))

    def __repr__(self) -> str:
        return f"<hopsack kernel {self._name}>"

    def _argument_names(self, count: int, keywords: Sequence[str]) -> Sequence[str]:
        named = [p.name for p in self._takes.parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
        positional = [named[at] if at < len(named) else f"argument {at}" for at in range(count - 1)]
        return ["the launch", *positional, *keywords]

    def _choose(self, signature: Signature) -> Choice:
        return Choice(*self._size(signature), single=False)

    def _size(self, signature: Signature) -> tuple[Sized, dict[str, int]]:
        (grid, block, cluster, *parallel), *args = signature.args
        keywords, given = tuple(signature.kwargs), (*args, *signature.kwargs.values())
        try:
            self._takes.bind(*args, **signature.kwargs)
        except TypeError as error:
            raise LaunchError(f"The arguments do not fit {self._name}{self._takes}: {error}.") from None
        names = self._argument_names(len(signature.args), keywords)[1:]
        types = dict(zip(names, map(_type_of, given), strict=True))
        peers: dict[str, Peers] = {names[at - 1]: each for at, each in parallel}
        for name, each in peers.items():
            has_multicast = each.multicast is not None
            types[name] = replace(types[name], world_size=len(each.shards), has_multicast=has_multicast)
        parts = tuple(x if _is_type(x) else constant_key(x, name) for name, x in types.items())
        wide = grid * block > _NARROW or any(_is_wide(x) for x in given if isinstance(x, Spec))

        def specialise() -> Specialised:
            made = Specialised(
                self._function, types, keywords, block=block, cluster=cluster, wide=wide, debug=self._debug
            )
            if folder := dump_folder():
                from hopsack.compiler.dump import dump_written

                dump_written(folder, self._name, made.kernels)
            return made

        specialised: Specialised = kept.get((self._token, keywords, parts, block, cluster, wide), specialise)
        inputs = [x for x, kind in zip(given, types.values(), strict=True) if _is_type(kind)]
        shards = {names[at - 1]: given[at - 1] for at, _ in parallel}
        values = bind_inputs(specialised.module.spec, inputs) | bind_peers(peers, shards)
        return specialised.sized(grid, values, signature.target), values


def _launch_shape(grid: Any, block: Any, cluster: Any) -> tuple[int, int, int]:
    for name, size, least, most in (
        ("grid", grid, 0, MAX_BLOCKS),
        ("block", block, 1, MAX_THREADS),
        ("cluster", cluster, 1, MAX_CLUSTER),
    ):
        if not (is_int(size) and least <= size <= most):
            advice = " For more axes, use divmod in the kernel." if isinstance(size, tuple) else ""
            raise LaunchError(f"{name}= is {size!r}; expected an integer from {least} to {most:,}.{advice}")
    if grid % cluster:
        raise LaunchError(f"grid= is {grid}; expected a multiple of the cluster's {cluster} blocks.")
    return int(grid), int(block), int(cluster)


def _type_of(x: Any) -> Any:
    """The type of a run-time argument, or else the argument."""
    if isinstance(x, Spec):
        return ArrayType.of(x)
    if isinstance(x, np.generic) and x.dtype.name in DTYPES:
        return ScalarType(DTYPES[x.dtype.name], weak=False)
    return ScalarType(float64, weak=True) if isinstance(x, float) else x


def _is_type(x: object) -> bool:
    return isinstance(x, ArrayType | ScalarType)


def _is_wide(spec: Spec) -> bool:
    low, high = span(spec)
    reach = (high - low) // spec.dtype.itemsize
    return max(reach, *spec.shape, int(np.prod(spec.shape, dtype=object))) > _NARROW


@overload
def kernel(function: Callable[..., Any], /, *, device: Device = None, debug: Debug = False) -> Kernel: ...
@overload
def kernel(*, device: Device = None, debug: Debug = False) -> Callable[[Callable[..., Any]], Kernel]: ...
def kernel(
    function: Callable[..., Any] | None = None, /, *, device: Device = None, debug: Debug = False
) -> Kernel | Callable[[Callable[..., Any]], Kernel]:
    """Makes a kernel of a function that says what one thread does. Also a decorator.

    It is compiled for each call's types. Arrays, floats and NumPy scalars are run-time arguments; ints,
    bools, strings, element types, tuples and None are constants. The options are those of `compile`.
    """
    if function is None:
        return lambda function: Kernel(function, device, debug)
    return Kernel(function, device, debug)
