"""Lowering of a schedule to kernel IR, and of kernel IR to PTX and machine code."""
