"""The package's version, and the types that it names for annotations."""

import re
import tomllib
from pathlib import Path
from pkgutil import resolve_name

import hopsack as hs

ROOT = Path(__file__).parents[1]


def test_the_metadata_and_the_changelog_have_the_version():
    stated = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["dynamic"]["version"]
    newest = re.search(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1]
    assert hs.__version__ == resolve_name(stated["attr"]) == newest


def test_the_public_types_are_those_of_the_objects_that_a_user_gets():
    f = hs.Fusion()
    f.output((f.input("x", (256,), hs.float32) + 1).named("y"))
    s = hs.Schedule(f)
    y = s["y"]
    step, _ = y.split(y.axes[0], 64)
    shared = s.cache_read(s["x"], "shared")
    shared.compute_at(y, step)

    @hs.kernel
    def kernel(x):
        x[0] = 1

    assert (type(y), type(step), type(y.dtype), type(kernel)) == (hs.Stage, hs.Axis, hs.DType, hs.Kernel)
    assert type(s.circular_buffer([shared], stages=2)) is hs.Ring
