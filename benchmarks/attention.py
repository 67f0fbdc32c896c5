"""Times attention beside its peers: `python -m benchmarks.attention [workload ...] [--peers ...]`."""

import traceback
from functools import partial

import torch

from benchmarks import suite, tables
from benchmarks.attention_workloads import PEERS
from benchmarks.contenders import tensors

MAX_ERROR = 6e-3
"""Of the norm. Rounding the weights and the result to bfloat16 costs about 2.4e-3."""


def plan_of(workload, inputs):
    return workload.program().lower(*inputs)


def distance(found, wanted):
    """The largest relative error, in norm, among pairs of arrays. It is NaN if any is."""
    pairs = zip(found, wanted, strict=True)
    return torch.stack([(x.double() - y).norm() / y.double().norm() for x, y in pairs]).max().item()


def checker(workload, inputs):
    """A function that gives a result's error against float64 on three heads, and raises if it is wrong."""
    batch, heads = inputs[0].shape[:2]
    sample = [(0, 0), (batch // 2, heads // 2 - 1), (batch - 1, heads - 1)]
    exact = [torch.stack(x) for x in zip(*(workload.exact(*head, *inputs) for head in sample), strict=True)]

    def error_of(result):
        error = distance([torch.stack([x[head] for head in sample]) for x in tensors(result)], exact)
        if not error < MAX_ERROR:
            raise ArithmeticError(f"The result is wrong: its relative error is {error:.2e}.")
        return error

    return error_of


def measure(workload, peers=PEERS, quick=False, program=None):
    """The figures of a workload. `program` takes the place of its own."""
    program, inputs = program or workload.program(), workload.make()
    error_of, result = checker(workload, inputs), tensors(program(*inputs))
    errors, calls, left_out = {"ours": error_of(result)}, {"ours": partial(program, *inputs)}, {}
    for name in (name for name in workload.peers if name in peers):
        try:
            theirs = (call := workload.peers[name](*inputs))()
            errors[name], calls[name] = error_of(theirs), call
        except Exception as error:
            traceback.print_exc()
            left_out[name] = suite.reason_for(error)
            continue
        if not (apart := distance(result, tensors(theirs))) < 2 * MAX_ERROR:
            raise ArithmeticError(f"Over all heads, the result is {apart:.2e} from that of {name}.")

    moved = sum(x.nbytes for x in (*inputs, *result))
    row = suite.time_beside_peers(workload, calls, lambda *x: partial(program, *x), moved, quick)
    row |= {"errors": errors, **suite.kernel_figures(program.lower(*inputs))}
    return row | {"workspace_bytes": suite.workspace_of(calls["ours"]), "left_out": left_out}


SUITE = suite.Suite(
    "attention",
    ("Flex",),
    plan_of,
    measure,
    tables.ATTENTION_COLUMNS,
    tables.attention_cells,
    times_compiles=True,
)

if __name__ == "__main__":
    suite.main(SUITE, __doc__)
