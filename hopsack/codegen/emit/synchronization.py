"""Barriers, fences and the other statements that move no data."""

from __future__ import annotations

from typing import TypeAlias, assert_never

from hopsack.codegen.emit.addresses import mbarrier_address
from hopsack.codegen.emit.expressions import Evaluator
from hopsack.ir.kernel import statements as st

_FENCES = {
    "proxy_async": "fence.proxy.async.shared::cta;",
    "proxy_alias": "fence.proxy.alias;",
    "mbarrier_init": "fence.mbarrier_init.release.cluster;",
    "peer_loads": "fence.acquire.sync_restrict::shared::cluster.cluster;",
}
_RELEASE_OWN_SHARED = "fence.release.sync_restrict::shared::cta.cluster;"

Synchronization: TypeAlias = (
    (st.Barrier | st.BarrierArrive | st.WarpBarrier | st.ClusterArrive | st.ClusterWait | st.Fence)
    | (st.MbarrierInit | st.MbarrierArrive | st.MbarrierWait | st.CpAsyncArrive)
    | (st.PrefetchTensorMap | st.BulkCommit | st.BulkWait | st.WgmmaCommit)
    | (st.SetMaxRegisters | st.GridDependency)
)
"""The statements that `synchronize` writes. None of them changes a register."""


def synchronize(e: Evaluator, s: Synchronization) -> None:
    ptx = e.writer.ptx
    match s:
        case st.Barrier(threads=None):
            ptx("bar.sync $0;", e.scalar(s.name))
        case st.Barrier():  # not the aligned `bar.sync`: roles reach one barrier from different places
            ptx(f"barrier.sync $0, {s.threads};", e.scalar(s.name))
        case st.BarrierArrive():
            ptx(f"barrier.arrive $0, {s.threads};", e.scalar(s.name))
        case st.WarpBarrier():
            ptx("bar.warp.sync -1;")
        case st.ClusterArrive(own_shared=True):
            ptx(f"{_RELEASE_OWN_SHARED} barrier.cluster.arrive.relaxed;")
        case st.ClusterArrive():
            ptx(f"barrier.cluster.arrive.{'relaxed' if s.relaxed else 'release'};")
        case st.ClusterWait():
            ptx("barrier.cluster.wait.acquire;")
        case st.MbarrierInit():
            address = mbarrier_address(e, s.barrier)
            ptx(f"mbarrier.init.shared::cta.b64 {address.at(0)}, {s.count};", address.base)
        case st.MbarrierArrive():
            address = mbarrier_address(e, s.barrier, s.rank)
            expect, count = (".expect_tx", f", {s.expect_bytes}") if s.expect_bytes else ("", "")
            if s.own_shared:
                ptx(_RELEASE_OWN_SHARED)
            scope = ".relaxed.cluster" if s.own_shared else ".release.cluster" if s.cluster_scope else ""
            ptx(
                f"mbarrier.arrive{expect}{scope}.{address.space}.b64 _, {address.at(0)}{count};", address.base
            )
        case st.MbarrierWait():
            address = mbarrier_address(e, s.barrier)
            scope = ".acquire.cluster" if s.cluster_scope else ""
            attempt = f"mbarrier.try_wait.parity{scope}.shared::cta.b64 over, {address.at(0)}, $1;"
            ptx(
                f"{{ .reg .pred over; again: {attempt} @!over bra again; }}", address.base, e.scalar(s.parity)
            )
        case st.CpAsyncArrive():
            address = mbarrier_address(e, s.barrier)
            ptx(f"cp.async.mbarrier.arrive.noinc.shared::cta.b64 {address.at(0)};", address.base)
        case st.Fence():
            ptx(_FENCES[s.kind])
        case st.PrefetchTensorMap():
            ptx("prefetch.tensormap [$0];", e.arguments[s.tensor_map])
        case st.BulkCommit():
            ptx("cp.async.bulk.commit_group;")
        case st.BulkWait():
            ptx(f"cp.async.bulk.wait_group.read {s.pending};")
        case st.WgmmaCommit():
            ptx("wgmma.commit_group.sync.aligned;")
        case st.SetMaxRegisters():
            ptx(f"setmaxnreg.{'inc' if s.increase else 'dec'}.sync.aligned.u32 {s.count};")
        case st.GridDependency():
            ptx(f"griddepcontrol.{s.action};")
        case _:
            assert_never(s)
