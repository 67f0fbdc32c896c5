"""Cuts a fusion into kernels, in one pass from its outputs to its inputs.

When the pass comes to a stage, it knows every kernel that reads it, and where. Kernels that read it
alike are merged. Then the stage is:

- taken in by the one kernel that reads it, if it is a reduction or product that fits that kernel's axes;
- stored, if it is any other, or an output, or dearer to compute again than to load;
- or else inlined, so that its readers become readers of its operands.

A stored stage joins a kernel that reads it, where it can, or starts a new one. The kernels form a
graph by what they store and load, in which nothing may close a cycle.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Literal

import networkx as nx

from hopsack.ir.index import ZERO, Index
from hopsack.scheduler import matmul
from hopsack.scheduler.automatic.plain_matmul import matrices_of
from hopsack.scheduler.automatic.segment import Position, Segment, is_unit, terms_of
from hopsack.scheduler.automatic.survey import BYTE_COST, FREE_COST, LAUNCH_COST, Survey, is_view
from hopsack.scheduler.schedule import Schedule
from hopsack.scheduler.stage import Stage
from hopsack.scheduler.views import is_stored

# Limits on one kernel, which keep its code small and every step of the pass short.
MOST_OPERATIONS = 256
MOST_ROOTS = 8
MOST_REDUCTIONS = 8
MOST_USES = 8
MOST_INDEX_TEXT = 300
"""Each reshape of a transposed array can double the length of an index."""
OPERAND_REUSE = 8
"""About how many tiles compute each element of a product's operand."""


@dataclass(frozen=True)
class Use:
    segment: Segment
    at: Position
    kind: Literal["plain", "conditional", "operand"] = "plain"
    """Only a plain use can be served from the chip. The others are in a concatenation, or a tiled product."""


def segments_of(s: Schedule) -> list[Segment]:
    """Calls `compute_root` at each cut, and returns the kernels, each after those that it reads."""
    segmenter = _Segmenter(s)
    for stage in reversed(s.stages):
        segmenter.visit(stage)
    segmenter.share_operands()
    order = {stage: at for at, stage in enumerate(s.stages)}
    return list(nx.lexicographical_topological_sort(segmenter.graph, key=lambda x: order[x.leader]))


def is_tiled(stage: Stage) -> bool:
    return matmul.uses_tensor_cores(stage) or matrices_of(stage) is not None


class _Segmenter:
    def __init__(self, s: Schedule) -> None:
        self.schedule, self.survey = s, Survey(s)
        self.graph: nx.DiGraph[Segment] = nx.DiGraph()
        self.uses: dict[Stage, dict[Use, None]] = defaultdict(dict)
        self.operations: dict[Segment, int] = defaultdict(int)
        self.merged: dict[Segment, tuple[Segment, dict[str, Index]]] = {}
        """What became of a segment, and of its axes."""

    def visit(self, stage: Stage) -> None:
        uses = self._current(list(self.uses.pop(stage, ())))
        if not uses and not stage.is_output:
            return
        uses = self._merge_readers(stage, uses)
        if stage.body is None:
            return
        reason = self._reason_to_store(stage, uses)
        if reason and not is_stored(stage):
            stage.compute_root()
            self.schedule.notes.append(f"{stage} is stored between kernels, as {reason}.")
        if is_stored(stage):
            uses = [self._store(stage, uses)]
        for use in uses:
            self._compute(stage, use)

    def _current(self, uses: Sequence[Use]) -> list[Use]:
        found: dict[Use, None] = {}
        for use in uses:
            while use.segment in self.merged:
                segment, axes = self.merged[use.segment]
                use = Use(segment, _renamed(use.at, axes), use.kind)
            found[use] = None
        return list(found)

    def _compute(self, stage: Stage, use: Use) -> None:
        segment, at, kind = use.segment, use.at, use.kind
        self.operations[segment] += bool(self.survey.links[stage])
        if stage.reducer and is_tiled(stage):
            at, kind = at + terms_of(stage), "operand"
            segment.products[stage] = at
        elif stage.reducer:
            self._fix_rows(segment, stage, at)
            folded = iter(segment.folded or ())
            at += tuple(ZERO if is_unit(self.schedule, x.extent) else next(folded) for x in stage.reduce_axes)
            segment.reductions[stage] = at
        for link in self.survey.links[stage]:
            narrowed = "conditional" if link.is_conditional and kind == "plain" else kind
            self.uses[link.source][Use(segment, link.at(at), narrowed)] = None

    def _fix_rows(self, segment: Segment, reduction: Stage, at: Position) -> None:
        if segment.folded is None:
            folded = [axis for axis in segment.sizes if axis not in at] or segment.new_axes(
                reduction.reduce_axes
            )
            segment.folded = tuple(axis for axis in folded if axis is not ZERO)

    # What to store

    def _reason_to_store(self, stage: Stage, uses: Sequence[Use]) -> str | None:
        survey = self.survey
        if is_stored(stage):
            return None
        fold = stage if stage.reducer else survey.exits.get(stage)
        if fold and not (len(uses) == 1 and self._can_take(uses[0], stage, fold)):
            return f"the kernels that read it cannot also fold {fold}"
        if fold is stage and is_tiled(stage) and not self._can_finish(uses[0].segment, stage):
            return "what follows it cannot run on its tiles"
        if stage.reducer or not survey.links[stage]:
            return None
        if any(len(str(use.at)) > MOST_INDEX_TEXT for use in uses):
            return "the views after it would make its indices too long"
        if any(self.operations[use.segment] >= MOST_OPERATIONS for use in uses):
            return f"the kernel that reads it already has {MOST_OPERATIONS} operations"
        if len(uses) > MOST_USES:
            return f"it would be computed in {len(uses)} places"
        fold = survey.fold_of.get(stage)
        if is_view(stage) or (fold and len(uses) == 1 and self._can_take(uses[0], stage, fold)):
            return None
        if stage in survey.follows_fold and any(use.kind == "operand" for use in uses):
            return "a matrix product reads it many times"
        if self._pays_to_store(stage, uses) and not self._is_left_to_matmul(uses):
            return "computing it again for each reader would cost more than loading it"
        return None

    def _pays_to_store(self, stage: Stage, uses: Sequence[Use]) -> bool:
        count, cost = self.survey.elements[stage], self.survey.cost[stage]
        evaluations = [self._evaluations(use, count) for use in uses]
        fetches = sum(min(number, count) for number in evaluations)
        again = (sum(evaluations) - count) * max(cost.arithmetic - FREE_COST, 0) + (
            fetches - count
        ) * cost.loads
        return again > (count + fetches) * stage.dtype.itemsize * BYTE_COST + LAUNCH_COST

    def _evaluations(self, use: Use, count: int) -> int:
        """How many elements of a stage one use computes. What a thread's elements share is computed once."""
        segment, symbols = use.segment, {name for value in use.at for name in value.symbols}
        if use.kind == "operand":
            return count * OPERAND_REUSE
        is_by_row = symbols <= {axis.name for axis in segment.rows}
        return segment.count(segment.rows if is_by_row else segment.sizes) if symbols else 1

    def _is_left_to_matmul(self, uses: Sequence[Use]) -> bool:
        """Whether only tensor cores read it. Their scheduler knows what arithmetic on an operand costs."""
        return all(
            use.kind == "operand" and any(map(matmul.uses_tensor_cores, use.segment.products)) for use in uses
        )

    def _can_take(self, use: Use, stage: Stage, fold: Stage) -> bool:
        """Whether a kernel that reads `stage` could compute `fold`, which has the same axes."""
        segment = use.segment
        axes = segment.axes_of(stage, use.at)
        if use.kind != "plain" or self.operations[segment] >= MOST_OPERATIONS:
            return False
        if is_tiled(fold):
            fills = axes is not None and len(axes) == len(segment.sizes)
            tensor_cores = all(map(matmul.uses_tensor_cores, [fold, *segment.products]))
            shares = not segment.products or (
                tensor_cores and matmul.can_share_kernel([fold, *segment.products])
            )
            return segment.folded is None and fills and shares
        if axes is None or segment.products or len(segment.reductions) >= MOST_REDUCTIONS:
            return False
        others = [axis for axis in segment.sizes if axis not in axes]
        if segment.folded is None and not others:
            return True
        sizes = [axis.extent for axis in fold.reduce_axes if not is_unit(self.schedule, axis.extent)]
        folded = tuple(others) if segment.folded is None else segment.folded
        fits = set(others) == set(folded) and [segment.sizes[axis] for axis in folded] == sizes
        return (
            fits
            and not fold.terms
            and not any(x.terms for x in segment.reductions)
            and segment.count(folded) > 0
        )

    def _can_finish(self, segment: Segment, product: Stage) -> bool:
        if not matmul.uses_tensor_cores(product):
            return True
        return matmul.can_fuse_epilogue([product, *segment.products], list(segment.roots))

    # Which kernel stores it

    def _store(self, stage: Stage, uses: Sequence[Use]) -> Use:
        readers = list(dict.fromkeys(use.segment for use in uses))
        host = next((use for use in uses[:MOST_USES] if self._can_join(stage, use, uses)), None)
        if host is None:
            segment = Segment.around([stage])
            host = Use(segment, segment.roots[stage])
        elif not host.segment.is_filled_by(stage, host.at):
            self._fix_rows(host.segment, self.survey.fold_of[stage], host.at)
        host.segment.roots[stage] = host.at
        self.graph.add_node(host.segment)
        self.graph.add_edges_from((host.segment, reader) for reader in readers if reader is not host.segment)
        return host

    def _can_join(self, stage: Stage, use: Use, uses: Sequence[Use]) -> bool:
        segment, fold = use.segment, self.survey.fold_of.get(stage)
        others = [other.segment for other in uses if other is not use]
        if not self._is_open(segment, 1) or use.kind != "plain" or segment in others:
            return False
        if not stage.is_output and not others:  # it was cut from this very kernel
            return False
        axes = segment.axes_of(stage, use.at)
        if fold:
            fits = self._can_take(use, stage, fold)
            fits = fits and (
                not is_tiled(fold) or not matmul.uses_tensor_cores(fold) or self._stores_too(use, stage, fold)
            )
        else:
            fits = axes is not None and set(axes) in (set(segment.sizes), set(segment.rows))
        return fits and not any(nx.has_path(self.graph, other, segment) for other in others)

    def _stores_too(self, use: Use, stage: Stage, product: Stage) -> bool:
        return matmul.can_fuse_epilogue([product], [*use.segment.roots, stage])

    def _is_open(self, segment: Segment, roots: int) -> bool:
        """Whether a kernel can store so many more results."""
        has_room = len(segment.roots) + roots <= MOST_ROOTS and self.operations[segment] < MOST_OPERATIONS
        is_partial = any(stage.terms for stage in segment.reductions)
        return has_room and not segment.products and not is_partial and segment.count(segment.sizes) > 0

    # Merging kernels

    def _merge_readers(self, stage: Stage, uses: list[Use]) -> list[Use]:
        if not self.survey.links[stage] and stage.body:
            return uses
        plain = [use for use in uses if use.kind == "plain"][:MOST_USES]
        for first, second in combinations(plain, 2):
            if first.segment is not second.segment and (
                self._merge(stage, first, second) or self._merge(stage, second, first)
            ):
                return self._merge_readers(stage, self._current(uses))
        return uses

    def _merge(self, stage: Stage, kept: Use, gone: Use) -> bool:
        """Moves one reader of `stage` into another, if `stage` shows how their axes correspond."""
        host, guest = kept.segment, gone.segment
        ours, theirs = host.axes_of(stage, kept.at), guest.axes_of(stage, gone.at)
        if (
            ours is None
            or theirs is None
            or not (self._is_open(host, len(guest.roots)) and self._is_open(guest, 0))
        ):
            return False
        axes = dict(zip(theirs, ours, strict=True))
        fold = self.survey.fold_of.get(stage)
        by_rows = len(ours) < len(host.sizes)
        if by_rows and not (fold and not is_tiled(fold) and self._can_take(kept, stage, fold)):
            return False
        if guest.folded is not None:
            rest = [axis for axis in host.sizes if axis not in ours] if host.folded is None else host.folded
            axes = dict(zip(guest.folded, rest, strict=False)) | axes
            if len(axes) < len(host.sizes):  # its reductions would not span the host's rows
                return False
            folded = tuple(axes.get(axis) for axis in guest.folded)
            if (
                host.folded not in (None, folded)
                or len(host.reductions) + len(guest.reductions) > MOST_REDUCTIONS
            ):
                return False
        if len(set(axes.values())) < len(guest.sizes) or any(
            host.sizes[axes[x]] is not guest.sizes[x] for x in axes
        ):
            return False
        if self.operations[host] + self.operations[guest] > MOST_OPERATIONS or self._depend(host, guest):
            return False
        if guest.folded is not None:
            host.folded = tuple(axes[axis] for axis in guest.folded)
        elif by_rows and fold:
            self._fix_rows(host, fold, kept.at)
        self._absorb(host, guest, {old.name: new for old, new in axes.items()})
        return True

    def _depend(self, a: Segment, b: Segment) -> bool:
        return bool(nx.has_path(self.graph, a, b) or nx.has_path(self.graph, b, a))

    def _absorb(self, host: Segment, guest: Segment, axes: dict[str, Index]) -> None:
        for ours, theirs in (
            (host.roots, guest.roots),
            (host.reductions, guest.reductions),
            (host.products, guest.products),
        ):
            ours.update({stage: _renamed(at, axes) for stage, at in theirs.items()})
        self.operations[host] += self.operations.pop(guest, 0)
        self.merged[guest] = host, axes
        self.graph.add_edges_from([(source, host) for source in self.graph.predecessors(guest)])
        self.graph.add_edges_from([(host, reader) for reader in self.graph.successors(guest)])
        self.graph.remove_node(guest)

    def share_operands(self) -> None:
        """Merges the kernels of tensor-core products that have an operand in common, such as Q, K and V."""
        by_operand: dict[Stage, list[Segment]] = defaultdict(list)
        for segment in self.graph:
            for product in filter(matmul.uses_tensor_cores, segment.products):
                for operand in product.producers:
                    by_operand[operand].append(segment)
        for segments in by_operand.values():
            for host, guest in combinations(list(dict.fromkeys(segments))[:MOST_USES], 2):
                products, roots = [*guest.products, *host.products], [*guest.roots, *host.roots]
                if (
                    self.merged.keys().isdisjoint((host, guest))
                    and matmul.can_share_kernel(products)
                    and matmul.can_fuse_epilogue(products, roots)
                    and not self._depend(host, guest)
                ):
                    self._absorb(host, guest, {})


def _renamed(at: Position, axes: dict[str, Index]) -> Position:
    return tuple(value.substitute(axes) for value in at)
