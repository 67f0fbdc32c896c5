"""A symbol's kind can be read back, and its text stays what digests and tuning results were made with."""

import pytest

from hopsack.ir.index import symbol
from hopsack.ir.launch import address_symbol, stride_symbol
from hopsack.ir.symbols import SymbolKind, kind_of


def test_the_names_of_symbols_stay_as_they_were_released():
    assert [str(kind.symbol(0)) for kind in SymbolKind] == ["@0", "~0", "#0", "?0", "&0"]
    assert SymbolKind.POSITION.symbol(2) is symbol("@2")


@pytest.mark.parametrize("kind", SymbolKind)
def test_a_kind_is_found_anywhere_in_an_index(kind):
    made, size = kind.symbol("row", hi=7), symbol("N")
    assert (kind_of(made.name), made.hi) == (kind, 7)
    assert [other for other in SymbolKind if other.occurs_in(size, (made + size) // 3)] == [kind]


def test_sizes_strides_and_addresses_have_no_kind():
    assert {kind_of(x.name) for x in (symbol("N"), stride_symbol("x", 0), address_symbol("x"))} == {None}
