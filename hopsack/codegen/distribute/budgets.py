"""Shares a multiprocessor's registers out among the roles of a kernel, with `setmaxnreg`.

    384 threads start with 168 each     =>     producer: 128 threads with 40; consumer: 256 with 232

A warpgroup sets its count as one, and can grow only by what other warpgroups of its block give up.
"""

from __future__ import annotations

from collections.abc import Sequence

from hopsack.codegen.queries import only_issues, with_blanks
from hopsack.ir.errors import ScheduleError
from hopsack.ir.instructions import WGMMA
from hopsack.ir.symbols import SymbolKind
from hopsack.ir.target import REGISTER_STEP, ROLE_REGISTERS, WARPGROUP, starting_registers
from hopsack.ir.tile import statements as t

_ISSUER_REGISTERS = 40
"""What a producer keeps if it only issues TMA loads."""
_FEWEST_REGISTERS = ROLE_REGISTERS.start
_MANY_ACCUMULATORS = 192
"""With more accumulators than this in a thread, such a producer keeps only `_FEWEST_REGISTERS`."""
_FEW_ACCUMULATORS = 160
"""With at most this many, even a consumer that overlaps its products can leave `_ISSUER_REGISTERS`."""
_LOADER_REGISTERS = 88
"""What a producer keeps if its threads load or compute the tiles themselves."""
_MOST_REGISTERS = 240
"""The most that a consumer is given unasked."""


def teams_of(kernel: t.TileKernel) -> list[list[t.Role]]:
    """The roles, with all that only issue TMA loads together, since they share a warpgroup."""
    issuers = [role for role in kernel.roles[1:] if only_issues(role.body)]
    return [[role] for role in kernel.roles if role not in issuers] + [issuers] * bool(issuers)


def whole_warpgroups(threads: int) -> int:
    return -(-threads // WARPGROUP) * WARPGROUP


def register_budgets(kernel: t.TileKernel, teams: Sequence[Sequence[t.Role]]) -> list[int]:
    """The registers of each team's threads, the consumer's first, or nothing if none are moved.

    Unless the schedule asks for them, they move only if producers can spare some that a wgmma consumer lacks.
    """
    sizes = [whole_warpgroups(sum(role.threads * role.ways for role in roles)) for roles in teams]
    at_launch = starting_registers(sum(sizes) // WARPGROUP)
    producers = [_producer_registers(kernel, roles) for roles in teams[1:]]
    left = at_launch * sum(sizes) - sum(n * size for n, size in zip(producers, sizes[1:], strict=True))
    most = left // sizes[0] // REGISTER_STEP * REGISTER_STEP
    asked = {ring.budget: ring for ring in kernel.rings if ring.budget}
    consumer = next(iter(asked)).consumer if asked else min(most, _MOST_REGISTERS)
    if any(budget.consumer != consumer for budget in asked):
        objection = "its rings have one consumer, so they must agree on that one's count"
    elif any(roles[0].first % WARPGROUP for roles in teams):
        objection = (
            f"setmaxnreg acts on whole warpgroups, so each role needs a multiple of {WARPGROUP} threads"
        )
    elif not producers or not max(producers) < at_launch < consumer:
        objection = (
            f"each of its {sum(sizes)} threads starts with {at_launch}. Its producers, with {producers}, "
            "must have fewer than that, and its consumer more"
        )
    elif consumer > most:
        objection = f"its producers, with {producers}, leave the consumer at most {most}"
    else:
        multiplies = any(isinstance(s, t.Mma) for s in t.walk(kernel.roles[0].body))
        return [consumer, *producers] if asked or multiplies else []
    if asked:
        raise ScheduleError(
            f"{kernel.name} cannot have {' and '.join(map(str, asked))}: {objection}.",
            next(iter(asked.values())).location,
        )
    return []


def check_wgmma_registers(kernel: t.TileKernel) -> None:
    """Refuses a block of so many threads that ptxas would refuse its wgmma."""
    threads = kernel.roles[-1].end
    at_launch = starting_registers(whole_warpgroups(threads) // WARPGROUP)
    for mma in (s for s in t.walk(kernel.body) if isinstance(s, t.Mma)):
        n = mma.tile.axes[1].extent
        least = WGMMA.least_registers(n, a_in_registers=isinstance(mma.a.source, t.Registers))
        if least > at_launch:
            raise ScheduleError(
                f"A wgmma of {n} columns needs {least} registers a thread from the start, but each of the "
                f"{threads} threads of {kernel.name} starts with {at_launch}. Use fewer warps or columns.",
                mma.tile.location,
            )


def _producer_registers(kernel: t.TileKernel, roles: Sequence[t.Role]) -> int:
    rings = [s.ring for role in roles for s in t.walk(role.body) if isinstance(s, t.Fill)]
    asked = sorted({ring.budget.producer for ring in rings if ring.budget})
    if len(asked) > 1:
        raise ScheduleError(
            f"The producers of {kernel.name} that only issue TMA loads share a warpgroup, so they cannot "
            f"have {asked} registers. Give them one count.",
            rings[0].location,
        )
    if asked:
        return asked[0]
    if not only_issues(roles[0].body):
        return _LOADER_REGISTERS
    sums = t.buffers_written(s for s in t.computes(kernel.body) if isinstance(s, t.Mma | t.Reduce))
    accumulators = sum(kernel.registers[buffer].size for buffer in sums)
    can_spare = kernel.roles[0].end <= 2 * WARPGROUP and accumulators <= _FEW_ACCUMULATORS
    if can_spare and any(map(_follows_memory, roles)):
        return _ISSUER_REGISTERS
    # Overlap keeps two accumulators and an operand alive at once, so its consumer gets all that it can use.
    # A step of registers for three warpgroups costs the producer three of its own, and so it can keep one.
    if any(isinstance(s, t.Mma) and (s.lag or s.stagger) for s in t.walk(kernel.body)):
        return _FEWEST_REGISTERS + REGISTER_STEP * (kernel.roles[0].end > 2 * WARPGROUP)
    return _FEWEST_REGISTERS if accumulators > _MANY_ACCUMULATORS else _ISSUER_REGISTERS


def _follows_memory(role: t.Role) -> bool:
    """Whether a producer holds the numbers of pages, or overwrites the tiles that cross a length."""
    places = (value for s in t.computes(role.body) for value in t.indices_in(s))
    return bool(with_blanks(role.body)) or SymbolKind.ARRAY.occurs_in(*places)
