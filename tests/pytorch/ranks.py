"""What each rank of `test_sharding` runs: `python -m tests.pytorch.ranks DEVICE RANK RANKS STORE`."""

import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import hopsack as hs

WHOLE = Replicate()


def layer(x, w, b):
    return hs.relu(hs.linear(x, w, b))


def mlp(x, up, down, scale):
    return hs.relu(hs.relu(x @ up.T) @ down.T * scale + x)


def check_results(device, mesh):
    def placed(tensor, *placements, mesh=mesh):
        return distribute_tensor(tensor, mesh, placements)

    def check(found, wanted, *placements):
        assert found.placements == placements
        assert torch.equal(found.full_tensor(), wanted)

    # Small integers make every sum exact, and odd sizes make the shards uneven.
    x, w, b, down = (
        torch.randint(-2, 3, shape).to(mesh.device_type, torch.bfloat16)
        for shape in ((5, 15), (7, 15), (7,), (15, 7))
    )
    program, wanted = hs.jit(layer, device=device), (x @ w.T + b).relu()
    check(program(placed(x, Shard(0)), placed(w, WHOLE), placed(b, WHOLE)), wanted, Shard(0))
    check(program(placed(x, WHOLE), placed(w, Shard(0)), placed(b, Shard(0))), wanted, Shard(1))
    check(program(placed(x, Shard(1)), placed(w, Shard(1)), placed(b, WHOLE)), wanted, WHOLE)

    pending = placed(x, Shard(1)).redistribute(mesh, [WHOLE], async_op=True)
    check(program(pending, placed(w, Shard(0)), placed(b, Shard(0))), wanted, Shard(1))

    found = hs.jit(mlp, device=device)(placed(x, WHOLE), placed(w, Shard(0)), placed(down, Shard(1)), 0.5)
    check(found, ((x @ w.T).relu() @ down.T * 0.5 + x).relu(), WHOLE)

    f = hs.Fusion()
    a = f.input("a", (5, 3, 5), hs.bfloat16)
    f.output(a @ a.mT)
    batch = x.view(5, 3, 5)
    check(hs.compile(f, device=device)(placed(batch, Shard(0))), batch @ batch.mT, Shard(0))

    grid = init_device_mesh(mesh.device_type, (1, mesh.size()))
    shards = (x, Shard(0), Shard(1)), (w, WHOLE, Shard(1)), (b, WHOLE, WHOLE)
    check(program(*(placed(*shard, mesh=grid) for shard in shards)), wanted, Shard(0), WHOLE)


def check_refusals(device, mesh):
    def refused(message, function, *args, schedule=None, **keywords):
        with pytest.raises(hs.LaunchError, match=message):
            hs.jit(function, device=device, schedule=schedule)(*args, **keywords)

    x = torch.ones(4, 4, device=mesh.device_type)
    rows, columns, whole = (distribute_tensor(x, mesh, [p]) for p in (Shard(0), Shard(1), WHOLE))
    other = distribute_tensor(x, init_device_mesh(mesh.device_type, (1, mesh.size())), [WHOLE, WHOLE])
    refused(r"Shard\(1\) and Replicate\(\) do not fit", lambda a, b: a @ b, columns, whole)
    refused(r"Shard\(0\) and Shard\(1\) do not fit", lambda a, b: a + b, rows, columns)
    refused(r"Shard\(0\) and Replicate\(\) do not fit", lambda a, b: a + b, rows, whole)
    refused("needs all of axis 1", lambda a: hs.softmax(a), columns)
    refused("needs all of axis 0", lambda a: a[1:], rows)
    refused("b is on DeviceMesh.*expected the mesh of a", lambda a, b: a + b, whole, other)
    refused("b is a plain array", lambda a, b: a + b, whole, x)
    refused("expected Shard or Replicate", lambda a: -a, DTensor.from_local(x, mesh, [Partial()]))
    refused("shard is on meta", lambda a: -a, DTensor.from_local(x.to("meta"), mesh, [WHOLE]))
    refused("out= or stream= with DTensors", lambda a: -a, rows, out=rows)
    refused("a schedule of its own", lambda a: -a, rows, schedule=hs.auto_schedule)
    refused("a needs a gradient", lambda a: -a, rows.clone().requires_grad_())
    refused("sums along a sharded axis", lambda a: hs.sum(a[:, None] * a, axis=-1), columns)
    if mesh.size() > 1:
        refused("relies on the whole size", lambda a: hs.reshape(a, (4, 2, -1)), rows)


def main(device, rank, ranks, store):
    backend, place = ("nccl", "cuda") if device == "cuda" else ("gloo", "cpu")
    dist.init_process_group(
        backend, f"file://{store}", timedelta(seconds=120), world_size=int(ranks), rank=int(rank)
    )
    torch.manual_seed(0)
    mesh = init_device_mesh(place, (int(ranks),))
    assert "hopsack.torch" not in sys.modules  # a caller with DTensors need not import it
    check_results(device, mesh)
    check_refusals(device, mesh)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
