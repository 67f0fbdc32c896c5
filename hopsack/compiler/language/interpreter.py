"""Runs a function's statements while compiling, and writes kernel IR for what must wait for run time.

Kernel IR has no jumps, so `break`, `continue` and `return` set flags:

    if i >= n:                  if i >= n: skipping = True
        return          =>      if not skipping:
    y[i] = 1                        y[i] = 1
"""

from __future__ import annotations

import ast
import builtins
import inspect
import operator
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from hopsack.compiler.language import flow, intrinsics
from hopsack.compiler.language.arrays import Array
from hopsack.compiler.language.expressions import CONTAINERS, OPERATORS, Evaluator, check_key, unsupported
from hopsack.compiler.language.flow import BROKE, FLAGS, RESULT, RETURNED, SKIPPING, Variables
from hopsack.compiler.language.source import Definition, assigned_in, definition_of
from hopsack.compiler.language.trace import current
from hopsack.ir.dtypes import int64
from hopsack.ir.errors import DefinitionError
from hopsack.ir.kernel.values import ENDLESS, Register, Value, constant
from hopsack.ir.tensor import Tensor
from hopsack.runtime.dispatch import Dispatcher

MAX_CALLS = 24
_READERS = frozenset({"copy", "count", "get", "index", "items", "keys", "values"})
"""The methods of Python's containers that do not change them."""
_Kind = inspect.Parameter


@dataclass(frozen=True, eq=False)
class Function:
    """A Python function that is inlined at each call."""

    definition: Definition
    file: str
    signature: inspect.Signature
    outer: Callable[[str], Any]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        trace, bound = current(), self.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        if trace.calls >= MAX_CALLS:
            raise DefinitionError(
                f"Calls nest more than {MAX_CALLS} deep. "
                "They are inlined, so recursion must end while compiling."
            )
        location, hint = trace.builder.location, trace.hint
        trace.calls += 1
        result = _Frame(trace, self.file, self.outer).run(self.definition, bound.arguments)
        trace.builder.location, trace.hint, trace.calls = location, hint, trace.calls - 1
        if isinstance(result, flow.Unreadable):
            raise DefinitionError(f"The function's result {result.reason}.")
        return result

    def as_python(self) -> Callable[..., Any]:
        """The function for Python itself to run later, with what its free variables hold now."""
        node, names = self.definition, {}
        for name in {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}:
            with suppress(DefinitionError):  # it is one of the function's own
                found = self.outer(name)
                is_helper = isinstance(found, Function) and found is not self
                names[name] = found.as_python() if is_helper else found
        if isinstance(node, ast.Lambda):
            function: Callable[..., Any] = eval(compile(ast.Expression(node), self.file, "eval"), names)
        else:
            exec(compile(ast.Module([node], []), self.file, "exec"), names)
            function = names[node.name]
        return function


def invoke(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls anything from a kernel."""
    if isinstance(function, MethodType):
        return invoke(function.__func__, function.__self__, *args, **kwargs)
    if isinstance(function, partial):
        return invoke(function.func, *function.args, *args, **function.keywords | kwargs)
    if isinstance(function, Dispatcher):
        raise DefinitionError(f"A kernel cannot launch {function!r}. Call a plain Python function instead.")
    if callable(function) and definition_of(type(function).__call__):
        return invoke(type(function).__call__, function, *args, **kwargs)
    if function is map and args:
        return map(partial(invoke, args[0]), *args[1:], **kwargs)
    if definition := definition_of(function):
        signature = inspect.signature(function, follow_wrapped=False)
        function = Function(definition, function.__code__.co_filename, signature, partial(_free, function))
    owner = getattr(function, "__self__", None) if inspect.isbuiltin(function) else None
    if isinstance(owner, CONTAINERS) and function.__name__ not in _READERS:
        current().check_changeable(owner)
    if isinstance(owner, str):
        intrinsics.check_formattable((args, kwargs))
    return intrinsics.in_kernel(function)(*args, **kwargs)


def _free(function: FunctionType, name: str) -> Any:
    if name in function.__code__.co_freevars and function.__closure__:
        return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents
    for names in (function.__globals__, vars(builtins)):
        if name in names:
            return names[name]
    raise DefinitionError(f"{name} is not defined.")


class _Frame(Evaluator):
    _loops = 0
    _breaks = 0
    """How many `break`s of the innermost loop have been met."""

    def run(self, definition: Definition, arguments: dict[str, Any]) -> Any:
        self.variables = {name: self.trace.settled(value) for name, value in arguments.items()}
        if isinstance(definition, ast.Lambda):
            return self.evaluate(definition.body)
        self.own_names = set(assigned_in(definition.body))
        self.variables |= {**dict.fromkeys(FLAGS, False), RESULT: flow.UNUSED}
        self._block([*definition.body, ast.copy_location(ast.Return(None), definition)])
        return None if self.variables[RESULT] is flow.UNUSED else self.variables[RESULT]

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return invoke(function, *args, **kwargs)

    def define(self, node: Definition) -> Function:
        def parameter(kind: Any, arg: ast.arg, default: ast.expr | None = None) -> inspect.Parameter:
            return _Kind(arg.arg, kind, default=self.evaluate(default) if default else _Kind.empty)

        args = node.args
        kinds = [_Kind.POSITIONAL_ONLY] * len(args.posonlyargs) + [_Kind.POSITIONAL_OR_KEYWORD] * len(
            args.args
        )
        defaults = [None] * (len(kinds) - len(args.defaults)) + args.defaults
        parameters = [
            *map(parameter, kinds, args.posonlyargs + args.args, defaults),
            *([parameter(_Kind.VAR_POSITIONAL, args.vararg)] if args.vararg else ()),
            *map(partial(parameter, _Kind.KEYWORD_ONLY), args.kwonlyargs, args.kw_defaults),
            *([parameter(_Kind.VAR_KEYWORD, args.kwarg)] if args.kwarg else ()),
        ]
        return Function(node, self.file, inspect.Signature(parameters), self.look_up)

    def bind(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Name(name):
                self.trace.hint = name
                self.variables[name] = self.trace.settled(value)
            case ast.Tuple(parts) | ast.List(parts):
                items = list(value)
                for at, part in enumerate(parts):
                    if isinstance(part, ast.Starred) and len(items) >= len(parts) - 1:
                        rest = slice(at, at + len(items) - len(parts) + 1)
                        items[rest] = [items[rest]]
                if len(items) != len(parts):
                    raise DefinitionError(f"Cannot unpack {len(items)} values into {len(parts)} targets.")
                for part, item in zip(parts, items, strict=True):
                    self.bind(part.value if isinstance(part, ast.Starred) else part, item)
            case ast.Subscript(container, key):
                self._store(target, self.evaluate(container), self.evaluate(key), value)
            case _:
                raise DefinitionError(
                    f"A kernel cannot assign to `{ast.unparse(target)}`; only to variables and elements."
                )

    def _store(self, target: ast.expr, container: Any, key: Any, value: Any) -> None:
        self.locate(target)
        if isinstance(container, Tensor):
            raise DefinitionError("A vector cannot be changed in place. Use hs.local, or make a new one.")
        if not isinstance(container, Array):
            check_key(container, key)
            self.trace.check_changeable(container)
            value = self.trace.settled(value)
        container[key] = value

    # Statements

    def _block(self, statements: Sequence[ast.stmt]) -> None:
        for at, statement in enumerate(statements):
            if self.variables[SKIPPING] is not False:
                self._unless_skipping(partial(self._block, statements[at:]))
                return
            self.locate(statement)
            self._statement(statement)

    def _statement(self, node: ast.stmt) -> None:
        evaluate = self.evaluate
        self.trace.hint = next(iter(assigned_in(getattr(node, "targets", ()))), "t")
        match node:
            case ast.Expr(value):
                evaluate(value)
            case ast.Assign(targets, source):
                value = self.trace.settled(evaluate(source))
                for target in targets:
                    self.bind(target, value)
            case ast.AnnAssign(target, _, given):
                if given:
                    self.bind(target, evaluate(given))
            case ast.AugAssign(ast.Subscript() as target, op, source):
                container, key = evaluate(target.value), evaluate(target.slice)
                value = self._augmented(op, self.element(container, key), evaluate(source))
                self._store(target, container, key, value)
            case ast.AugAssign(target, op, source):
                self.bind(target, self._augmented(op, evaluate(target), evaluate(source)))
            case ast.If(test, body, otherwise):
                self._branch(evaluate(test), partial(self._block, body), partial(self._block, otherwise))
            case ast.For() | ast.While() if node.orelse:
                raise DefinitionError("A kernel's loop cannot have an else. Set a variable before the break.")
            case ast.For():
                self._for(node, evaluate(node.iter))
            case ast.While():
                self._while(node)
            case ast.Continue():
                self.variables[SKIPPING] = True
            case ast.Break():
                self.variables |= {SKIPPING: True, BROKE: True}
                self._breaks += 1
            case ast.Return():
                result = node.value and evaluate(node.value)
                self.variables |= {**dict.fromkeys(FLAGS, True), RESULT: result}
            case ast.Assert():
                if __debug__:
                    self._branch(evaluate(node.test), lambda: None, partial(self._fail, node))
            case ast.FunctionDef(name, decorator_list=[]):
                self.variables[name] = self.define(node)
            case ast.Pass():
                pass
            case _:
                raise unsupported(node)

    def _augmented(self, op: ast.operator, old: Any, operand: Any) -> Any:
        function = OPERATORS[type(op)]
        if isinstance(old, CONTAINERS):  # which change in place, under all their names
            self.trace.check_changeable(old)
            function = getattr(operator, f"i{function.__name__.rstrip('_')}")
        return function(old, operand)

    def _fail(self, node: ast.Assert) -> None:
        message = self.evaluate(node.msg) if node.msg else ast.unparse(node.test)
        self.locate(node)
        intrinsics.fail(message)

    def _branch(self, test: Any, then: Callable[[], None], otherwise: Callable[[], None]) -> None:
        if not isinstance(test, Tensor):
            (then if test else otherwise)()
            return
        before = self.variables

        def arm(run: Callable[[], None]) -> Variables:
            self.variables = dict(before)
            run()
            return self.variables

        condition = self.trace.condition(test)
        self.variables = flow.branch(self.trace, condition, partial(arm, then), partial(arm, otherwise))

    def _unless_skipping(self, run: Callable[[], None]) -> None:
        def skip() -> None:  # outside loops, only a return can have been the cause
            self.variables |= dict.fromkeys([SKIPPING] if self._loops else FLAGS, True)

        def go_on() -> None:
            self.variables |= dict.fromkeys(FLAGS, False)
            run()

        self._branch(self.variables[SKIPPING], skip, go_on)

    # Loops

    def _for(self, node: ast.For, items: Any) -> None:
        self.locate(node)
        if not isinstance(items, range | intrinsics.Range):
            self._unroll(node, items)
            return
        bounds, backwards = intrinsics.loop_bounds(items)

        def iteration(counter: Register) -> None:
            self.bind(node.target, self.trace.tensor(counter * -1 if backwards else counter))
            self._block(node.body)

        self._loop(bounds, [node.target, *node.body], iteration)

    def _while(self, node: ast.While) -> None:
        leave = ast.copy_location(ast.Break(), node)
        step = ast.copy_location(ast.If(node.test, node.body, [leave]), node)
        bounds = constant(int64, 0), ENDLESS, constant(int64, 1)
        if not self._loop(bounds, [step], lambda _: self._block([step])):
            self.variables |= dict.fromkeys(FLAGS, True)  # only a return gets out

    def _loop(
        self, bounds: Sequence[Value], nodes: Sequence[ast.AST], run: Callable[[Register], None]
    ) -> bool:
        """Says whether the loop has a `break`."""

        def iteration(variables: Variables, counter: Register) -> Variables:
            self.variables = variables
            run(counter)
            return self.variables

        outer, self._breaks = self._breaks, 0
        self._loops += 1
        self.variables = flow.loop(self.trace, bounds, self.variables, assigned_in(nodes), iteration)
        self._loops -= 1
        breaks, self._breaks = self._breaks, outer
        return breaks > 0

    def _unroll(self, node: ast.For, items: Iterable[Any]) -> None:
        def iteration(item: Any) -> None:
            self.bind(node.target, item)
            self._block(node.body)

        outer = self._breaks
        self._loops += 1
        for count, item in enumerate(self.iterable(items), 1):
            self.locate(node)
            intrinsics.check_unrolling(count)
            self._unless_skipping(partial(iteration, item))
            self.variables[SKIPPING] = self.variables[BROKE]
            if self.variables[BROKE] is True:
                break
        self._loops, self._breaks = self._loops - 1, outer
        self.variables |= dict.fromkeys(FLAGS, self.variables[RETURNED])
