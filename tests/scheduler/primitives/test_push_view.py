import pytest

import hopsack as hs
from tests.support.scheduled import Case


def test_a_slice_of_a_product_becomes_a_product_of_a_slice(device):
    case = Case(lambda x, w: ((x @ w.T).named("whole") + 1)[:, 2:5], "MK NK", M=5, N=7, K=4)
    s = case.schedule()
    (part, _) = s["y"].push_view()
    part.push_view()
    assert "produce whole:" not in hs.compile(s).lower(*case.inputs()).loop_nest
    case.check(s, device)


@pytest.mark.parametrize(
    ("function", "before", "message"),
    [
        (lambda x: x + 1, None, "is not a view"),
        (lambda x: x[1:], None, "Cannot push y through x"),
        (lambda x: hs.sum(x, axis=1)[1:], lambda y: y.split(y.axes[0], 2), "before scheduling it"),
    ],
)
def test_what_cannot_be_pushed_is_refused(function, before, message):
    s = Case(function, "MN", M=5, N=7).schedule()
    if before:
        before(s["y"])
    with pytest.raises(hs.ScheduleError, match=message):
        s["y"].push_view()
