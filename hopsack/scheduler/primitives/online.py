"""The `online` primitive, which makes sums that depend on a maximum run in the same pass as that maximum.

    top = max(n: x)                               top   = max(n: scores)
    total = sum(n: exp(x - top))           =>     total = sum(n: weight) * rebase
    o = sum(n: exp(x - top) / total * v)          o     = sum(n: weight * v) * (rebase / total)

The maximum is the *lead*, and the sums are its *followers*. A follower's term must be `exp(x - shift)`, of
the lead's own `x` and any shift that is the same along the folded axis, times factors that either read no
member of the group or are the same along that axis. The latter leave the sum. `weights.py` has the rest.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from hopsack.ir.dtypes import float32
from hopsack.ir.errors import ScheduleError
from hopsack.ir.graph.nodes import position
from hopsack.ir.index import ZERO, Index, symbols_in
from hopsack.ir.tile.expressions import (
    Apply,
    Choose,
    Expr,
    IndexValue,
    Literal,
    Mask,
    Read,
    Weight,
    apply,
    cast,
    in_order,
    reads,
    rewrite,
)
from hopsack.scheduler.primitives.axes import Axis
from hopsack.scheduler.primitives.decisions import With
from hopsack.scheduler.primitives.definitions import Lead, Map, Reduction
from hopsack.scheduler.primitives.expansion import Expansion, is_untouched, moved
from hopsack.scheduler.primitives.masks import lifted, masked
from hopsack.scheduler.primitives.queries import dependents_of, fold_conditions, is_reduction, reduction_of
from hopsack.scheduler.primitives.stage import Stage, decisions_of, define, location_of, schedule_of
from hopsack.scheduler.primitives.staging import element_of, hand_over, keep_in, share_loops
from hopsack.scheduler.primitives.weights import SnappedWeighting, Weighting

_SMALLEST_SCALE = 2.0**-30
"""A smaller scale is left in the scores, so that a snapped reference keeps all its digits."""


@dataclass(eq=False)
class Member:
    """One reduction of a group, as the proof finds it. Its expressions are in its own positions."""

    stage: Stage
    lead_at: tuple[Index, ...]
    """The lead's position, along its axes and its reduction axes, for a position of this stage."""
    term: Expr
    """What it folds. In a follower, a `Weight` of the lead's term stands for the exponential."""
    shift: Expr | None = None
    """What a follower subtracts from the scores."""
    outside: list[tuple[str, Expr]] = field(default_factory=list)
    """What the finished sum is to be multiplied or divided by."""
    is_rounded: bool = False
    is_fast: bool = False


class Group:
    """Proves that reductions can run in one pass, or raises a ScheduleError that says why not."""

    def __init__(self, parent: Stage, lead: Stage, others: Sequence[Stage]) -> None:
        self.schedule, self.parent, self.lead = schedule_of(parent), parent, lead
        self.stages = sorted({parent, lead, *others}, key=self.schedule.order_of)
        for stage in self.stages:
            self._check_member(stage)
        self.is_minimum = reduction_of(lead).reducer == "minimum"
        if not (reduction_of(lead).reducer in ("maximum", "minimum") and lead.dtype.is_float):
            raise ScheduleError(
                f"The first of the members, {lead}, must be a maximum or a minimum of floats."
            )
        self._dependent = self._find_dependent()
        self._expand = Expansion(is_untouched)
        self.scores = self._expand(reduction_of(lead).body)
        if self._depends(self.scores):
            raise ScheduleError(f"The lead, {lead}, must not read another member of its group.")
        self.leads = [stage for stage in self.stages if self._is_lead(stage)]
        """The lead, and any reduction that repeats it, as `logsumexp` does that of a `softmax`."""
        self.members = {stage: self._member(stage) for stage in self.stages if stage not in self.leads}
        if parent not in self.members or self.members[parent].shift is None:
            raise ScheduleError(f"{parent} is no sum of exp(x - {lead}), so online has nothing to do for it.")
        self.pairs = {stage: self._paired(stage) for stage in (lead, *self.members)}
        """For each axis of each member, the number of the parent's axis, or None for one of size 1."""

    def _check_member(self, stage: Stage) -> None:
        if not is_reduction(stage) or fold_conditions(stage):
            raise ScheduleError(f"online takes whole reductions, and {stage} is none.")
        decisions = decisions_of(stage)
        is_shaped = any(axis not in decisions.nest for axis in stage.reduce_axes)
        uses = (*decisions.bindings, *decisions.marks, *decisions.tensorized)
        is_paired = isinstance(decisions.placement, With) or decisions.children
        if is_shaped or is_paired or any(axis.is_reduction for axis in uses):
            raise ScheduleError(
                f"Call online before shaping the reduction of {stage}, or placing stages in it."
            )
        if self._sizes(stage.reduce_axes) != self._sizes(self.lead.reduce_axes):
            raise ScheduleError(
                f"{stage} folds {[axis.extent for axis in stage.reduce_axes]} terms, but {self.lead} folds "
                f"{[axis.extent for axis in self.lead.reduce_axes]}."
            )

    def _sizes(self, axes: Sequence[Axis]) -> list[Index]:
        return [self.schedule.facts.knowledge.resolve(axis.extent) for axis in axes]

    def _find_dependent(self) -> set[Stage]:
        """The members, and the stages up to the last of them that are computed from one."""
        s, found, pending = self.schedule, set(self.stages), list(self.stages)
        while pending:
            for reader in dependents_of(pending.pop()):
                if reader not in found and s.order_of(reader) < s.order_of(self.stages[-1]):
                    found.add(reader)
                    pending.append(reader)
        return found

    def _depends(self, value: Expr) -> bool:
        return any(read.source in self._dependent for read in reads([value]))

    def _is_lead(self, stage: Stage) -> bool:
        own, lead = reduction_of(stage), reduction_of(self.lead)
        is_alike = own.reducer == lead.reducer and self._sizes(stage.axes) == self._sizes(self.lead.axes)
        return is_alike and self._expand(own.body) is self.scores

    # The form of a follower

    def _member(self, stage: Stage) -> Member:
        fold = reduction_of(stage)
        term = Expansion(lambda x: x in self._dependent and is_untouched(x))(fold.body)
        folded = tuple(position(len(stage.axes) + at) for at in range(len(stage.reduce_axes)))
        if not self._depends(term):
            return Member(stage, (*self._by_size(self.lead, stage, {}), *folded), fold.body)
        rows = next((read.indices for read in reads([term]) if read.source in self.leads), None)
        if fold.reducer != "add" or rows is None:
            raise ScheduleError(f"{stage} reads another member, so it must be a sum that reads {self.lead}.")
        member = Member(stage, (*rows, *folded), term)
        member.term = self._weighted(member, term)
        return member

    def _weighted(self, member: Member, node: Expr, *, is_rounded: bool = False) -> Expr:
        """`node` in terms of the weight. The factors that leave the sum are noted in `member`."""
        if not self._varies(member, node) or not isinstance(node, Apply):
            raise self._refusal(member, f"its term is not a multiple of exp(x - {self.lead})")
        function, args = node.function, list(node.args)
        inner = [at for at, arg in enumerate(args) if self._depends(arg) and self._varies(member, arg)]
        if function == "exp":
            return self._weight(member, node)
        if len(inner) != 1:
            raise self._refusal(member, f"{function} has the exponential more than once, or not at all")
        others = args[: inner[0]] + args[inner[0] + 1 :]
        if function == "multiply" or (function == "divide" and inner == [0]):
            (factor,) = others
            if not self._varies(member, factor) and (is_rounded or self._depends(factor)):
                member.outside.append((function, factor))
                return self._weighted(member, args[inner[0]], is_rounded=is_rounded)
            if is_rounded:
                raise self._refusal(
                    member, "it rounds the weights after a factor that may make them overflow"
                )
        elif function == "cast" and node.dtype.is_narrow:
            if node.dtype.itemsize < 2 or self.scores.dtype is not float32:
                raise self._refusal(
                    member, f"its weights, rounded to {node.dtype}, would depend on the tiles"
                )
            member.is_rounded = is_rounded = True
        elif function == "where":
            zero = self._expand(others[-1])
            if inner == [0] or self._depends(args[0]) or not (isinstance(zero, Literal) and zero.number == 0):
                raise self._refusal(member, "where must choose between the weight and 0")
        elif function != "negative" and not (function == "cast" and node.dtype is self.scores.dtype):
            raise self._refusal(member, f"a change of the maximum cannot be undone through {function}")
        args[inner[0]] = self._weighted(member, args[inner[0]], is_rounded=is_rounded)
        return replace(node, parts=tuple(args))

    def _weight(self, member: Member, power: Apply) -> Expr:
        (exponent,) = power.args
        if isinstance(exponent, Apply) and exponent.function == "subtract":
            x, shift = exponent.args[::-1] if self.is_minimum else exponent.args
            own = self._expand(moved(reduction_of(self.lead).body, member.lead_at))
            if self._expand(x) is own and not self._varies(member, shift):
                member.shift, member.is_fast = shift, power.fast
                return Weight(power.dtype, (x,))
        raise self._refusal(member, f"its exponent is not the very term of {self.lead}, less one value a row")

    def _varies(self, member: Member, value: Expr) -> bool:
        """Whether `value` changes along the axes that `member` folds."""
        used: set[str] = set()
        for node in in_order([self._expand(value)]):
            used |= symbols_in(node.indices) if isinstance(node, Read) else set()
            used |= node.index.symbols if isinstance(node, IndexValue) else set()
            used |= symbols_in(node.conditions) if isinstance(node, Choose) else set()
        return not used.isdisjoint(symbols_in(member.lead_at[len(self.lead.axes) :]))

    def _refusal(self, member: Member, reason: str) -> ScheduleError:
        return ScheduleError(f"{member.stage} cannot follow {self.lead} in one pass: {reason}.")

    # How the members' axes correspond

    def _by_size(self, stage: Stage, other: Stage, known: dict[Index, Index]) -> list[Index]:
        """The position of `other` for each axis of `stage`: as `known`, or else the first that is as long."""
        theirs = {position(at): size for at, size in enumerate(self._sizes(other.axes))}
        found: list[Index] = []
        for at, size in enumerate(self._sizes(stage.axes)):
            taken = {*found, *known.values()}
            free = (x for x in theirs if theirs[x] is size and x not in taken)
            partner = known[position(at)] if position(at) in known else next(free, ZERO)
            if (theirs.get(partner) is not size and size.value != 1) or (partner and partner in set(found)):
                raise ScheduleError(f"{other} has no axis of its own for axis {stage.axes[at]} of {stage}.")
            found.append(partner)
        return found

    def _paired(self, stage: Stage) -> tuple[int | None, ...]:
        parent, rank = self.parent, len(self.lead.axes)
        own = self.members[stage].lead_at if stage in self.members else tuple(map(position, range(rank)))
        known = dict(zip(own[:rank], self.members[parent].lead_at[:rank], strict=True))
        numbers = {position(at): at for at in range(len(parent.axes))}
        kept = [numbers.get(at) for at in self._by_size(stage, parent, known)]
        return *kept, *range(len(parent.axes), len(parent.axes) + len(parent.reduce_axes))

    def weighting(self) -> tuple[Weighting, Expr]:
        """How weights are computed, and the scores that they are computed from."""
        followers = [member for member in self.members.values() if member.shift]
        scores = lifted(apply("negative", self.scores) if self.is_minimum else self.scores)
        if not (any(x.is_rounded for x in followers) or all(x.is_fast for x in followers)):
            return Weighting(scores.dtype), scores
        scale, scores = _unscaled(scores)
        return SnappedWeighting(scores.dtype, scale), scores


def _unscaled(scores: Expr) -> tuple[float, Expr]:
    """Takes a last small factor out of the scores, past any masks. The maximum commutes with it."""
    is_where = isinstance(scores, Apply) and scores.function == "where"
    if isinstance(scores, Mask | Apply) and (is_where or isinstance(scores, Mask)):
        *test, then, otherwise = scores.args
        for kept, fill in ((then, otherwise), (otherwise, then)):
            if isinstance(fill, Literal) and fill.number == -math.inf:
                scale, inner = _unscaled(kept)
                return scale, replace(
                    scores, parts=(*test, *((inner, fill) if kept is then else (fill, inner)))
                )
    if isinstance(scores, Apply) and scores.function == "multiply":
        for inner, factor in (scores.args, scores.args[::-1]):
            if isinstance(factor, Literal) and _SMALLEST_SCALE <= factor.number <= 1:
                return float(factor.number), inner
    return 1.0, scores


def online(parent: Stage, lead: Stage, others: Sequence[Stage]) -> Stage:
    group = Group(parent, lead, others)
    weighting, score = group.weighting()
    scores = _scores_stage(group, score, is_snapped=isinstance(weighting, SnappedWeighting))
    rank = len(lead.axes)

    top = _heir(
        lead, Lead(scores.dtype, element_of(scores), "maximum", lead.reduce_axes, weighting=weighting)
    )
    group.schedule.stage_list.insert(top, after=scores)
    heirs, made = {top: lead}, dict[object, Stage]()
    for stage in group.leads:
        value = weighting.scaled(element_of(top))
        _finish(
            stage, top if stage is lead else None, apply("negative", value) if group.is_minimum else value
        )

    alike = Expansion(lambda stage: False)
    for stage, member in group.members.items():
        weight = Weight(scores.dtype, (Read(scores.dtype, scores, member.lead_at),))
        (term,) = rewrite([member.term], lambda x, weight=weight: weight if isinstance(x, Weight) else x)
        old = reduction_of(stage)
        key = stage is parent, alike(term), old.reducer, group.pairs[stage]
        is_new = key not in made
        if is_new:
            made[key] = _heir(stage, replace(old, dtype=term.dtype, body=term))
            group.schedule.stage_list.insert(made[key], before=stage)
            heirs[made[key]] = stage
        value = element_of(made[key])
        if member.shift:
            shift = apply("negative", member.shift) if group.is_minimum else member.shift
            factor = weighting.rebased(Read(top.dtype, top, member.lead_at[:rank]), shift)
            for function, other in member.outside:
                factor = apply(function, factor, other)
            value = apply("multiply", value, factor)
        _finish(stage, made[key] if is_new else None, value)

    leader = next(heir for heir in heirs if heirs[heir] is parent)
    axes = leader.axes + leader.reduce_axes
    for heir, stage in heirs.items():
        if heir is not leader:
            share_loops(heir, leader, [None if at is None else axes[at] for at in group.pairs[stage]])
    return leader


def _scores_stage(group: Group, score: Expr, *, is_snapped: bool) -> Stage:
    """Makes the stage that the lead and all weights read. Past the end of a row it holds -inf."""
    s, lead = group.schedule, group.lead
    if is_snapped:  # The exact quotient calls a routine, and ptxas lets no wgmma run during a call.
        (score,) = rewrite([score], _with_quick_division)
    shape = [axis.extent for axis in lead.axes + lead.reduce_axes]
    edges = [position(at) < shape[at] for at in range(len(lead.axes), len(shape))]
    scores = Stage(s, s.stage_list.new_name(None, f"{group.parent}_scores"), shape, location_of(lead))
    define(scores, Map(score.dtype, masked(score, Literal(score.dtype, -math.inf), edges)))
    keep_in(scores, "register", tuple(range(len(shape))))
    s.stage_list.insert(scores, before=group.leads[0])
    return scores


def _with_quick_division(node: Expr) -> Expr:
    return replace(node, fast=True) if isinstance(node, Apply) and node.function == "divide" else node


def _heir(stage: Stage, fold: Reduction) -> Stage:
    """The stage that takes over the folding of a member."""
    s = schedule_of(stage)
    return define(
        Stage(s, s.stage_list.new_name(None, f"{stage}_online"), stage.shape, location_of(stage)), fold
    )


def _finish(stage: Stage, heir: Stage | None, value: Expr) -> None:
    """Turns a member into a map that gives its old values, and hands its reduction loops to `heir`."""
    folded = list(stage.reduce_axes)
    if heir:
        hand_over(stage, heir, folded)
    decisions_of(stage).nest = [loop for loop in decisions_of(stage).nest if loop not in folded]
    define(stage, Map(stage.dtype, cast(value, stage.dtype)))
