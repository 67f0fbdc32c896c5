"""Pinned choices are honoured or refused, and free ones are few."""

import dataclasses

import numpy as np
import pytest

import hopsack as hs
from hopsack.codegen.lower import lower
from hopsack.ir.kernel import printer
from tests.support.matmuls import biased, integers, operands, params_of, product

BF16 = hs.bfloat16
SPECS = hs.Spec((1024, 2048), BF16), hs.Spec((2048, 1024), BF16, strides=(1, 2048)), hs.Spec((1024,), BF16)
BASE = hs.MatmulParams(
    tile=(128, 128, 64),
    stages=3,
    warp_specialized=True,
    persistent=True,
    pingpong=False,
    cluster=(1, 1),
    split_k=1,
    store="tma",
    load="tma",
    swap=False,
    warpgroups=1,
    tile_group=4,
    launch_early=True,
)
CHANGES = {
    "tile": (128, 64, 64),
    "stages": 4,
    "smem_swizzle": 32,
    "warp_specialized": False,
    "persistent": False,
    "pingpong": True,
    "cluster": (1, 2),
    "store": "direct",
    "load": "threads",
    "split_k": 2,
    "swap": True,
    "warpgroups": 2,
    "tile_group": 2,
    "launch_early": False,
}
REFUSED_CHANGES = {
    "epilogue_load": ("tma", "epilogue_load is for a kernel whose own epilogue"),
    "split_k_through": ("workspace", "goes with a split_k above 1"),
    "prologue": (True, "needs wgmma's A to be a pointwise function"),
}


def plan_for(params, function=biased, specs=SPECS):
    return hs.jit(function, schedule=params).lower(*specs)


def ptx(plan):
    return [kernel.ptx for kernel in plan.kernels]


@pytest.mark.parametrize("field", [field.name for field in dataclasses.fields(hs.MatmulParams)])
def test_changing_a_field_changes_the_kernel_or_is_refused(field):
    if field in REFUSED_CHANGES:
        value, reason = REFUSED_CHANGES[field]
        with pytest.raises(hs.ScheduleError, match=reason):
            plan_for(dataclasses.replace(BASE, **{field: value}), product, SPECS[:2])
    else:
        changed = dataclasses.replace(BASE, **{field: CHANGES[field]})
        plan = plan_for(changed, product, SPECS[:2])
        assert changed.pinned().items() <= params_of(plan).pinned().items()
        assert ptx(plan) != ptx(plan_for(BASE, product, SPECS[:2]))


def test_the_epilogue_loads_its_inputs_as_pinned():
    by_tma, direct = (plan_for(dataclasses.replace(BASE, epilogue_load=how)) for how in ("tma", "direct"))
    assert "ld.global" in ptx(direct)[0] and "ld.global" not in ptx(by_tma)[0]


@pytest.mark.parametrize("shape", [(2048, 2048, 2048), (16, 4096, 4096), (256, 256, 32768), (505, 137, 249)])
def test_the_choices_pinned_again_give_the_same_ptx(shape):
    m, n, k = shape
    specs = hs.Spec((m, k), BF16), hs.Spec((k, n), BF16), hs.Spec((n,), BF16)
    plan = plan_for(None, specs=specs)
    assert ptx(plan_for(params_of(plan), specs=specs)) == ptx(plan)


@pytest.mark.parametrize("weight", [(6144, 4096), (256, 16384)])
def test_five_hundred_values_of_m_take_few_kernels(weight):
    f = hs.Fusion()
    f.output(f.input("x", ("M", "K"), BF16) @ f.input("w", ("N", "K"), BF16).T)
    schedules = {}
    for m in (*range(1, 251), *range(300, 300 + 250 * 61, 61)):
        s = hs.Schedule(f, hs.Spec((m, weight[1]), BF16), hs.Spec(weight, BF16))
        hs.auto_schedule(s)
        schedules[s.key()] = s
    kernels = {printer.show(kernel) for s in schedules.values() for kernel in lower(s).module.kernels}
    assert 4 < len(kernels) <= 24


def test_explain_gives_the_reasons():
    text = plan_for(hs.MatmulParams(split_k=4, split_k_through="cluster")).explain()
    assert "K is split 4 ways through the cluster" in text and "the cost model puts that at" in text


def test_schedule_matmul_leaves_a_schedule_that_can_be_edited(device):
    f = hs.Fusion()
    f.output((f.input("a", ("M", "K"), BF16) @ f.input("b", ("K", "N"), BF16)).named("c"))
    a, b = operands(136, 72, 64)
    s = hs.Schedule(f, a, b)
    hs.schedule_matmul(s, hs.MatmulParams(launch_early=False, split_k=1))
    s["c"].launch_early()
    program = hs.compile(s, device=device)
    assert "griddepcontrol" in program.lower(a, b).kernels[0].ptx
    assert (program(a, b) == (a.astype(float) @ b.astype(float)).astype(a.dtype)).all()


@pytest.mark.parametrize(
    ("pins", "message"),
    [
        ({"tile": (128, 128)}, "expected 3 positive whole numbers"),
        ({"stages": 0}, "expected a positive whole number"),
        ({"store": "fast"}, "expected one of"),
        ({"store": np.array(["tma", "direct"])}, "expected one of"),
        ({"persistent": 1}, "expected True or False"),
        ({"tile": (96, 104, 64)}, "must be a multiple of 64"),
        ({"tile": (128, 100, 64), "swap": False}, "needs a multiple of 8 of the tile's N"),
        ({"tile": (128, 128, 24)}, "K must be a multiple of 16"),
        ({"tile": (256, 256, 64), "warpgroups": 2}, "would hold 256 sums"),
        ({"tile": (128, 256, 64), "stages": 6}, r"6 stages need [\d,]+ bytes of shared memory.*stages <= 4"),
        ({"tile": (128, 128, 32), "smem_swizzle": 128}, "128 bytes do not divide the 64-byte rows"),
        ({"tile": (64, 64, 64), "cluster": (4, 4)}, "at most 8 blocks"),
        ({"prologue": False}, "neither operand of this matmul has arithmetic"),
        ({"tile": (2**70, 64, 64)}, "far too large"),
        ({"tile": (64, 1, 64), "warpgroups": 4}, "needs a multiple of 8"),
        ({"tile": (64, 64, 64), "epilogue_load": "tma", "warp_specialized": False}, "needs warp_specialized"),
    ],
    ids=str,
)
def test_pins_that_cannot_be_are_refused(pins, message):
    with pytest.raises(hs.ScheduleError, match=message):
        plan_for(hs.MatmulParams(**pins))


@pytest.mark.parametrize(
    ("function", "inputs", "pins", "message"),
    [
        (product, operands(64, 64, 60), {"load": "tma"}, "TMA cannot load a"),
        (product, operands(64, 60, 64), {"store": "tma", "split_k": 1}, "multiples of 16 bytes"),
        (product, operands(64, 64, 256, dtype=hs.float8_e4m3fn), {"tile": (64, 64, 256)}, "fp8 sums drift"),
        (
            lambda a, b: (a @ b).astype(hs.int8),
            operands(64, 64, 64),
            {"tile": (64, 8, 64), "store": "tma", "split_k": 1},
            "so narrow a tile",
        ),
        (
            biased,
            (*operands(64, 256, 64), integers((64, 256))),
            {"tile": (64, 256, 64), "swap": False, "warpgroups": 2, "epilogue_load": "tma", "split_k": 1},
            "cannot load the epilogue's inputs",
        ),
        (
            lambda a, b: a @ b.astype(BF16),
            (integers((64, 64)), integers((64, 64), hs.int8)),
            {"tile": (64, 24, 64), "prologue": True},
            "only wgmma's A can pass through registers",
        ),
    ],
)
def test_pins_that_the_arrays_rule_out_are_refused(function, inputs, pins, message):
    with pytest.raises(hs.ScheduleError, match=message):
        plan_for(hs.MatmulParams(**pins), function, inputs)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda a, b: a + 1, "this fusion has none"),
        (lambda a, b: hs.max(a @ b, axis=0).named("top"), "top is not one"),
        (lambda a, b: (a @ b)[::2], "do not make one kernel"),
    ],
)
def test_schedule_matmul_points_other_fusions_to_auto_schedule(function, message):
    with pytest.raises(hs.ScheduleError, match=message + ".*auto_schedule"):
        plan_for(hs.schedule_matmul, function, SPECS[:2])


def test_schedule_matmul_takes_a_schedule():
    with pytest.raises(hs.ScheduleError, match="takes a Schedule"):
        hs.schedule_matmul(hs.Fusion())
