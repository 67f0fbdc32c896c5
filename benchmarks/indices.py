"""Times work whose indices come from memory: `python -m benchmarks.indices [workload ...] [--peers ...]`."""

import traceback
from functools import partial

import torch

import hopsack as hs
from benchmarks import suite, tables
from benchmarks.contenders import tensors
from benchmarks.indices_workloads import PEERS


def program_of(workload):
    return hs.jit(workload.ours, device="cuda") if workload.is_jit else workload.ours


def plan_of(workload, inputs):
    if workload.is_jit:
        return program_of(workload).lower(*inputs)
    workload.ours(*inputs)
    return None


def error_of(workload, result, exact):
    """The largest relative error, in norm, among a call's results. It raises if they are wrong."""
    pairs = zip(tensors(result), tensors(exact), strict=True)
    error = torch.stack([(x.double() - y).norm() / y.double().norm() for x, y in pairs]).max().item()
    if not error <= workload.max_error:
        raise ArithmeticError(f"The result is wrong: its relative error is {error:.2e}.")
    return error


def measure(workload, peers=PEERS, quick=False, program=None):
    """The figures of a workload. `program` takes the place of the automatically scheduled one."""
    program, inputs = program or program_of(workload), workload.make()
    exact, calls, left_out = workload.exact(*inputs), {"ours": partial(program, *inputs)}, {}
    result = tensors(calls["ours"]())
    errors = {"ours": error_of(workload, result, exact)}
    for name in (name for name in workload.peers if name in peers):
        try:
            call = workload.peers[name](*inputs)
            errors[name], calls[name] = error_of(workload, call(), exact), call
        except Exception as error:
            traceback.print_exc()
            left_out[name] = suite.reason_for(error)

    moved = workload.moved or sum(x.nbytes for x in (*inputs, *result))
    row = suite.time_beside_peers(workload, calls, lambda *x: partial(program, *x), moved, quick)
    row |= suite.kernel_figures(program.lower(*inputs)) if workload.is_jit else {}
    return row | {"errors": errors, "left_out": left_out}


SUITE = suite.Suite("indices", "Inductor", plan_of, measure, tables.INDICES_COLUMNS, tables.indices_cells)

if __name__ == "__main__":
    suite.main(SUITE, __doc__)
