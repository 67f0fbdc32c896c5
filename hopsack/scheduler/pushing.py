"""The `push_view` primitive, which moves a view from the result of a stage to its operands."""

from __future__ import annotations

from dataclasses import replace

from hopsack.ir.errors import ScheduleError
from hopsack.ir.expressions import Choose, Expr, Given, Read, cast, in_order, rewrite, substitute, uncast
from hopsack.ir.graph import position
from hopsack.scheduler.stage import Stage


def push_view(view: Stage) -> list[Stage]:
    s, read = view.schedule, view.body and uncast(view.body)
    if view.reducer or not isinstance(read, Read) or not isinstance(source := read.source, Stage):
        raise ScheduleError(f"{view} is not a view of another stage, so there is nothing to push.")
    is_piecewise = source.body and any(isinstance(node, Choose | Given) for node in in_order([source.body]))
    if source.body is None or source.is_output or source.terms or is_piecewise:
        raise ScheduleError(
            f"Cannot push {view} through {source}; it takes a map or a whole reduction that is not an output."
        )
    if source.reducer and (view.lines or not (view.is_output or view.body is read)):
        raise ScheduleError(f"Call push_view on {view} before scheduling it, and on the view, not on a cast.")

    rank, made = len(view.shape), []
    sizes = [*view.shape, *(axis.extent for axis in source.reduce_axes)]
    values = {position(at).name: value for at, value in enumerate(read.indices)}
    values |= {position(len(source.shape) + at).name: position(rank + at) for at in range(len(sizes) - rank)}

    def moved(node: Expr) -> Expr:
        node = substitute(node, values)
        if not isinstance(node, Read) or not isinstance(operand := node.source, Stage):
            return node
        whole = {position(at): size for at, size in enumerate(sizes)}
        if all(whole.get(value) is size for value, size in zip(node.indices, operand.shape, strict=True)):
            return node
        used = [at for at in range(len(sizes)) if any(position(at).name in x.symbols for x in node.indices)]
        part = Stage(
            s, s.new_name(None, f"{operand}_part"), node.dtype, [sizes[at] for at in used], view.location
        )
        part.body = substitute(node, {position(at).name: position(own) for own, at in enumerate(used)})
        s.insert(part, before=view)
        made.append(part)
        return replace(node, source=part, indices=tuple(map(position, used)))

    (body,) = rewrite([source.body], moved)
    if source.reducer:
        view.reducer, view.is_contraction, view.is_tf32 = (
            source.reducer,
            source.is_contraction,
            source.is_tf32,
        )
        view.reduce_axes = s.new_axes(view, sizes[rank:], is_reduction=True)
        view.nest += view.reduce_axes
    view.body = body if source.reducer else cast(body, view.dtype)
    return made
