"""Records a function that the user passes to an operation, so that the operation can be made again.

    lambda s, h: s + slopes[h]    =>    2 = subscript(slopes, 1); 3 = add(0, 2); return 3

The function is called once, on scalars. The tensors that it uses from outside stay in the record, so they
count among the operation's operands. Its steps work on each element alone, and so hold for whole tensors.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from hopsack.ir.dtypes import DType
from hopsack.ir.errors import DefinitionError
from hopsack.ir.graph.nodes import Call, Callback, Input, Local, Node, in_order
from hopsack.ir.graph.ops import elementwise
from hopsack.ir.graph.ops.arguments import describe
from hopsack.ir.graph.ops.recording import map_leaves
from hopsack.ir.graph.tensor import Operand, Tensor
from hopsack.ir.index import Index

_ALSO_ELEMENTWISE = frozenset({"relu", "silu", "gelu", "full_like", "zeros_like", "ones_like"})
_LOOKUPS = frozenset({"subscript", "take"})


def record(function: Callable[..., Any], parameters: Mapping[str, DType], what: str) -> Callback:
    """What `function` does with a scalar for each of `parameters`. Messages call the function `what`."""
    scalars = [Node(Input(), (), (), dtype, name=name) for name, dtype in parameters.items()]
    try:
        inspect.signature(function).bind(*scalars)
    except TypeError as error:
        raise DefinitionError(f"{what} must take the arguments ({', '.join(parameters)}): {error}.") from None
    result = function(*map(Tensor, scalars))
    if not isinstance(result, Tensor | Index | int | float) or (isinstance(result, Tensor) and result.ndim):
        raise DefinitionError(f"{what} must return one value, but gave {describe(result)}.")

    variables = {node: Local(number) for number, node in enumerate(scalars)}
    fusion = result.fusion if isinstance(result, Tensor) else None

    def refer(value: Any) -> Any:
        value = value.node if isinstance(value, Tensor) else value
        return variables.get(value, Tensor(value, fusion)) if isinstance(value, Node) else value

    steps = []
    roots = [result.node] if isinstance(result, Tensor) else []
    for node in in_order(roots, lambda node: node.call.operands if node.call else ()):
        if (call := node.call) and not variables.keys().isdisjoint(call.operands):
            _check_step(call, variables, what)
            args, kwargs = map_leaves(refer, (call.args, call.kwargs))
            steps.append((call.function, args, kwargs))
            variables[node] = Local(len(variables))
    return Callback(tuple(parameters), tuple(steps), refer(result))


def _check_step(call: Call, variables: Mapping[Node, Local], what: str) -> None:
    name = call.function.__name__
    is_elementwise = call.function.__module__ == elementwise.__name__ or name in _ALSO_ELEMENTWISE
    is_lookup = name in _LOOKUPS and call.args[0] not in variables
    if not (is_elementwise or is_lookup) or call.results[0].shape:
        raise DefinitionError(
            f"{what} works on one score at a time, which this {name} does not. With its arguments, use "
            "elementwise operations on single values, and look single values up, as in `table[b, h]`.",
            call.location,
        )


def evaluate(callback: Callback, *arguments: Tensor) -> Operand:
    """Takes the recorded steps on tensors that broadcast together, as part of the operation in progress."""
    variables = list(arguments)

    def value_of(item: Any) -> Any:
        return variables[item.number] if isinstance(item, Local) else item

    for function, *given in callback.steps:
        args, kwargs = map_leaves(value_of, given)
        variables.append(function(*args, **kwargs))
    result: Operand = value_of(callback.result)
    return result
