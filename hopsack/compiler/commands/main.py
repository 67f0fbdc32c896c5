"""Reads the arguments, runs a command, and turns whatever stops it into a message and an exit status.

A command's module is imported only when it runs, so that `--help` does not wait for the compiler.
"""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from typing import Literal

from hopsack._version import VERSION
from hopsack.ir.dtypes import DTYPES
from hopsack.ir.errors import Error

# What a shell reports for a process that SIGINT or SIGPIPE has ended.
INTERRUPTED, PIPE_CLOSED = 130, 141


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        try:
            return _run(parser().parse_args(arguments))
        finally:
            print(end="", flush=True)  # or else a failure to write would surface as Python exits
    except Error as error:
        print(f"{type(error).__name__}: {error.message}", file=sys.stderr)
        return 1
    except ModuleNotFoundError as error:
        print(f"{error}. Run `hopsack doctor`, which says what to install.", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return INTERRUPTED
    except OSError as error:
        _drop_unwritable_output()
        if isinstance(error, BrokenPipeError):
            return PIPE_CLOSED
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        return 1


def _drop_unwritable_output() -> None:
    try:
        print(end="", flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _run(options: argparse.Namespace) -> int:
    command: Literal["demo", "doctor", "explain", "cache"] = options.command
    match command:
        case "demo":
            from hopsack.compiler.commands.demo import demo

            demo(options.device, options.size)
        case "doctor":
            from hopsack.compiler.commands.doctor import doctor

            return 0 if doctor() else 1
        case "explain":
            from hopsack.compiler.commands.explain import explain

            sizes, dtype = (options.m, options.n, options.k), DTYPES[options.dtype]
            explain(sizes, dtype, options.order, options.batch, options.report)
        case "cache":
            from hopsack.compiler.commands import cache

            if options.action == "clear":
                cache.clear(tuning=options.tuning)
            else:
                cache.show()
    return 0


def parser() -> argparse.ArgumentParser:
    # An abbreviated flag would stop working when a later release adds another that starts alike.
    top = argparse.ArgumentParser(
        prog="hopsack", description="A schedule-based tensor compiler for NVIDIA Hopper.", allow_abbrev=False
    )
    top.add_argument("--version", action="version", version=f"hopsack {VERSION}")
    commands = top.add_subparsers(dest="command", required=True)

    demo = _command(commands, "demo", "schedule gelu(x @ w.T + b) in bfloat16, run it and check the result")
    demo.add_argument(
        "--device",
        choices=("cuda", "sim"),
        help="where to run; by default a Hopper GPU if there is one, and else the simulator",
    )
    demo.add_argument(
        "--size",
        nargs=3,
        type=_size,
        metavar=("M", "N", "K"),
        help="x is M by K and w is N by K; by default large on a GPU and small in the simulator",
    )

    _command(
        commands, "doctor", "check the driver, the GPU, the tools and the cache, and say how to mend them"
    )

    explain = _command(commands, "explain", "print how a matmul would be scheduled on an H100, and why")
    for name, meaning in (("m", "rows of a"), ("n", "columns of b"), ("k", "columns of a, and rows of b")):
        explain.add_argument(name, type=_size, metavar=name.upper(), help=meaning)
    explain.add_argument(
        "--dtype",
        choices=DTYPES,
        default="bfloat16",
        metavar="TYPE",
        help="of both operands: %(choices)s; by default %(default)s",
    )
    explain.add_argument(
        "--order",
        choices=("TN", "TT", "NT", "NN"),
        default="TN",
        help="of a and of b in memory: T is row-major and N column-major; by default TN, as in x @ w.T",
    )
    explain.add_argument(
        "--batch", type=_size, metavar="B", help="give both operands a first axis of this size"
    )
    explain.add_argument("--report", metavar="FILE", help="also write the plan there, as a page of HTML")

    cache = _command(commands, "cache", "show what the disk cache holds, or clear it")
    actions = cache.add_subparsers(dest="action")
    clear = _command(actions, "clear", "delete the compiled kernels, and no file that is not Hopsack's")
    clear.add_argument(
        "--tuning", action="store_true", help="delete the tuning results too, which take GPU time to repeat"
    )
    return top


def _command(
    commands: argparse._SubParsersAction[argparse.ArgumentParser], name: str, purpose: str
) -> argparse.ArgumentParser:
    description = f"{purpose[0].upper()}{purpose[1:]}."
    return commands.add_parser(name, help=purpose, description=description, allow_abbrev=False)


def _size(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"got {text!r}; expected a positive whole number")
    return int(text)
