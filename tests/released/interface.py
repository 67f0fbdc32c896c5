"""Reaches what the manual describes as a user would, and writes down how each part of it can be called.

Nothing here names a module or a class that is not public, so those may move. To record a release:

    python -m tests.released.interface > tests/released/<commit>/interface.txt

Each line is a name, followed for a function by its signature. A default that is no literal shows as `...`.
"""

import argparse
import ast
import inspect
import runpy
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import numpy as np

import hopsack as hs

_ARITHMETIC = "add sub mul floordiv mod xor"
_COMPARISONS = "__lt__ __le__ __gt__ __ge__ __eq__"
_GROUP = "rank size sync sum min max reduce broadcast"
_ARRAY = "shape strides ndim size dtype __getitem__ __setitem__ load store"
_ATOMICS = "atomic_add atomic_min atomic_max atomic_exchange atomic_compare_and_swap"


def _operators(names):
    return " ".join(f"__{name}__ __r{name}__" for name in names.split())


MEMBERS = {
    "fusion": "input scalar output",
    "tensor": "shape dtype ndim size T mT astype named __getitem__ __neg__ __pos__ __abs__ __invert__ __ne__ "
    f"__len__ __iter__ {_COMPARISONS} "
    f"{_operators(f'{_ARITHMETIC} truediv pow matmul and or lshift rshift')}",
    "dtype": "numpy",
    "size": f"min max {_COMPARISONS} {_operators(_ARITHMETIC)}",
    "spec": "shape dtype strides offset",
    "dim": "name min max",
    "target": "name multiprocessors shared_bytes l2_bytes memory_bandwidth resident_clusters",
    "params": "tile swap warpgroups stages smem_swizzle warp_specialized persistent tile_group pingpong "
    "cluster split_k split_k_through load prologue epilogue_load store launch_early",
    "schedule": "__getitem__ inputs outputs stages symbols target copy replay example assume cache_read "
    "cache_write circular_buffer warp_specialize",
    "stage": "name shape dtype producers axes reduce_axes loops split fuse reorder remap unroll vectorize "
    "bind compute_root compute_at compute_with store_at launch_early set_layout rfactor push_view tensorize "
    "multicast alternate",
    "axis": "extent is_reduction",
    "compiled": "__call__ lower save",
    "jitted": "__call__ lower save",
    "loaded": "__call__",
    "plan": "kernels schedule loop_nest explain report simulate _repr_html_",
    "planned_kernel": "name grid block cluster shared_bytes params ptx registers spill_bytes",
    "simulation": "outputs bank_conflicts sectors",
    "error": "message location",
    "location": "file line",
    "kernel": "__call__ lower",
    "lowered_kernel": "ptx registers spill_bytes shared_bytes",
    "argument_array": f"{_ARRAY} {_ATOMICS}",
    "shared_array": f"{_ARRAY} {_ATOMICS}",
    "local_array": _ARRAY,
    "hs.warp": f"{_GROUP} index count scan shuffle ballot any all",
    "hs.block": f"{_GROUP} index count scan",
    "hs.cluster": f"{_GROUP} index count peer",
    "hs.grid": _GROUP,
    "hs.torch.report": "entries",
    "hs.torch.entry": "graph operation fusion reason",
}
"""The members that the manual describes, for each of the objects that `_examples` makes."""
_MADE_BY_HOPSACK = {
    "Axis": "axis",
    "DType": "dtype",
    "Kernel": "kernel",
    "Plan": "plan",
    "Program": "jitted",
    "Ring": None,
    "Stage": "stage",
    "Tensor": "tensor",
}
"""Public classes that the manual gives no way to construct, each with the example that is one, if any."""


def _examples():
    fusion, spec, x = hs.Fusion(), hs.Spec((4, 8), hs.float32), np.ones((4, 8), np.float32)
    tensor = fusion.input("x", ("M", 8), hs.float32)
    fusion.output((tensor * 2).named("y"))
    schedule, program, arrays = hs.Schedule(fusion, spec), hs.compile(fusion, device="sim"), {}
    plan = program.lower(spec)

    class Keep:  # Python runs a constructor, also in a kernel
        def __init__(self, **found):
            arrays.update(found)

    @hs.kernel
    def kernel(x):
        Keep(argument_array=x, shared_array=hs.shared(4, hs.int32), local_array=hs.local(4, hs.int32))

    lowered = kernel.lower(spec, grid=1, block=1)
    try:
        program()
    except hs.LaunchError as raised:
        error = raised
    return {
        "fusion": fusion,
        "tensor": tensor,
        "dtype": hs.bfloat16,
        "size": schedule["y"].shape[0],
        "spec": spec,
        "dim": hs.Dim("M", max=4),
        "target": schedule.target,
        "params": hs.MatmulParams(),
        "schedule": schedule,
        "stage": schedule["y"],
        "axis": schedule["y"].axes[0],
        "compiled": program,
        "jitted": hs.jit(lambda x: x * 2),
        "loaded": hs.load(Path(__file__).parent / "68deae5" / "layer.hopsack"),
        "plan": plan,
        "planned_kernel": plan.kernels[0],
        "simulation": plan.simulate(x),
        "error": error,
        "location": error.location,
        "kernel": kernel,
        "lowered_kernel": lowered,
        **arrays,
        **{f"hs.{name}": getattr(hs, name) for name in ("warp", "block", "cluster", "grid")},
    }


def _torch_examples():
    import torch

    report = import_module("hopsack.torch").Report()
    torch.compile(lambda x: x + 1, backend=hs.torch.backend, options={"report": report, "device": "sim"})(
        torch.ones(4)
    )
    return {"hs.torch.report": report, "hs.torch.entry": report.entries[0]}


def current():
    """Every public name, with its signature as text, or "" if it is not called."""
    examples, modules = _examples(), {"hs": hs}
    if find_spec("torch"):
        examples |= _torch_examples()
        modules["hs.torch"] = hs.torch
    found = {}
    for prefix, module in modules.items():
        for name in module.__all__:
            value = getattr(module, name)
            if isinstance(value, type) and issubclass(value, Exception):
                found |= {f"{prefix}.{name} is a {base.__name__}": "" for base in value.__mro__[1:-2]}
                found[f"{prefix}.{name}"] = ""
            else:
                found[f"{prefix}.{name}"] = "" if name in _MADE_BY_HOPSACK else _signature(value)
    for owner, example in examples.items():
        for name in MEMBERS[owner].split():
            # Without running a property, which may work only inside a kernel. Every object has comparisons.
            member = inspect.getattr_static(example, name, Ellipsis)
            if member is not Ellipsis and member is not getattr(object, name, Ellipsis):
                found[f"{owner}.{name}"] = (
                    _signature(getattr(example, name), name) if callable(member) else ""
                )
    for name, example in _MADE_BY_HOPSACK.items():
        if isinstance(examples.get(example), getattr(hs, name, ())):
            found[f"{example} is a hs.{name}"] = ""
    return found | dict.fromkeys(_command_line(_parser(), "hopsack"), "")


def _signature(value, name=""):
    if not callable(value):
        return ""
    parameters = []
    for parameter in inspect.signature(value).parameters.values():
        default = parameter.default
        if default is not parameter.empty:
            try:
                ast.literal_eval(repr(default))
            except (SyntaxError, ValueError):
                default = Ellipsis
        is_operator = name.startswith("__") and name != "__call__"
        kind = parameter.POSITIONAL_ONLY if is_operator else parameter.kind
        parameters.append(inspect.Parameter(parameter.name, kind, default=default))
    return str(inspect.Signature(parameters)).replace("=Ellipsis", "=...")


def _parser():
    """The parser that `python -m hopsack` uses, caught as it is about to parse."""
    with (
        mock.patch.object(
            argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit
        ) as parse,
        suppress(SystemExit),
    ):
        runpy.run_module("hopsack", run_name="__main__")
    return parse.call_args.args[0]


def _command_line(parser, command):
    """A line for each way to use a command, so that a new flag or choice only adds lines."""
    needed = [action for action in parser._actions if action.required and not action.choices]
    yield f"{command} needs {len(needed)} arguments"
    for action in parser._actions:
        if isinstance(action.choices, dict) and not action.option_strings:
            if not action.required:
                yield f"{command} needs no subcommand"
            for name, subparser in action.choices.items():
                yield from _command_line(subparser, f"{command} {name}")
        for flag in action.option_strings:
            yield f"{command} {flag} takes {1 if action.nargs is None else action.nargs}"
            yield from (f"{command} {flag} {choice}" for choice in action.choices or ())
            if isinstance(action.default, str) and action.default != argparse.SUPPRESS:
                yield f"{command} {flag} is {action.default} by default"


def read(path):
    """A record, in the form that `current` gives."""
    lines = (line.partition("(") for line in path.read_text().splitlines())
    return {name: bracket + rest for name, bracket, rest in lines}


def narrowing(old, new):
    """Why some call that fits the signature `old` does not fit `new`, or means something else there."""
    if not old or not new:
        return "it can no longer be called" if old else None
    before, after = _parse(old), _parse(new)
    kinds = {parameter.kind for parameter in after}
    positional = [p for p in after if p.kind <= p.POSITIONAL_OR_KEYWORD]
    by_keyword = _keywords(after)
    kept = set()
    for at, was in enumerate(before):
        if was.kind in (was.VAR_POSITIONAL, was.VAR_KEYWORD):
            if was.kind not in kinds:
                return f"{was} is gone"
            if was.kind is was.VAR_POSITIONAL and len(positional) != at:
                return f"{was} starts at another position"
            if was.kind is was.VAR_KEYWORD and (taken := by_keyword.keys() - _keywords(before).keys()):
                return f"{min(taken)} no longer goes into {was}"
            continue
        in_place = positional[at] if at < len(positional) else None
        now = in_place if was.kind is was.POSITIONAL_ONLY else by_keyword.get(was.name)
        if now is None:
            return f"{was.name} is gone, or cannot be passed as before"
        if was.kind is was.POSITIONAL_OR_KEYWORD and now is not in_place:
            return f"{was.name} has lost its position"
        if was.default is not was.empty and repr(now.default) != repr(was.default):
            return f"{was.name} has lost its default"
        kept.add(now.name)
    for now in after:
        is_optional = now.default is not now.empty or now.kind in (now.VAR_POSITIONAL, now.VAR_KEYWORD)
        if now.name not in kept and not is_optional:
            return f"{now.name} is new, and has no default"
    return None


def _keywords(parameters):
    return {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}


def _parse(signature):
    return list(inspect.signature(eval(f"lambda {signature[1:-1]}: None")).parameters.values())


if __name__ == "__main__":
    for name, signature in sorted(current().items()):
        print(name + signature)
