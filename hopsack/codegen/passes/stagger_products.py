"""Has the warpgroups that `stagger` names take turns at issuing their products.

    wait k; wgmma group               wait k; take turn; wgmma group
    wait v; wgmma group        =>     wait v; wgmma group; pass turn
    wait for wgmma                    wait for wgmma

A turn covers a *run*: wgmma groups with only waits for slots between them. It comes after `insert_sync`, so
no barrier, fill or release lies within a run. A warpgroup that has the turn thus waits only for what the
others do before they ask for it, and since all take the same path, turns cannot deadlock.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import groupby

from hopsack.codegen.queries import stagger_of
from hopsack.ir.tile import statements as t


def stagger_products(kernel: t.TileKernel) -> t.TileKernel:
    if stagger_of(kernel.body) is None:
        return kernel
    consumer, *producers = kernel.roles
    return replace(kernel, roles=(replace(consumer, body=_in_turns(consumer.body)), *producers))


def _in_turns(body: t.Body) -> t.Body:
    result: list[t.Statement] = []
    for is_run, found in groupby(body, _may_hold_turn):
        statements = tuple(found)
        issuing = [at for at, s in enumerate(statements) if is_run and stagger_of((s,))]
        if issuing:
            first, end = issuing[0], issuing[-1] + 1
            run = (t.MmaTurn("take"), *statements[first:end], t.MmaTurn("pass"))
            result += (*statements[:first], *run, *statements[end:])
        else:
            result += (t.map_bodies(s, _in_turns) for s in statements)
    return tuple(result)


def _may_hold_turn(statement: t.Statement) -> bool:
    """Whether a warpgroup may keep the turn while it runs `statement`."""
    if isinstance(statement, t.Produce):
        return all(map(_may_hold_turn, statement.body))
    is_wait = isinstance(statement, t.RingStep) and statement.action == "wait"
    return is_wait or isinstance(statement, t.MmaGroup | t.Init)
