"""A program written against a release keeps working: no public name is removed, and no signature narrowed."""

from importlib.util import find_spec
from pathlib import Path

import pytest

import hopsack as hs
from tests.released import interface

RECORDS = sorted(Path(__file__).parent.glob("*/interface.txt"))


def breaks(record):
    now, found = interface.current(), {}
    for name, signature in interface.read(record).items():
        if name.startswith("hs.torch") and not find_spec("torch"):
            continue
        if why := interface.narrowing(signature, now[name]) if name in now else "it is gone":
            found[name] = why
    return found


@pytest.mark.parametrize("record", RECORDS, ids=lambda path: path.parent.name)
def test_all_that_was_released_is_still_there(record):
    assert breaks(record) == {}


def test_a_removed_name_or_member_and_a_narrowed_function_are_noticed(monkeypatch):
    monkeypatch.setattr(hs, "__all__", [name for name in hs.__all__ if name != "tril"])
    monkeypatch.setattr(hs, "softmax", lambda x, /: x)
    monkeypatch.delattr(hs.Tensor, "mT")
    assert breaks(RECORDS[0]).keys() == {"hs.tril", "hs.softmax", "tensor.mT"}


@pytest.mark.parametrize(
    "old, new",
    [
        ("(a, /)", "(renamed, /)"),
        ("(a, /)", "(a)"),
        ("(a)", "(a=1)"),
        ("(a)", "(a, b=1, *more, c=2, **others)"),
        ("(*, a=1, b=2)", "(b=2, a=1)"),
    ],
)
def test_a_signature_may_widen(old, new):
    assert interface.narrowing(old, new) is None


@pytest.mark.parametrize(
    "old, new",
    [
        ("(a)", ""),
        ("(a)", "(renamed)"),
        ("(a)", "(a, /)"),
        ("(a)", "(*, a)"),
        ("(a, b)", "(b, a)"),
        ("(a, b, /)", "(a, /)"),
        ("(a)", "(a, b)"),
        ("(a)", "(a, *, b)"),
        ("(a=1)", "(a)"),
        ("(a=1)", "(a=True)"),
        ("(*, a=1)", "()"),
        ("(*more)", "(a=1)"),
        ("(**others)", "(a=1)"),
        ("(*more)", "(a=1, *more)"),
        ("(**others)", "(*, a=1, **others)"),
        ("(a, /, **others)", "(a, **others)"),
    ],
)
def test_a_signature_may_not_narrow(old, new):
    assert interface.narrowing(old, new)
