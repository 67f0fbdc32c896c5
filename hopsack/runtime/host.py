"""Calls on host arrays: new outputs of the caller's kind, and running in the simulator."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from hopsack.ir.arrays.views import View, kind_of
from hopsack.ir.dtypes import DType
from hopsack.ir.errors import LaunchError
from hopsack.ir.launch import ProgramSpec, Scalar
from hopsack.ir.specs import Spec
from hopsack.runtime.call import Choice, Executable
from hopsack.runtime.checks import number

if TYPE_CHECKING:
    from hopsack.runtime.simulator import Counters


def new_output(like: Any, spec: Spec) -> Any:
    """A dense host array to write into, for a caller whose first array is `like`."""
    kind = kind_of(like)
    if kind == "jax":
        check_jax_type(spec.dtype)
    try:
        if kind == "torch":
            torch = sys.modules["torch"]
            return torch.empty(spec.shape, dtype=getattr(torch, spec.dtype.name), device="cpu")
        return np.empty(spec.shape, spec.dtype.numpy)
    except (MemoryError, RuntimeError, ValueError) as error:
        raise LaunchError(f"The host is out of memory for a {spec.dtype} output {spec.shape}.") from error


def as_callers_kind(like: Any, array: Any) -> Any:
    """A finished output, which has `__dlpack__`, handed to the library of `like` if that is another."""
    match kind_of(like):
        case "jax" if kind_of(array) == "numpy":
            # The input's own sharding would name axes, and these need not be the output's.
            jax, (place,) = sys.modules["jax"], like.devices()
            whole = jax.sharding.SingleDeviceSharding(place, memory_kind=like.sharding.memory_kind)
            return jax.device_put(array, whole)
        case "dlpack" if hasattr(like, "__array_namespace__"):
            try:
                return like.__array_namespace__().from_dlpack(array)
            except Exception as error:  # each library refuses a type in its own way
                raise LaunchError(
                    f"The library of {type(like).__name__} did not take a {array.dtype} output through "
                    f"DLPack: {error}. Cast the output to a type that it has, or pass out=."
                ) from error
        case "numpy" | "torch" | "cupy" | "jax" | "dlpack" | "interface" | None:
            return array


def check_jax_type(dtype: DType) -> None:
    held = sys.modules["jax"].dtypes.canonicalize_dtype(dtype.numpy)
    if held != dtype.numpy:
        raise LaunchError(
            f"An output has type {dtype}, which JAX would cut to {held}. "
            f"Set jax_enable_x64, or cast the output with .astype(hs.{held})."
        )


def run_in_simulator(
    executable: Executable, inputs: Sequence[Any], outputs: Sequence[View], **options: Any
) -> Counters:
    """`inputs` are views and numbers; `options` are those of `simulator.simulate`."""
    from hopsack.runtime.simulator import simulate

    module = executable.module()
    return simulate(module, *_by_name(module.spec, (*inputs, *outputs)), **options)


def run_ranks_in_simulator(
    ranks: Sequence[tuple[Choice, Sequence[Any]]], parallel: Mapping[str, bool]
) -> None:
    """Takes each rank's kernel and inputs. `parallel` is as in `simulator.simulate_ranks`."""
    from hopsack.runtime.simulator import Rank, simulate_ranks

    calls = [
        Rank(choice.executable.module(), *_by_name(choice.executable.spec, inputs), choice.values)
        for choice, inputs in ranks
    ]
    simulate_ranks(calls, parallel)


def _by_name(spec: ProgramSpec, given: Sequence[Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """A program's arrays and its scalars, from a view or a number for each input and output."""
    arrays, scalars = {}, {}
    for parameter, value in zip((*spec.inputs, *spec.outputs), given, strict=True):
        if isinstance(parameter, Scalar):
            scalars[parameter.name] = number(parameter, value)
        else:
            arrays[parameter.name] = value.numpy()
    return arrays, scalars
