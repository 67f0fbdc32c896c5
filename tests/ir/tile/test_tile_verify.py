"""Each rule of tile IR's verifier catches a fault that is planted in a good kernel."""

import re
from dataclasses import replace

import pytest

import hopsack as hs
from hopsack.codegen import lower
from hopsack.ir.index import ZERO, symbol
from hopsack.ir.tile import statements as t
from hopsack.ir.tile import verify as tile_verify
from hopsack.ir.tile.expressions import Read
from hopsack.ir.tile.layouts import Digit
from hopsack.ir.tile.verify import MalformedTileIR, verify
from tests.test_golden import plan_of

STRAY = symbol("stray", 0, 7)


@pytest.fixture(scope="module")
def schedule():
    """A matmul with two rings that producers fill, one that TMA stores from, and alternating warpgroups."""
    return plan_of("pingpong_gelu").schedule


@pytest.fixture(scope="module")
def after(schedule):
    """By pass, the arguments with which lowering calls the verifier."""
    calls = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            tile_verify, "verify", lambda k, passes, known: calls.update({passes[-1]: (k, [*passes], known)})
        )
        lower.lower(schedule)
    return calls


def each(kind, change, action=None):
    """Replaces every statement of a kind, or every step of one action, with the body `change` gives."""

    def one(s):
        return change(s) if isinstance(s, kind) and (action is None or s.action == action) else (s,)

    return lambda k: replace(k, roles=tuple(replace(r, body=t.rewrite(r.body, one)) for r in k.roles))


def dropped(*actions):
    return each(t.RingStep, lambda s: () if s.action in actions else (s,))


def writes(change):
    return each(t.Map, lambda s: (replace(s, writes=tuple(map(change, s.writes))),))


def first(statement_of):
    """Puts a statement ahead of all others."""
    return lambda k: k.with_body((statement_of(k), *k.body))


def on_digit(statement_of):
    digit = Digit(STRAY, "thread")
    return lambda k: replace(first(statement_of)(k), digits=(digit,))


def the(kind, kernel):
    return next(s for s in t.walk(kernel.body) if isinstance(s, kind))


FAULTS = {
    "a write at an unbound symbol": (
        "build_nest",
        writes(lambda w: replace(w, guards=(STRAY < 3,))),
        "nothing binds ['stray']",
    ),
    "a loop that is gone": ("build_nest", each(t.Loop, lambda s: s.body), "nothing binds"),
    "a grid of unbound size": ("build_nest", lambda k: replace(k, grid=((ZERO, STRAY),)), "['stray']"),
    "a loop inside itself": ("build_nest", each(t.Loop, lambda s: (replace(s, body=(s,)),)), "bound twice"),
    "a guard on a digit": ("build_nest", on_digit(lambda k: t.Guard((), (STRAY < 3,))), "on the digits"),
    "a loop up to a digit": ("build_nest", on_digit(lambda k: t.Loop((), ZERO, STRAY)), "on the digits"),
    "a wgmma that starts anew at an unbound symbol": (
        "build_nest",
        each(t.Mma, lambda s: (replace(s, first=STRAY < 1),)),
        "['stray']",
    ),
    "a look ahead outside its loop": ("form_rings", first(lambda k: t.Ahead((), STRAY, 1)), "not a loop"),
    "a tile that is not produced": (
        "build_nest",
        each(t.Produce, lambda s: () if s.buffers[0].name == "b_shared" else (s,)),
        "b_shared is read before it is produced",
    ),
    "a tile that is read after its body": (
        "build_nest",
        each(t.Produce, lambda s: (t.Guard((s,), ()),)),
        "is read before it is produced",
    ),
    "a write with no Produce": ("build_nest", each(t.Produce, lambda s: s.body), "outside its Produce"),
    "an Init with no Produce": ("build_nest", first(lambda k: the(t.Init, k)), "outside its Produce"),
    "an empty Produce": ("build_nest", each(t.Transfer, lambda s: ()), "produced but never written"),
    "a write with an index too many": (
        "build_nest",
        writes(lambda w: replace(w, indices=(*w.indices, ZERO))),
        "output0_shared has 2 axes, but gets 3 indices",
    ),
    "a read with no indices": (
        "build_nest",
        writes(lambda w: replace(w, value=Read(w.value.dtype, w.buffer, ()))),
        "gets 0 indices",
    ),
    "a write of another type": (
        "build_nest",
        writes(lambda w: replace(w, value=replace(w.value, dtype=hs.int8))),
        "holds bfloat16, but is accessed as int8",
    ),
    "a barrier too early": ("form_rings", first(lambda k: t.Sync(32)), "a Sync before insert_sync"),
    "a fill too early": ("build_nest", first(lambda k: t.Fill((), k.rings[0])), "a Fill before form_rings"),
    "a turn too early": ("form_rings", first(lambda k: t.Turn((), ZERO, ())), "a Turn before split_roles"),
    "roles too early": ("form_rings", lambda k: replace(k, roles=k.roles * 2), "roles before split_roles"),
    "roles that overlap": (
        "split_roles",
        lambda k: replace(k, roles=tuple(replace(role, first=0) for role in k.roles)),
        "two roles share threads",
    ),
    "no layouts": ("assign_layouts", lambda k: replace(k, layouts={}), "the tile of matmul0 has no layout"),
    "no register layouts": ("assign_layouts", lambda k: replace(k, registers={}), "no layout in registers"),
    "no shared layouts": ("lay_out_shared", lambda k: replace(k, shared={}), "no layout in shared memory"),
    "no addresses": ("plan_shared", lambda k: replace(k, addresses={}), "has no address"),
    "a misaligned tile": (
        "plan_shared",
        lambda k: replace(k, addresses={tile: at + 16 for tile, at in k.addresses.items()}),
        "is not aligned to",
    ),
    "a fill of an unknown ring": ("form_rings", first(lambda k: t.Fill((), t.Ring("r", ()))), "not a ring"),
    "a step on an unknown ring": (
        "form_rings",
        first(lambda k: t.RingStep(t.Ring("r", ()), "flush")),
        "r is not a ring",
    ),
    "no wait": ("form_rings", dropped("wait"), "is read while no slot of ring is held"),
    "two waits": ("form_rings", each(t.RingStep, lambda s: (s, s), "wait"), "follows another"),
    "no release": ("form_rings", dropped("release"), "the wait on ring must end in the body"),
    "two releases": ("form_rings", each(t.RingStep, lambda s: (s, s), "release"), "follows no wait"),
    "a release under a guard": (
        "form_rings",
        each(t.RingStep, lambda s: (t.Guard((s,), ()),), "release"),
        "the wait on ring must end in the body",
    ),
    "no drain": ("form_rings", dropped("drain"), "ring has no drain"),
    "no fill": ("form_rings", each(t.Fill, lambda s: ()), "ring has no fill"),
    "a load outside its fill": ("form_rings", each(t.Fill, lambda s: s.body), "is written while no slot"),
    "no reuse": ("form_rings", dropped("reuse"), "output0_shared is written while no slot"),
    "no commit": ("form_rings", dropped("commit"), "the reuse on ring_3 must end"),
    "no flush": ("form_rings", dropped("flush"), "ring_3 has no flush"),
    "a turn that is kept": ("split_roles", dropped("pass_turn"), "the take_turn on ring must end"),
    "a turn with no skips": ("split_roles", dropped("skip"), "does not skip the rings that it waits on"),
    "a skip by an unbound count": (
        "split_roles",
        each(t.RingStep, lambda s: (replace(s, count=STRAY),), "skip"),
        "['stray']",
    ),
    "a producer that is not split off": (
        "split_roles",
        lambda k: replace(k, roles=(replace(k.roles[0], body=k.body),)),
        "the number of roles that use ring is 1, not 2",
    ),
    "a wgmma outside a group": ("insert_sync", each(t.MmaGroup, lambda s: s.body), "a wgmma has no group"),
    "a turn that is never passed": (
        "stagger_products",
        each(t.MmaGroup, lambda s: (t.MmaTurn("take"), s)),
        "a turn at wgmma must end in the body where it begins",
    ),
    "a turn that is never taken": (
        "stagger_products",
        each(t.MmaGroup, lambda s: (s, t.MmaTurn("pass"))),
        "a pass of the turn is out of order",
    ),
    "a barrier in a turn": (
        "stagger_products",
        each(t.MmaGroup, lambda s: (t.MmaTurn("take"), s, t.Sync(128), t.MmaTurn("pass"))),
        "a turn at wgmma waits for other warpgroups",
    ),
    "a barrier in a group": ("insert_sync", each(t.Mma, lambda s: (s, t.Sync(128))), "other than wgmmas"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_named(name, after):
    last, plant, message = FAULTS[name]
    kernel, passes, at_launch = after[last]
    verify(kernel, passes, at_launch)
    with pytest.raises(MalformedTileIR, match=f"After {last}, in kernel output0: .*{re.escape(message)}"):
        verify(plant(kernel), passes, at_launch)


def test_the_tests_blame_the_pass_that_breaks_a_rule(schedule, monkeypatch):
    form_rings = lower.form_rings
    monkeypatch.setattr(lower, "form_rings", lambda kernel: dropped("flush")(form_rings(kernel)))
    with pytest.raises(MalformedTileIR, match="After form_rings") as caught:
        lower.lower(schedule)
    assert not isinstance(caught.value, hs.Error), "a random test would take it for a refusal"
