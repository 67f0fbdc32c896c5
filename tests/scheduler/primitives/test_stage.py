"""A stage is a thin handle on a frozen definition and a record of decisions."""

from dataclasses import FrozenInstanceError

import pytest

import hopsack as hs
from hopsack.codegen.lower import lower
from hopsack.ir.kernel import printer
from hopsack.scheduler.primitives.definitions import Contraction, Input, Map, Reduction
from hopsack.scheduler.primitives.stage import definition_of
from tests.support.scheduled import matmul, matmul_case

ATTRIBUTES = {"name", "shape", "dtype", "producers", "axes", "reduce_axes", "loops"}
PRIMITIVES = {
    *(
        "split",
        "fuse",
        "reorder",
        "remap",
        "unroll",
        "vectorize",
        "bind",
        "tensorize",
        "rfactor",
        "push_view",
    ),
    *("compute_root", "compute_inline", "compute_at", "compute_with", "store_at", "set_layout"),
    *("multicast", "alternate", "launch_early", "load_early", "launch_with"),
    *("reverse", "peel", "lag", "stagger", "skip"),
    *("split_groups", "resolve_duplicates", "decompose"),
    *("absorb", "reshape", "stream_k", "walk_parts", "join_products"),
}


def test_a_handle_shows_only_what_the_manual_describes():
    stage = matmul_case().schedule()["y"]
    assert {name for name in dir(stage) if not name.startswith("_")} == ATTRIBUTES | PRIMITIVES


@pytest.mark.parametrize("name", [*sorted(ATTRIBUTES), "memory", "split"])
def test_setting_an_attribute_is_refused_and_not_lost(name):
    with pytest.raises(AttributeError):
        setattr(matmul_case().schedule()["y"], name, None)


def test_a_primitive_replaces_a_definition_and_never_changes_one():
    s = matmul_case().schedule()
    y = s["y"]
    whole = definition_of(y)
    partial = y.rfactor(y.split(y.reduce_axes[0], 64)[0])
    copy = s.cache_read("x", "shared")
    assert [type(definition_of(x)) for x in (s["x"], copy, partial, y)] == [
        Input,
        Map,
        Contraction,
        Reduction,
    ]
    assert type(whole) is Contraction and partial not in whole.producers
    with pytest.raises(FrozenInstanceError):
        whole.dtype = hs.float32


def test_the_lines_that_errors_point_at_do_not_decide_what_is_compiled():
    s = matmul(matmul_case().schedule(), stmatrix=True, tma_store=True)
    before = printer.show(lower(s).module.kernels[0])
    s.trace.locations.clear()
    assert printer.show(lower(s).module.kernels[0]) == before
