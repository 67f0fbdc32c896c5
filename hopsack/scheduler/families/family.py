"""The one interface through which the automatic scheduler knows a family of kernels.

    rewrite                      once for the fusion
    claim, claim_scan            for each reduction, and then for each scan, in order
    tiles, spread, ...           for each reduction and product, before and while the fusion is cut
    accepts, objection           for each segment that segmentation tries
    launch_key, arrange          for each segment that it made, before any is scheduled
    suits, prepare, adapt, candidates, schedule      for each segment in turn
    shared_launches              after `adapt`, for the segments that have one `launch_key`
    light_block                  for each kernel that has a launch to itself, once all are scheduled

Choosing and scheduling are kept apart. `candidates` looks at the example arrays and returns parameters.
`schedule` applies parameters with primitives, and looks at no example.

A family looks at the examples only through `Schedule.ask`, with questions whose answers are its decisions,
so that all sizes which get one schedule lie in one region.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Protocol, TypeAlias, TypeVar

from hopsack.ir.index import Index
from hopsack.scheduler.analysis.powers import ceil_div, power_above
from hopsack.scheduler.analysis.segment import Segment, pair_roots
from hopsack.scheduler.analysis.sizes import is_empty
from hopsack.scheduler.primitives.schedule import Schedule
from hopsack.scheduler.primitives.stage import Stage

_SPREAD_BLOCKS = 8
"""How many blocks of partial sums each multiprocessor should get."""

P = TypeVar("P")
Delegate: TypeAlias = Callable[[Segment], None]
"""Has a further kernel, such as a copy of an operand, scheduled by whichever family suits it."""


class Pins(Protocol):
    """A frozen dataclass of the choices that a user may fix. A field that is None is left to the family."""

    __dataclass_fields__: ClassVar[dict[str, Any]]

    def pinned(self) -> dict[str, object]:
        """The fields that are not None, as values that JSON can hold."""


@dataclass(frozen=True)
class Candidate(Generic[P]):
    """One way to schedule a segment."""

    params: P
    """A frozen value with all that `Family.schedule` needs to know of the examples."""
    notes: Sequence[str]
    """What was chosen and why, in sentences for `explain`."""
    cost: float | None = None
    """Its estimated time, in the family's own unit. A family that chooses by rule gives None."""
    pins: Pins | None = None
    """The pins that would choose it again. Plans show them, and tuning stores them."""
    takes: Sequence[Segment] = ()
    """The neighbours that it computes too, which then get no kernels."""


@dataclass(frozen=True)
class SharedLaunch(Generic[P]):
    """Segments that are to run side by side, in one launch."""

    segments: Sequence[Segment]
    candidates: Iterator[Candidate[Mapping[Segment, P]]]
    """As from `Family.candidates`, with parameters for each part. A part is a segment, or a piece of one."""


@dataclass(frozen=True)
class Spread:
    """How a fold with too few results can be cut into partial sums."""

    order: Sequence[Index]
    """The folded axes, from the outermost to the innermost."""
    chunk: int
    """How many terms each part has."""


def chunk_for(terms: int, blocks: int, multiprocessors: int) -> int:
    """The terms of a part that fill the GPU, if the fold left whole gives work to so many `blocks`."""
    return power_above(ceil_div(terms * blocks, _SPREAD_BLOCKS * multiprocessors))


class Family(ABC, Generic[P]):
    """A kind of kernel, whose parameters have the type `P`. Only the abstract methods are required."""

    pins_type: ClassVar[type[Pins] | None] = None
    """What a user passes as `schedule=` to fix its choices. A family that has one is also tuned."""
    if_unused: ClassVar[str] = "no kernel here takes it."
    """Ends the error for pins of that type when no kernel is of this family."""
    shares_operands: ClassVar[bool] = False
    """Whether segmentation should try to merge its kernels whose products have an operand in common."""
    stores_operands: ClassVar[bool] = False
    """Whether it decides by itself if arithmetic on an operand is worth storing first."""
    takes_leading_axes: ClassVar[bool] = False
    """Whether a product that it tiles stays as fast with its first axis split into several."""
    takes_neighbours: ClassVar[bool] = False
    """Whether its candidates may compute some of a segment's `neighbours` too."""

    # Before and during segmentation

    def rewrite(self, s: Schedule, is_pinned: Callable[[Stage], bool]) -> None:
        """Rewrites the fusion, with primitives, into a form that this family computes better.

        A product that `is_pinned` must stay, since its pins may name it.
        """
        return

    def claim(self, s: Schedule, stage: Stage, is_pinned: Callable[[Stage], bool]) -> list[Segment]:
        """The kernels that it makes around this reduction, if it wants one that segmentation would not find.

        It may rewrite the fusion for them. Segmentation then cuts only what is left. It must leave a
        product or a result that `is_pinned` to the family that the pins are meant for.
        """
        return []

    def claim_scan(self, scan: Stage, taken: Container[Stage]) -> list[Segment]:
        """As `claim`, for a scan or a sort, which one family must take. Other kernels have `taken` stages."""
        return []

    def tiles(self, fold: Stage) -> bool:
        """Whether it computes this reduction in tiles, which makes that one of a segment's `products`."""
        return False

    def spread(self, segment: Segment, *, is_normalising: bool) -> Spread | None:
        """How to cut the one fold of `segment` into partial sums, or None if it is better left whole."""
        return None

    @abstractmethod
    def accepts(self, segment: Segment) -> bool:
        """Whether the segment's folds are of this family's kind. Segmentation asks this very often."""

    def objection(self, segment: Segment) -> str | None:
        """Why a segment that it accepts cannot be one kernel, or None if it can.

        By default, the leader's loops must visit each element of each root once.
        """
        for root, at in segment.roots.items():
            axes = segment.axes_of(root, at)
            if axes is None or set(axes) not in (set(segment.sizes), set(segment.rows)):
                return f"{root} lies along neither all of its axes nor just its rows"
            if len(segment.roots) > 1 and is_empty(segment.schedule, root.shape):
                return f"{root} is empty, so it has no loops to share"
        return None

    def arrange(self, segment: Segment) -> None:
        """Settles what must be known before any kernel is scheduled, such as the layouts of temporaries."""
        return

    # Several kernels in one launch

    def launch_key(self, segment: Segment) -> Hashable | None:
        """What other segments must have too for a launch with this one to be considered, or None for never.

        A family that gives a key must suit that segment.
        """
        return None

    def shared_launches(self, pinned: Mapping[Segment, Any]) -> Iterable[SharedLaunch[P]]:
        """The launches that some of these independent segments should share. The rest keep their own.

        Each comes with its pins or None, and all that have pins have the same.
        """
        return ()

    def light_block(self, params: P) -> int | None:
        """The threads of a block, if the kernel can run as it is beside others of the family with as many.

        Such a kernel launches early, and has no cluster, no roles and no tile in shared memory.
        """
        return None

    # One kernel

    def suits(self, segment: Segment) -> bool:
        """Whether it wants a segment for these examples. If not, the next family that accepts it is asked."""
        return True

    def prepare(self, segment: Segment) -> None:
        """Applies the primitives that all candidates start from. By default, the roots share their loops."""
        pair_roots(segment)

    def adapt(self, segment: Segment, pins: Any) -> None:
        """Rewrites a prepared segment into a form that runs faster, unless `pins` may need it as it is."""
        return

    @abstractmethod
    def candidates(self, segment: Segment, pins: Any) -> Iterator[Candidate[P]]:
        """Yields at least one candidate that agrees with `pins`, the best first, or raises ScheduleError.

        `pins` is None or a `pins_type`. This may record facts, and calls no other primitive. Only tuning
        takes more than the first, after the segment has been scheduled, so those must not read its stages.
        """

    @abstractmethod
    def schedule(self, segment: Segment, params: P, delegate: Delegate) -> Stage:
        """Schedules the segment as `params` say, and returns the root of the kernel that they describe."""
