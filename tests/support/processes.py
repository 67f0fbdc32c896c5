"""Runs Python in fresh processes, for what only shows from one process to the next."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path


def start_python(source, **environment):
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(source)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {name: str(value) for name, value in environment.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def output_of(process):
    output, errors = process.communicate()
    assert process.returncode == 0, errors
    return output.strip()


def run_python(source, **environment):
    return output_of(start_python(source, **environment))
