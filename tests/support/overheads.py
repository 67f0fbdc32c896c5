"""A pytest plugin that saves work which tests nothing: idle threads, recompiling, and walks of the heap."""

import gc
import os
import sys

import pytest

from hopsack.compiler import side_by_side
from hopsack.ir.collector import collector_paused

_OBJECTS_BETWEEN_COLLECTIONS = 2_000_000
"""Python's own 700 suits small programs. Under this, few tests meet the collector before their end."""


def pytest_configure(config):
    # Without bytecode, each of the Python processes that tests start would compile Hopsack's source again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.dont_write_bytecode = False
    if hasattr(config, "workerinput"):
        # The other cores have tests of their own, so processes that compile side by side would gain nothing.
        pytest.MonkeyPatch().setattr(side_by_side, "cores", lambda: 1)
    elif config.getoption("numprocesses", None):
        # The same goes for the threads of PyTorch and NumPy, which spin while they wait for each other.
        os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Takes the imported libraries and the tests, which live to the end, out of the collector's sight."""
    with collector_paused():
        try:
            return (yield)
        finally:
            gc.freeze()
            gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    """Collects a test's garbage. What is left is in caches, and the collector need not walk it again."""
    try:
        return (yield)
    finally:
        gc.collect()
        gc.freeze()
