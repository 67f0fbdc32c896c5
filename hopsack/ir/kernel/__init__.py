"""Kernel IR: per-thread structured code, consumed by the LLVM emitter and the simulator."""
