"""Runs kernel IR with NumPy, and reports whatever the hardware would leave undefined.

`program` flattens a kernel into instructions, and `machine` runs them on the `state` of one cluster
at a time. `clocks` and `shadow` find races. `recording` notes what one cluster does, to draw it.
`ranks` runs a launch on several ranks, which share a `world`, with `world_clocks` and `world_shadow`.
The other modules each model a family of instructions.
"""

from hopsack.runtime.simulator.counters import Counters
from hopsack.runtime.simulator.estimate import estimate_seconds
from hopsack.runtime.simulator.launch import simulate
from hopsack.runtime.simulator.ranks import Rank, simulate_ranks

__all__ = ["Counters", "Rank", "estimate_seconds", "simulate", "simulate_ranks"]
