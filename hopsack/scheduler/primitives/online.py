"""The `online` primitive, which makes sums that depend on a maximum run in the same pass as that maximum.

    top = max(n: x)                               top   = max(n: scores)
    total = sum(n: exp(x - top))           =>     total = sum(n: weight) * rebase
    o = sum(n: exp(x - top) / total * v)          o     = sum(n: weight * v) * (rebase / total)

Each member hands its folding to a new stage, its *heir*, and becomes a map of that stage's result. The heirs
share their loops. `followers.py` proves that this is right, and `weights.py` has the arithmetic.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from hopsack.ir.graph.nodes import position
from hopsack.ir.index import product
from hopsack.ir.tile.expressions import (
    Apply,
    Expr,
    Literal,
    Mask,
    Read,
    Weight,
    apply,
    cast,
    rewrite,
)
from hopsack.scheduler.primitives.definitions import Lead, Map, Reduction
from hopsack.scheduler.primitives.expansion import Expansion
from hopsack.scheduler.primitives.followers import Group, Member
from hopsack.scheduler.primitives.masks import lifted, masked
from hopsack.scheduler.primitives.queries import reduction_of
from hopsack.scheduler.primitives.stage import Stage, decisions_of, define, location_of, schedule_of
from hopsack.scheduler.primitives.staging import element_of, hand_over, keep_in, share_loops
from hopsack.scheduler.primitives.weights import SnappedWeighting, Weighting

_SMALLEST_SCALE = 2.0**-30
"""A smaller scale is left in the scores, so that a snapped reference keeps all its digits."""


def online(parent: Stage, lead: Stage, others: Sequence[Stage]) -> Stage:
    group = Group(parent, lead, others)
    terms = product(axis.extent for axis in lead.reduce_axes)
    group.schedule.facts.add(terms >= 1, f"{parent} to run online")  # or else its rebase is infinite
    weighting, score = _weighting(group)
    scores = _scores_stage(group, score)

    fold = Lead(scores.dtype, element_of(scores), "maximum", lead.reduce_axes, weighting=weighting)
    top = _heir(lead, fold)
    group.schedule.stage_list.insert(top, after=scores)
    extreme = _signed(group, weighting.scaled(element_of(top)))
    for stage in group.leads:
        _finish(stage, top if stage is lead else None, extreme)

    # Members that fold the same terms, as the sums of a softmax and of a logsumexp do, get one heir.
    heirs, by_terms, alike = {lead: top}, dict[object, Stage](), Expansion(lambda stage: False)
    for stage, member in group.members.items():
        old, term = reduction_of(stage), _weighing(member, scores)
        key = stage is parent, alike(term), old.reducer, group.pairs[stage]
        if key not in by_terms:
            heirs[stage] = by_terms[key] = _heir(stage, replace(old, dtype=term.dtype, body=term))
            group.schedule.stage_list.insert(heirs[stage], before=stage)
        value: Expr = element_of(by_terms[key])
        if member.shift:
            greatest = Read(top.dtype, top, member.lead_at[: len(lead.axes)])
            factor = weighting.rebased(greatest, _signed(group, member.shift))
            for function, other in member.outside:
                factor = apply(function, factor, other)
            value = apply("multiply", value, factor)
        _finish(stage, heirs.get(stage), value)

    leader = heirs.pop(parent)
    axes = leader.axes + leader.reduce_axes
    for stage, heir in heirs.items():
        share_loops(heir, leader, [None if at is None else axes[at] for at in group.pairs[stage]])
    return leader


def _signed(group: Group, value: Expr) -> Expr:
    """`value`, negated if the lead is a minimum. That runs as the maximum of the negated scores."""
    return apply("negative", value) if group.is_minimum else value


def _weighting(group: Group) -> tuple[Weighting, Expr]:
    """How weights are computed, and the scores that they are computed from."""
    followers = [member for member in group.members.values() if member.shift]
    score, is_rounded = lifted(_signed(group, group.scores)), any(x.is_rounded for x in followers)
    if not (is_rounded or all(x.is_fast for x in followers)):
        return Weighting(score.dtype), score
    scale, score = _unscaled(score)
    if is_rounded:  # The exact quotient calls a routine, and ptxas lets no wgmma run during a call.
        (score,) = rewrite([score], _with_quick_division)
    return SnappedWeighting(score.dtype, scale), score


def _unscaled(score: Expr) -> tuple[float, Expr]:
    """Takes a last small factor out of the scores, past any masks. The maximum commutes with it."""
    if isinstance(score, Mask) or (isinstance(score, Apply) and score.function == "where"):
        *test, then, otherwise = score.args
        for kept, fill in ((then, otherwise), (otherwise, then)):
            if isinstance(fill, Literal) and fill.number == -math.inf:
                scale, inner = _unscaled(kept)
                arms = (inner, fill) if kept is then else (fill, inner)
                return scale, replace(score, parts=(*test, *arms))
    if isinstance(score, Apply) and score.function == "multiply":
        for inner, factor in (score.args, score.args[::-1]):
            if isinstance(factor, Literal) and _SMALLEST_SCALE <= factor.number <= 1:
                return float(factor.number), inner
    return 1.0, score


def _weighing(member: Member, scores: Stage) -> Expr:
    """A member's term, whose weight is now that of an element of `scores`."""
    weight = Weight(scores.dtype, (Read(scores.dtype, scores, member.lead_at),))
    return rewrite([member.term], lambda node: weight if isinstance(node, Weight) else node)[0]


def _scores_stage(group: Group, score: Expr) -> Stage:
    """Makes the stage that the lead and all weights read. Past the end of a row it holds -inf."""
    s, lead = group.schedule, group.lead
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
    name = s.stage_list.new_name(None, f"{stage}_online")
    return define(Stage(s, name, stage.shape, location_of(stage)), fold)


def _finish(stage: Stage, heir: Stage | None, value: Expr) -> None:
    """Turns a member into a map that gives its old values, and hands its reduction loops to `heir`."""
    folded = list(stage.reduce_axes)
    if heir:
        hand_over(stage, heir, folded)
    decisions_of(stage).nest = [loop for loop in decisions_of(stage).nest if loop not in folded]
    define(stage, Map(stage.dtype, cast(value, stage.dtype)))
