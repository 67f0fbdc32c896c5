"""The frame of a kernel: its shared memory and barriers, its set-up, its roles side by side, and its exit."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace

from hopsack.codegen.distribute.barriers import Barriers, name_barriers, spans_cluster
from hopsack.codegen.distribute.budgets import (
    check_wgmma_registers,
    register_budgets,
    teams_of,
    whole_warpgroups,
)
from hopsack.codegen.distribute.parts import blocks_of
from hopsack.codegen.distribute.rings import LoadRing, Rings
from hopsack.codegen.distribute.role import RoleWriter
from hopsack.codegen.distribute.scope import Scope
from hopsack.codegen.distribute.tma import Boxes, plan_boxes
from hopsack.codegen.queries import only_issues, shared_elements, with_blanks
from hopsack.codegen.requirements import Requirements
from hopsack.ir.errors import ScheduleError
from hopsack.ir.index import product
from hopsack.ir.kernel import statements as st
from hopsack.ir.kernel.builder import KernelBuilder
from hopsack.ir.kernel.values import BLOCK, LANE, THREAD, WARP_INDEX, Shared, as_value
from hopsack.ir.launch import TensorMap
from hopsack.ir.target import MAX_BLOCKS, RESIDENT_CLUSTERS, WARP, Target
from hopsack.ir.tile import statements as t
from hopsack.ir.tile.shared_memory import RENDEZVOUS_MBARRIERS


def distribute(
    kernel: t.TileKernel,
    target: Target,
    requirements: Requirements,
    wide: bool,
    before: Sequence[st.Kernel] = (),
) -> st.Kernel:
    """`before` are the kernels that take the earlier blocks of its launch, if it shares one."""
    check_wgmma_registers(kernel)
    teams = teams_of(kernel)
    budgets = register_budgets(kernel, teams)
    threads = kernel.roles[-1].end
    builder = KernelBuilder(
        kernel.name,
        block=whole_warpgroups(threads) if budgets else threads,
        cluster=kernel.cluster,
        part=len(before),
    )
    builder.location = kernel.location
    for other in before:
        builder.avoid_names_of(other)
    block = BLOCK - builder.parameter(blocks_of(before)) if before else BLOCK
    shared = {
        tile: builder.shared(tile.name, tile.dtype, shared_elements(kernel, tile), start=address)
        for tile, address in kernel.addresses.items()
    }
    statements = list(t.walk(kernel.body))
    boxes = _plan_transfers(kernel, requirements)
    filled = dict.fromkeys(s.ring for s in statements if isinstance(s, t.Fill))
    rings = {ring: LoadRing.plan(builder, kernel, ring, boxes) for ring in filled}
    counts = {buffer: count for ring in rings.values() for buffer, count in ring.counts.items()}
    if any(spans_cluster(s) for role in kernel.roles[1:] for s in t.walk(role.body)):
        raise ScheduleError(
            "The producer of a warp-specialised ring cannot reduce across a cluster.", kernel.location
        )
    reads_peers = any(map(spans_cluster, statements))
    has_rendezvous = reads_peers and len(kernel.roles) > 1
    rendezvous = builder.mbarriers("rendezvous", RENDEZVOUS_MBARRIERS) if has_rendezvous else None
    counts |= {rendezvous: kernel.cluster} if rendezvous else {}
    has_peers = reads_peers or any(ring.multicast for ring in rings.values())

    _set_up(builder, list(boxes.values()), counts, has_peers)
    has_early_role = any(role.is_early for role in kernel.roles)
    if kernel.launches_early and not has_early_role:
        _await_previous_kernel(builder)
    names = name_barriers(kernel)
    for at, roles in enumerate(teams):
        with ExitStack() as outer:
            if len(teams) > 1:
                end = teams[at + 1][0].first if at + 1 < len(teams) else builder.block
                name = " and ".join(role.name for role in roles)
                outer.enter_context(builder.role(name, range(roles[0].first // WARP, end // WARP)))
            if budgets:
                builder.add(st.SetMaxRegisters(budgets[at], increase=at == 0))
            for role in roles:
                with ExitStack() as inner:
                    is_issuer = role is not kernel.roles[0] and only_issues(role.body)
                    is_alone = is_issuer and not with_blanks(role.body)
                    if is_issuer:
                        own = WARP_INDEX.equals(role.first // WARP)
                        inner.enter_context(builder.when(own & LANE.equals(0) if is_alone else own))
                    # After setmaxnreg, where an early warp would be held up by the rest of its warpgroup.
                    if has_early_role and not role.is_early:
                        _await_previous_kernel(builder)
                    scope = Scope(builder, kernel, role, shared, requirements, wide)
                    scope.is_alone = is_alone
                    cursors = Rings(scope, rings)
                    RoleWriter(scope, cursors, Barriers(scope, names, rendezvous), boxes).write(block)
                    cursors.await_peers()
    # No block may leave while another can still read its shared memory.
    if _leaves_peers_reading(kernel.body):
        builder.add(st.ClusterArrive(relaxed=True))
        builder.add(st.ClusterWait())

    if builder.shared_bytes > target.shared_bytes:
        raise ScheduleError(
            f"With the scratch of its reductions, {kernel.name} needs {builder.shared_bytes:,} bytes of "
            f"shared memory; a block has {target.shared_bytes:,}.",
            kernel.location,
        )
    grid = product(extent for _, extent in kernel.grid) * kernel.cluster
    if RESIDENT_CLUSTERS.name not in grid.symbols:
        requirements.require(grid <= MAX_BLOCKS, f"the grid of {kernel.name}", kernel.location)
    return builder.finish(requirements.restore(grid), dependent=kernel.launches_early)


def _await_previous_kernel(builder: KernelBuilder) -> None:
    """The next kernel may start only after the wait, since its early loads count on all before this one."""
    builder.add(st.GridDependency("wait"))
    builder.add(st.GridDependency("launch_dependents"))


def _plan_transfers(kernel: t.TileKernel, requirements: Requirements) -> dict[t.Transfer, Boxes]:
    """The boxes of each TMA copy. Copies of a statement for other iterations share its tensor map."""
    boxes: dict[t.Transfer, Boxes] = {}
    maps: dict[t.Tile, TensorMap] = {}
    for transfer in dict.fromkeys(s for s in t.walk(kernel.body) if isinstance(s, t.Transfer)):
        own = plan_boxes(kernel, transfer, requirements)
        boxes[transfer] = replace(own, tensor_map=maps.setdefault(transfer.tile, own.tensor_map))
    return boxes


def _set_up(
    builder: KernelBuilder, boxes: Sequence[Boxes], counts: Mapping[Shared, int], has_peers: bool
) -> None:
    if not boxes and not counts:
        return
    with builder.when(THREAD.equals(0)):
        for tensor_map in dict.fromkeys(found.tensor_map for found in boxes):
            builder.add(st.PrefetchTensorMap(builder.argument(tensor_map)))
        for buffer, count in counts.items():
            for slot in range(buffer.size // buffer.dtype.itemsize):
                builder.add(st.MbarrierInit(st.Mbarrier(buffer, as_value(slot)), count))
        if counts and (boxes or has_peers):
            builder.add(st.Fence("mbarrier_init"))
    if counts and has_peers:
        builder.add(st.ClusterArrive(relaxed=True))
        builder.add(st.ClusterWait())
    elif counts:
        builder.barrier()


def _leaves_peers_reading(body: t.Body) -> bool:
    """Whether another block may still be reading this one's shared memory when `body` ends.

    In a loop, a reduction across the cluster ends with a barrier of its own.
    """
    outside = t.without(body, lambda s: isinstance(s, t.Loop) and not s.unrolled)
    return t.Sync in map(type, filter(spans_cluster, t.walk(body))) or any(
        map(spans_cluster, t.walk(outside))
    )
