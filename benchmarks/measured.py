"""The workloads of the suites `attention`, `indices` and `matmuls`: what one is, and how it is measured."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import torch

import hopsack as hs
from benchmarks import suite
from benchmarks.checks import checked_error, distance, tensors
from benchmarks.processes import reason_for


@dataclass(frozen=True)
class Workload:
    title: str
    inputs: Callable
    """Makes one set of random inputs."""
    ours: Callable
    exact: Callable
    """Takes the inputs before any call has changed them, and gives the right results in new arrays."""
    peers: dict[str, Callable]
    """Each takes a set of inputs, does all that is not timed, and returns a call without arguments."""
    flops: float = 0
    moved: int | None = None
    """The bytes that a call must read and write, if that is not all of its inputs and results."""
    max_error: float = 3e-3
    """The largest relative error, in norm, that Hopsack's results may have."""
    max_peer_error: float | None = None
    """The same for the peers, if they may round more often."""
    sample: Callable = lambda result: result
    """Picks the part of a result that `exact` gives."""
    max_apart: float | None = None
    """How far the whole of Hopsack's results may be from each peer's, if they are compared."""
    compile: Callable | None = hs.jit
    """Takes `ours` and a `device`, and gives a program. Without it, `ours` is called as it is."""

    def program(self, device="cuda"):
        return self.compile(self.ours, device=device) if self.compile else self.ours

    def make(self, device="cuda"):
        with torch.device(device):
            return self.inputs()


def eager(function):
    return lambda *inputs: partial(function, *inputs)


def inductor(function):
    compiled = cache(lambda: torch.compile(function, dynamic=False, fullgraph=True))
    return lambda *inputs: partial(compiled(), *inputs)


def error_of(workload, result, exact, limit=None):
    """The largest relative error, in norm, among a call's results. It raises if they are wrong."""
    found = map(workload.sample, tensors(result))
    return checked_error(found, tensors(exact), limit or workload.max_error)


def measure(workload, peers, quick):
    program, inputs = workload.program(), workload.make()
    exact, calls, left_out = workload.exact(*inputs), {"ours": partial(program, *inputs)}, {}
    result = tensors(calls["ours"]())
    errors = {"ours": error_of(workload, result, exact)}
    for name in (name for name in workload.peers if name in peers):
        try:
            theirs = (call := workload.peers[name](*inputs))()
            errors[name], calls[name] = error_of(workload, theirs, exact, workload.max_peer_error), call
        except Exception as error:
            traceback.print_exc()
            left_out[name] = reason_for(error)
            continue
        if workload.max_apart and not (apart := distance(result, tensors(theirs))) < workload.max_apart:
            raise ArithmeticError(f"As a whole, the result is {apart:.2e} from that of {name}.")

    moved = workload.moved or sum(x.nbytes for x in (*inputs, *result))
    row = suite.time_beside_peers(workload, calls, lambda *x: partial(program, *x), moved, quick)
    row |= suite.kernel_figures(program.lower(*inputs)) if workload.compile else {}
    return row | {
        "workspace_bytes": suite.workspace_of(calls["ours"]),
        "errors": errors,
        "left_out": left_out,
    }
