"""Walks over tile IR reach every body, and the unions of statements leave no class out."""

from typing import get_args

import pytest

from hopsack.ir.index import symbol
from hopsack.ir.kernel import statements as st
from hopsack.ir.tile import statements as t

STEP = symbol("step", 0, 3)
OURS, THEIRS = t.Sync(32), t.ProxyFence()
TURN = t.Turn((OURS,), STEP, (t.Guard((THEIRS,), (STEP < 2,)),))


def kinds(body):
    return [type(statement) for statement in t.walk(body)]


def test_a_rewrite_reaches_both_branches_of_a_turn():
    body = t.rewrite((TURN,), lambda s: (t.MmaWait(0),) if s in (OURS, THEIRS) else (s,))
    assert kinds(body) == [t.Turn, t.MmaWait, t.Guard, t.MmaWait]


def test_only_keeps_a_statement_in_its_own_branch_of_a_turn():
    (ours,), (theirs,) = t.only((TURN,), lambda s: s is OURS), t.only((TURN,), lambda s: s is THEIRS)
    assert (ours.body, ours.otherwise) == ((OURS,), ())
    assert (theirs.body, kinds(theirs.otherwise)) == ((), [t.Guard, t.ProxyFence])
    assert t.only((TURN,), lambda s: False) == ()


def test_only_leaves_out_the_blocks_that_are_not_control_flow():
    assert t.only((t.Produce((t.MmaGroup((OURS, THEIRS)),), ()),), lambda s: s is OURS) == (OURS,)


def leaves(base):
    return {leaf for kind in base.__subclasses__() for leaf in leaves(kind)} or {base}


@pytest.mark.parametrize(
    ("base", "union"), [(t._Compute, t.Compute), (t._Block, t.Block), (st._Statement, st.Statement)]
)
def test_every_kind_of_statement_is_in_its_union(base, union):
    assert leaves(base) == set(get_args(union))
