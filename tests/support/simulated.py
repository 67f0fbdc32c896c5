"""Small pieces for building kernels that test the simulator."""

import numpy as np
import pytest

from hopsack.ir.dtypes import int32
from hopsack.ir.errors import SimulationError
from hopsack.ir.kernel import statements as st
from hopsack.ir.kernel.values import THREAD, as_value
from hopsack.ir.launch import Pointer
from hopsack.runtime.simulator import simulate
from tests.support.kernels import module_of

LANDINGS = ("late", "eager", "random")


def run(builder, *, grid=None, dependent=False, landing="late", **arrays):
    kernel = builder.finish(grid or builder.cluster, dependent=dependent)
    module = module_of(kernel, **arrays)
    return simulate(module, arrays | {f"{name}_before": a for name, a in arrays.items()}, landing=landing)


def reported(builder, message, **options):
    """Checks that the kernel is reported with this message, however its transfers land."""
    for landing in LANDINGS:
        with pytest.raises(SimulationError, match=message) as caught:
            run(builder, landing=landing, **options)
    return caught.value


def passes(builder, **options):
    for landing in LANDINGS:
        counters = run(builder, landing=landing, **options)
    return counters


def pointer(builder, name, dtype=int32):
    return builder.argument(Pointer(name, dtype))


def ints(*shape):
    return np.zeros(shape, np.int32)


def mbarriers(builder, **counts):
    """One mbarrier for each name, initialised and followed by a fence and a block barrier."""
    barriers = [st.Mbarrier(builder.mbarriers(name, 1), as_value(0)) for name in counts]
    with builder.when(THREAD.equals(0)):
        for barrier, count in zip(barriers, counts.values(), strict=True):
            builder.add(st.MbarrierInit(barrier, count))
        builder.add(st.Fence("mbarrier_init"))
    builder.barrier()
    return barriers


def cluster_barrier(builder, *, relaxed=False):
    builder.add(st.ClusterArrive(relaxed))
    builder.add(st.ClusterWait())
