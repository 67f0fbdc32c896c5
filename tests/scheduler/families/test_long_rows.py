"""Rows that are too long for the chip are folded online, in parts."""

import numpy as np
import pytest

import hopsack as hs
from hopsack.codegen.lower import lower
from tests.support.automatic import check, normal, scheduled, traffic

LENGTH = 2**17 + 1


def test_a_logsumexp_reads_its_row_once(device):
    x = normal(LENGTH) * 30
    x[:50_000] = -np.inf
    plan = check(device, lambda x: hs.logsumexp(x), x, error=1e-6)
    assert len(plan.kernels) == 2
    assert device != "sim" or traffic(plan, x) < 1.3


@pytest.mark.parametrize("rows", [(), (1,), (3,)])
@pytest.mark.parametrize("function", [hs.softmax, hs.log_softmax, hs.logsumexp])
def test_any_number_of_rows_lowers(function, rows):
    s = scheduled(lambda x: function(x, axis=-1), hs.Spec((*rows, LENGTH), hs.float32))
    assert ".online(" in s.replay() and len(lower(s).module.kernels) <= 3


@pytest.mark.parametrize("length", [20_000, 20_001])
def test_a_row_too_long_for_registers_is_read_once_though_its_maximum_is_a_result(device, length):
    def statistics(x):
        top = hs.max(x, axis=1, keepdims=True)
        return top, hs.log(hs.sum(hs.exp(x - top), axis=1, keepdims=True))

    x = normal(2, length) + 30
    plan = check(device, statistics, x, error=1e-6)
    assert ".online(" in plan.schedule.replay()
    assert device != "sim" or traffic(plan, x) < 1.3


@pytest.mark.parametrize("shape", [(20_000,), (1, 20_000), (1, 20_001), (2, 20_000), (2, 20_001)])
@pytest.mark.parametrize("results", [slice(0, 1), slice(1, 2), slice(1, 3)])
def test_the_reductions_of_one_or_more_long_rows_may_be_results_as_they_are(device, shape, results):
    def statistics(x):
        top = hs.max(x, axis=-1)
        total = hs.sum(hs.exp(x - top[..., None]), axis=-1)
        return (total, hs.log(total) + top, top)[results]

    check(device, statistics, normal(*shape), error=1e-6)
