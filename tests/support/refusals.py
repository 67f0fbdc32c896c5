"""Fusions and first steps for schedules that lowering refuses, and a table of such schedules."""

import re

import pytest

import hopsack as hs
from hopsack.codegen.lower import lower
from tests.support.scheduled import Case, matmul_case

CHAIN = Case(lambda x: ((x + 1).named("a") * 2).named("b") - 3, "MN", fixed="MN", M=32, N=128)
OPEN = Case(lambda x: ((x + 1).named("a") * 2).named("b") - 3, "MN", M=32, N=128)
FORK = Case(lambda x: ((a := (x + 1).named("a")) * 2, a * 3), "MN", fixed="MN", M=32, N=128)
FED = Case(lambda x: ((z := x + 1) * 2, z), "MN", fixed="MN", M=32, N=128)
SUMS = Case(lambda x: (hs.sum(x, axis=1), hs.max(x, axis=1)), "MN", fixed="MN", M=32, N=128)
SUM = Case(lambda x: hs.sum(x, axis=1), "MN", fixed="MN", M=32, N=128)
PAIR = Case(lambda x, b: x + b, "MN MN", fixed="MN", M=32, N=128)
MATMUL = matmul_case()


class Refusals(dict):
    def __call__(self, case, message):
        """Marks a function as one that makes a schedule of `case` that lowering refuses with `message`."""
        return lambda build: self.setdefault(build.__name__, (case, message, build))[2]

    def as_test(self):
        @pytest.mark.parametrize("name", self)
        def test(name):
            case, message, build = self[name]
            s = case.schedule()
            build(s)
            with pytest.raises(hs.ScheduleError, match=re.escape(message)) as caught:
                lower(s)
            assert "/tests/" in caught.value.location.file

        return test


def rows(s):
    return s["y"], s["y"].axes[0]


def tile_of(s, name="x", load=None):
    """A shared copy of eight rows at a time."""
    y = s["y"]
    if y.loops[0] is y.axes[0]:
        y.split(y.axes[0], 8)
    tile = s.cache_read(name, "shared").compute_at(y, y.loops[0])
    return tile.tensorize(tile.axes, load()) if load else tile


def over_ranks(s, ranks=2):
    y = s["y"]
    rank, _ = y.split(y.axes[0], parts=ranks)
    y.bind(rank, "cluster_rank")
    return y, rank
