"""Every piece of synchronisation that lowering writes is needed, and the simulator can tell."""

from dataclasses import replace
from functools import cache
from itertools import count

import numpy as np
import pytest

import hopsack as hs
from hopsack.codegen.lower import lower
from hopsack.ir.kernel import statements as st
from hopsack.ir.kernel.values import constant
from tests.support.chained import ChainedCase, chained
from tests.support.indirect import batched_matmul, masked
from tests.support.reference import evaluate
from tests.support.scheduled import (
    Case,
    matmul,
    matmul_case,
    poisoned,
    row_reduction,
    run_module,
    split_k,
    streamed,
)

MATMUL = matmul_case(M=128, N=96, K=96)
POINTWISE = Case(lambda x: x + 1, "MN", M=8, N=328)
SUM = Case(lambda x: hs.sum(x, axis=1), "MN", M=2, N=300)
LENGTHS = masked(np.array([128, 70, 3], np.int32), K=128)
STAGED = {"stmatrix": True, "tma_store": True, "store_stages": 2}


def small(**options):
    return MATMUL, lambda s: matmul(s, **{"tile": (128, 32, 32), "stages": 2, **options})


FAMILIES = {
    "specialized": small(specialized=True, in_flight=1, **STAGED),
    "one_loop": small(),
    "no_ring": small(stages=0, load=None),
    "multicast": small(tile=(64, 32, 32), specialized=True, multicast=True),
    "pingpong": small(tile=(64, 32, 32), specialized=True, pingpong=True),
    "cp_async": small(load=hs.cp_async),
    "plain_producer": small(load=None, specialized=True),
    "a_in_registers": small(a_in_registers="ldmatrix"),
    "cluster_split_k": (matmul_case(M=64, N=64, K=384), lambda s: split_k(s, specialized=True)),
    "tma_pointwise": (POINTWISE, lambda s: streamed(s, stages=2, specialized=True, tma_store=True)),
    "read_by_threads": (POINTWISE, lambda s: streamed(s, stages=2, specialized=True)),
    "read_in_one_loop": (POINTWISE, lambda s: streamed(s, stages=1)),
    "block_reduction": (SUM, lambda s: row_reduction(s, 96)),
    "cluster_reduction": (SUM, lambda s: row_reduction(s, 64, cluster=2)),
    "blanks": (LENGTHS, batched_matmul),
}
SYNCHRONISATION = (
    *(st.Barrier, st.WarpBarrier, st.ClusterArrive, st.ClusterWait, st.Fence),
    *(st.MbarrierInit, st.MbarrierArrive, st.MbarrierWait, st.CpAsyncArrive, st.BulkCommit, st.BulkWait),
    *(st.WgmmaFence, st.WgmmaCommit, st.WgmmaWait),
)

KEPT = {
    # One lane arrives for its warp. Here a wgmma has just brought the lanes together, but the PTX
    # manual promises that memory accesses are ordered only for bar.warp.sync.
    "WarpBarrier": {"pingpong"},
    # Likewise one thread arrives for its role at the peers, and here that role is one warpgroup.
    "Barrier": {"cluster_split_k"},
}
"""What stays although the simulator does not miss it, with the families that have one."""


class Subject:
    def __init__(self, case, build):
        self.module, self.inputs = lower(build(case.schedule())).module, case.inputs()
        (self.kernel,) = self.module.kernels
        (self.expected,) = evaluate(case.fusion.graph(), *self.inputs)
        assert self.is_right(self.kernel)

    def is_right(self, kernel):
        output, module = poisoned(self.expected), replace(self.module, kernels=(kernel,))
        try:
            run_module(module, self.inputs, [output], multiprocessors=1)
        except hs.SimulationError:
            return False
        return (output == self.expected).all()

    def all_of(self, kind):
        return [statement for statement in st.walk(self.kernel.body) if isinstance(statement, kind)]

    def survives(self, kind, which, change):
        """Whether all is well with statement number `which` of a kind replaced by `change` of it."""
        numbers = count()
        body = st.rewrite(
            self.kernel.body, lambda s: change(s) if isinstance(s, kind) and next(numbers) == which else (s,)
        )
        return self.is_right(replace(self.kernel, body=body))


@cache
def subject(family):
    return Subject(*FAMILIES[family])


@pytest.mark.parametrize("family", FAMILIES)
def test_no_synchronisation_can_be_removed(family):
    found = subject(family)
    statements = found.all_of(SYNCHRONISATION)
    assert statements
    survivors = [
        statement.kind if isinstance(statement, st.Fence) else type(statement).__name__
        for at, statement in enumerate(statements)
        if found.survives(SYNCHRONISATION, at, lambda _: ())
    ]
    assert survivors == [name for name, families in KEPT.items() if family in families]


@cache
def overlapped(warpgroups):
    case = ChainedCase(M=64 * warpgroups, H=128, D=16, N=16)
    return Subject(case, lambda s: chained(s, warpgroups=warpgroups, persistent=False))


def test_no_counted_wait_can_leave_one_more_group_running():
    found = overlapped(2)
    assert [wait.pending for wait in found.all_of(st.WgmmaWait)] == [0, 1, 0, 0]
    for at in range(4):
        assert not found.survives(st.WgmmaWait, at, lambda s: (replace(s, pending=s.pending + 1),))


@pytest.mark.parametrize("warpgroups", [2, 3])
def test_no_turn_can_be_left_out(warpgroups):
    found, kinds = overlapped(warpgroups), (st.Barrier, st.BarrierArrive)
    count = len(found.all_of(kinds))
    # The very last only takes up the arrival that is left over, so that the block ends with none.
    assert [at for at in range(count) if found.survives(kinds, at, lambda _: ())] == [count - 1]


def transposed_operands():
    """Only an operand that is contiguous along m or n, and wider than a strip, uses both offsets."""
    case = Case(lambda x, w: x.T @ w, "KM KN", hs.bfloat16, M=64, N=64, K=32)

    def build(s):
        matmul(s, tile=(64, 64, 32))
        for tile in s.rings[0].members:
            tile.set_layout(swizzle=32)
        return s

    return Subject(case, build)


DESCRIPTOR_BITS = {"address": 1, "leading offset": 17, "stride offset": 33, "base offset": 49, "mode": 62}


@pytest.mark.parametrize(
    "family", ["transposed", *(name for name in FAMILIES if FAMILIES[name][0].shapes[1:])]
)
def test_no_field_of_a_matrix_descriptor_can_be_corrupted(family):
    found = transposed_operands() if family == "transposed" else subject(family)
    first, survivors = found.all_of(st.Wgmma)[0], set()
    for operand in (name for name in "ab" if getattr(first, name).dtype is hs.uint64):
        changes = {
            f"transpose_{operand}": {f"transpose_{operand}": not getattr(first, f"transpose_{operand}")}
        }
        for field, bit in DESCRIPTOR_BITS.items():
            changes[field] = {operand: getattr(first, operand) ^ constant(hs.uint64, 1 << bit)}
        for field, change in changes.items():
            if found.survives(st.Wgmma, 0, lambda s, change=change: (replace(s, **change),)):
                survivors.add(field)
    # "Leading dimension byte offset" in the PTX manual: swizzled K-major layouts do not use it.
    assert survivors == (set() if family == "transposed" else {"leading offset"})


def corruptions(tensor_map):
    def each(field, change):
        values = getattr(tensor_map, field)
        for at, value in enumerate(values):
            yield f"{field}[{at}]", {field: (*values[:at], change(value), *values[at + 1 :])}

    yield from each("shape", lambda size: size - 8)
    yield from each("strides", lambda stride: stride - 16)
    yield from each("box", lambda size: size // 2)
    yield "swizzle", {"swizzle": 32 if tensor_map.swizzle != 32 else 0}
    yield "offset", {"offset": tensor_map.offset + 16}
    yield "dtype", {"dtype": hs.uint8}


@pytest.mark.parametrize(
    "family", ["specialized", "one_loop", "multicast", "cluster_split_k", "tma_pointwise"]
)
def test_no_field_of_a_tensor_map_can_be_corrupted(family):
    found = subject(family)
    launch, survivors = found.kernel.launch, []
    maps = {
        statement.tensor_map.name: statement.tensor_map
        for statement in found.all_of((st.TmaLoad, st.TmaStore))
    }
    assert maps
    for name, tensor_map in maps.items():
        for field, change in corruptions(tensor_map):
            corrupt = replace(tensor_map, **change)

            def swap(s, name=name, corrupt=corrupt):
                uses = hasattr(s, "tensor_map") and s.tensor_map.name == name
                return (replace(s, tensor_map=corrupt) if uses else s,)

            arguments = tuple(corrupt if x.name == name else x for x in launch.arguments)
            body = st.rewrite(found.kernel.body, swap)
            if found.is_right(replace(found.kernel, launch=replace(launch, arguments=arguments), body=body)):
                survivors.append(f"{name}.{field}")
    assert survivors == []
