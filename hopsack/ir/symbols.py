"""The kinds of symbol that the compiler makes for itself.

Each kind starts a symbol's name with a mark that no identifier has, so it cannot clash with a user's size
or with a loop. The marks are part of the digests under which kernels and tuning results are kept, and
they decide the order of an index's terms, so they must not change.
"""

from __future__ import annotations

from enum import Enum

from hopsack.ir.index import ARRAY_MARK, MAX_SIZE, Index, symbol


class SymbolKind(Enum):
    POSITION = "@"
    """The position along one axis of the node or the stage that is being defined."""
    SEGMENT = "~"
    """A position within a segment, which the automatic scheduler uses to line its stages up."""
    PROBE = "#"
    """A variable that an analysis puts into an index, to see how the index varies with it."""
    UNKNOWN = "?"
    """A value that no size or loop gives: an index that a gather reads from memory or, while a traced
    fusion gets its run-time sizes, a size that has not been matched to an input's yet."""
    ARRAY = ARRAY_MARK
    """An array of integers, or a scalar input, whose elements are part of an index. See `loaded.py`."""

    def symbol(self, label: str | int = "", hi: int = MAX_SIZE) -> Index:
        """The symbol of this kind that has this label, and lies in `0..hi`."""
        return symbol(self.name_for(label), 0, hi)

    def name_for(self, label: str | int = "") -> str:
        """The name of the symbol of this kind that has this label."""
        return f"{self._value_}{label}"

    def occurs_in(self, *values: Index) -> bool:
        """Whether any of `values` has a symbol of this kind."""
        return any(kind_of(name) is self for value in values for name in value.symbols)


_BY_MARK = {kind.value: kind for kind in SymbolKind}


def kind_of(name: str) -> SymbolKind | None:
    """The kind of the symbol with this name. Sizes, strides, addresses and loops have none."""
    return _BY_MARK.get(name[0])
