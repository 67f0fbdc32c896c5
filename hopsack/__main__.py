"""The command line: `python -m hopsack demo`."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from hopsack.ir.errors import Error


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    from hopsack.compiler.demo import demo  # slow to import, and --help does not need it

    try:
        demo(options.device, options.size)
    except Error as error:
        print(f"{type(error).__name__}: {error.message}", file=sys.stderr)
        return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m hopsack", description="A schedule-based tensor compiler for NVIDIA Hopper."
    )
    purpose = "schedule gelu(x @ w.T + b) in bfloat16, print the choices, run it and check the result"
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser("demo", help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}.")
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
    return parser


def _size(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"got {text!r}; expected a positive whole number")
    return int(text)


if __name__ == "__main__":
    sys.exit(main())
