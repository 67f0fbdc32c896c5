"""Every public operation, compiled with the automatic scheduler, agrees with NumPy."""

import itertools

import pytest

import hopsack as hs
from tests.support.operation_cases import CASES

BATCH = 16
"""Cases in one program. Those that read the same array share kernels, so few are compiled."""


@pytest.mark.parametrize("first", range(0, len(CASES), BATCH), ids=lambda first: CASES[first].name)
def test_operations_agree_with_numpy(device, first):
    cases, counts = CASES[first : first + BATCH], []
    arrays = {id(x): x for case in cases for x in case.inputs}

    def function(*tensors):
        tensor_of = dict(zip(arrays, tensors, strict=True))
        results = [case.function(*(tensor_of[id(x)] for x in case.inputs)) for case in cases]
        results = [result if isinstance(result, tuple | list) else [result] for result in results]
        counts[:] = map(len, results)
        return tuple(itertools.chain(*results))

    outputs = iter(hs.jit(function, device=device)(*arrays.values()))
    for case, count in zip(cases, counts, strict=True):
        try:
            case.check(tuple(itertools.islice(outputs, count)))
        except AssertionError as error:
            error.add_note(f"in the case {case.name}")
            raise
