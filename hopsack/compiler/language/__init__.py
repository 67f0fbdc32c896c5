"""Kernels written by hand: per-thread Python in, kernel IR out.

`interpreter`, `expressions` and `generators` walk a function's syntax tree. What is known while compiling
is computed by Python itself. What is not is a `Tensor` of one number or a short vector, so that
operators, maths and promotion are those of fusions; `trace` turns these into kernel IR. `flow`
carries variables through run-time branches and loops, and `integers` keeps Python's ints whole there.

`calls` decides what Python may be given, and `objects` what it may change. `operators` and `standard` say
what Python's own operators and functions mean on run-time values. `arrays`, `groups`, `world`,
`intrinsics` and `inline_ptx` are what a kernel's code can call, and `program` specialises and launches
the result.
"""
