"""Schedules matrix products with their prologue and epilogue as one kernel, with public primitives only."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import gcd

from hopsack.ir.errors import ScheduleError
from hopsack.ir.instructions import wgmma
from hopsack.ir.target import LINE_BYTES, VECTOR_BYTES, WARPGROUP, WGMMA_M
from hopsack.scheduler.families.matmul import epilogue
from hopsack.scheduler.families.matmul.choose import as_params, best, choose
from hopsack.scheduler.families.matmul.explain import explain
from hopsack.scheduler.families.matmul.geometry import PARTIAL_PADDING, Geometry
from hopsack.scheduler.families.matmul.graph import ending_with, live_stages
from hopsack.scheduler.families.matmul.operands import Loads, cache_operand, choose_loads, copy_operands
from hopsack.scheduler.families.matmul.packed import unpack_products
from hopsack.scheduler.families.matmul.params import MatmulParams
from hopsack.scheduler.families.matmul.problem import Operand, Problem, Result, Side
from hopsack.scheduler.families.matmul.roles import can_fuse_epilogue, can_share_kernel, uses_tensor_cores
from hopsack.scheduler.primitives.axes import Axis
from hopsack.scheduler.primitives.queries import is_reduction
from hopsack.scheduler.primitives.schedule import Schedule
from hopsack.scheduler.primitives.stage import Stage, schedule_of

_PARTIALS_IN_A_VECTOR = 4


def schedule_matmul(s: Schedule, params: MatmulParams | None = None) -> None:
    """Schedules a fusion that is one tensor-core kernel: products, and pointwise work before and after."""
    if not isinstance(s, Schedule) or not isinstance(params, MatmulParams | None):
        raise ScheduleError("schedule_matmul takes a Schedule and, optionally, a MatmulParams.")
    unpack_products(s)
    products = [stage for stage in live_stages(s) if is_reduction(stage)]
    awkward = [stage for stage in products if not uses_tensor_cores(stage)]
    if awkward or not products:
        found = f"{awkward[0]} is not one" if awkward else "this fusion has none"
        raise ScheduleError(
            "schedule_matmul takes products of two non-empty matrices of float16, bfloat16, fp8, 8-bit "
            f"integers or tf32, and {found}. Use auto_schedule."
        )
    if not can_share_kernel(products) or not can_fuse_epilogue(products, s.outputs):
        raise ScheduleError(
            f"{products} and the outputs {list(s.outputs)} do not make one kernel: the products must share "
            "an operand and a shape, and each output must be a pointwise function of them. Use "
            "auto_schedule."
        )
    schedule_products(s, products, s.outputs, params)


def schedule_products(
    s: Schedule, products: Sequence[Stage], roots: Sequence[Stage], params: MatmulParams | None
) -> None:
    """`roots` are what the kernel stores; everything else that it reads is stored or can be inlined."""
    pins = params or MatmulParams()

    # Find the M, N, K and batch roles, and choose how to load and tile them.
    _assume_one_shape(products)
    problem = Problem(products, roots)
    loads = choose_loads(problem, pins)
    traits, m = problem.traits(loads.streams()), problem.m
    base = replace(
        pins, load=loads.load, prologue=loads.prologue, launch_early=pins.launch_early is not False
    )
    geometry, estimate = choose(traits, pins, m)
    chosen = as_params(geometry, base)
    s.rivals[products[0].name] = lambda count: [as_params(x, base) for x in best(traits, pins, m, count)]

    kernel = _Kernel(problem, loads, geometry, chosen)
    kernel.split_sums()
    kernel.cache_operands()
    kernel.tile()
    kernel.schedule_mma()
    kernel.buffer_operands()
    kernel.schedule_epilogue()
    s.choices[kernel.root.name] = chosen
    s.notes += explain(problem, loads, geometry, chosen, pins, estimate)


def _assume_one_shape(products: Sequence[Stage]) -> None:
    first, *others = ([axis.extent for axis in p.axes + p.reduce_axes] for p in products)
    for sizes in others:
        for own, wanted in zip(sizes, first, strict=True):
            if own is not wanted:
                schedule_of(products[0]).assume(own == wanted)


class _Kernel:
    """The steps, in the order in which `schedule_products` takes them."""

    def __init__(self, problem: Problem, loads: Loads, geometry: Geometry, params: MatmulParams) -> None:
        self.problem, self.loads, self.geometry, self.params = problem, loads, geometry, params
        self.s, self.results = problem.schedule, problem.results
        self.roles: dict[Side, int] = {"m": problem.roles.m, "n": problem.roles.n}
        """Positions among the axes of the stages that multiply."""
        self.operands = copy_operands(problem, loads)
        self.extras = epilogue.cache_extras(problem, geometry) if geometry.split_k == 1 else {}
        self.ranks: dict[Side, Axis] = {}

    @property
    def root(self) -> Stage:
        return self.results[0].stage

    def split_sums(self) -> None:
        """Cuts K into tiles, and those among blocks. `sums` end up holding one block's share in registers."""
        s, geometry, problem = self.s, self.geometry, self.problem
        self.sums = [s.cache_write(p, "register") if self._is_root(p) else p for p in problem.products]
        self.totals = list(self.sums)
        self.partials: list[Stage] = []
        k = problem.roles.k - len(problem.products[0].axes)
        for at, stage in enumerate(self.sums):
            if at == 0 or geometry.split_k > 1 or geometry.traits.promotes:
                steps, depth = stage.split(stage.reduce_axes[k], geometry.tile[2])
                steps = stage.fuse(*(axis for axis in stage.reduce_axes if axis in stage.loops), steps)
                stage.reorder(steps, depth)
            if geometry.split_k > 1:
                partial = stage.rfactor(stage.split(steps, parts=geometry.split_k)[0])
                self.partials.append(
                    s.cache_write(partial, "shared") if geometry.in_cluster else partial.compute_root()
                )
                self.sums[at] = s.cache_write(self.partials[-1], "register")
        if geometry.split_k_through == "workspace":
            self._finish_in_another_kernel()
        self.mmas = (
            [x.rfactor(_reductions(x)[0]) for x in self.sums] if geometry.traits.promotes else self.sums
        )

    def _is_root(self, stage: Stage) -> bool:
        return any(result.stage is stage for result in self.results)

    def _finish_in_another_kernel(self) -> None:
        """Each of its threads loads all parts of a few sums at once. This kernel stores only the parts."""
        root, side = self._pair_results(), self.results[0].contiguous or "n"
        width = epilogue.assume_whole_vectors(self.results, self.roles["m"], self.roles["n"], VECTOR_BYTES)
        root.reorder(*ending_with(root, self.results[0].axes[self.roles[side]]))
        _, run = root.split(root.loops[-1], min(width, _PARTIALS_IN_A_VECTOR))
        block, thread = root.split(root.fuse(*root.loops[:-1]), WARPGROUP)
        root.bind(block, "block").bind(thread, "thread").vectorize(run)
        if self.params.launch_early:
            root.launch_early()
        self._unroll_parts()

        self.roles = {side: role + 1 for side, role in self.roles.items()}
        for partial in self.partials:
            order = ending_with(partial, self.roles["n"])
            partial.set_layout(order=order, align=LINE_BYTES // partial.dtype.itemsize)
        axes = tuple(range(len(self.partials[0].axes)))
        aligned = gcd(VECTOR_BYTES, self.problem.n * self.partials[0].dtype.itemsize)
        self.results = [Result(part, axes, "n", aligned, aligned == VECTOR_BYTES) for part in self.partials]

    def _pair_results(self) -> Stage:
        root, first = self.root, self.results[0]
        for result in self.results[1:]:
            axes = [root.axes[first.axes[result.axes.index(at)]] for at in range(len(first.axes))]
            result.stage.compute_with(root, axes=axes)
        return root

    def _unroll_parts(self) -> None:
        for total in self.totals:
            total.unroll(total.reduce_axes[0])

    def cache_operands(self) -> None:
        """Caches each operand in shared memory, with its load and its swizzle."""
        self.tiles: dict[Operand, Stage] = {}
        self.fragments: list[Stage] = []
        for operand, path in self.loads.paths.items():
            self.tiles[operand], fragments = cache_operand(
                operand, self.operands[operand], path, self.geometry, self.mmas
            )
            self.fragments += [fragments] if fragments else []

    def tile(self) -> None:
        """Cuts the results into tiles and deals those to clusters, and a cluster's tile to its blocks."""
        s, geometry, first = self.s, self.geometry, self.results[0]
        root = self.root
        self.staged, self.kept = epilogue.stage_results(self.results, self.problem.epilogue.inside, geometry)
        self._pair_results()
        outer, self.inside = {}, {}
        for (side, role), blocks in zip(self.roles.items(), geometry.cluster, strict=True):
            outer[side], self.inside[side] = root.split(
                root.axes[first.axes[role]], geometry.extent(side) * blocks
            )
            if blocks > 1:
                self.ranks[side], self.inside[side] = root.split(self.inside[side], parts=blocks)
        batch = [axis for axis in root.axes if axis in root.loops]
        root.reorder(*batch, *outer.values(), *self.ranks.values(), *self.inside.values())
        tiles = root.fuse(*outer.values())
        assert self.params.tile_group
        tiles = root.remap(tiles, group=self.params.tile_group).fuse(*batch, tiles)
        self.tile_loop = blocks_loop = tiles
        if geometry.persistent:
            self.tile_loop, blocks_loop = root.split(tiles, s.target.resident_clusters)
            root.reorder(blocks_loop, self.tile_loop)
        root.bind(blocks_loop, "block")
        for rank in self.ranks.values():
            root.bind(rank, "cluster_rank")
        if geometry.pingpong:
            root.alternate(self.tile_loop)
        if self.params.launch_early:
            root.launch_early()
        self.tile_loop = [self.tile_loop, *self.ranks.values()][-1]

    def schedule_mma(self) -> None:
        """Gives each warpgroup its share of the tile, and multiplies that with wgmma."""
        geometry, (rows, columns) = self.geometry, self.geometry.sides
        host, inside = self.root, self.inside
        if geometry.in_cluster:
            host = self._leader(self.partials).compute_at(self.root, self.tile_loop)
            inside = {side: host.axes[role + 1] for side, role in self.roles.items()}
            host.reorder(*(axis for axis in host.axes if axis not in inside.values()), *inside.values())
            host.bind(host.axes[0], "cluster_rank")
        down, inside[rows] = host.split(inside[rows], geometry.share[0])
        across, inside[columns] = host.split(inside[columns], geometry.share[1])
        host.reorder(down, across, inside[rows], inside[columns])
        host.bind(down, "warpgroup").bind(across, "warpgroup")

        total = self._leader(self.sums).compute_at(host, across)
        self.steps, *depth = _reductions(total)
        row, column = self._plane(total)
        others = [axis for axis in total.axes if axis not in (row, column)]
        total.reorder(*others, self.steps, row, column, *depth)
        mma, self.innermost = total, self.steps
        if geometry.traits.promotes:  # a chunk at a time, so that the partial sums take few registers
            blocks, row = total.split(row, WGMMA_M)
            self.innermost, column = total.split(column, geometry.chunk)
            total.reorder(blocks, self.innermost, row, column)
            mma = self._leader(self.mmas).compute_at(total, self.innermost)
            (row, column), depth = self._plane(mma), _reductions(mma)
            mma.reorder(*(axis for axis in mma.axes if axis not in (row, column)), row, column, *depth)
        for stage in self.mmas:
            stage.tensorize((row, column, *depth), wgmma())

    def _leader(self, stages: Sequence[Stage]) -> Stage:
        for stage in stages[1:]:
            stage.compute_with(stages[0], axes=stages[0].axes + stages[0].reduce_axes)
        return stages[0]

    def _plane(self, stage: Stage) -> tuple[Axis, Axis]:
        """The axes along wgmma's rows and columns. Each rfactor has put one more axis in front."""
        added = len(stage.axes) - len(self.results[0].axes)
        rows, columns = (stage.axes[self.roles[side] + added] for side in self.geometry.sides)
        return rows, columns

    def buffer_operands(self) -> None:
        """Loads each step's tiles through a ring, ahead of the products that read them."""
        s, geometry, total = self.s, self.geometry, self.sums[0]
        for operand, tile in self.tiles.items():
            tile.compute_at(total, self.steps)
            if geometry.receivers(operand.side) > 1:
                tile.multicast(self.ranks["n" if operand.side == "m" else "m"])
        for fragments in self.fragments:
            fragments.compute_at(total, self.innermost)
        overlaps = geometry.stages > 2 and not self.fragments and not geometry.traits.promotes
        ring = s.circular_buffer(list(self.tiles.values()), stages=geometry.stages, in_flight=int(overlaps))
        if geometry.warp_specialized:
            s.warp_specialize(ring)

    def schedule_epilogue(self) -> None:
        geometry, root, inside = self.geometry, self.root, self.inside
        if geometry.in_cluster:
            self._add_across_cluster()
            return
        rows, columns = geometry.sides
        blocks, inside[rows] = root.split(inside[rows], WGMMA_M)
        piece, inside[columns] = root.split(inside[columns], geometry.piece)
        root.reorder(blocks, piece, inside[rows], inside[columns]).unroll(blocks).unroll(piece)
        for stage in self.kept:
            stage.compute_at(root, piece)
        pieces = epilogue.Pieces(root, self.tile_loop, piece, inside)
        epilogue.place_extras(self.extras, geometry, pieces)
        epilogue.store_results(self.results, self.staged, self.roles["m"], self.roles["n"], geometry, pieces)

    def _add_across_cluster(self) -> None:
        """Each block finishes some rows of the tile, reading every block's partial sums of them."""
        root, geometry = self.root, self.geometry
        side = self.results[0].contiguous or "n"
        along, across = self.inside[side], self.inside["m" if side == "n" else "n"]
        for partial in self.partials:
            padding = PARTIAL_PADDING * (1 if side == geometry.sides[0] else 2)
            partial.set_layout(order=ending_with(partial, self.roles[side] + 1), padding=padding)
        epilogue.assume_whole_vectors(self.results, self.roles["m"], self.roles["n"], VECTOR_BYTES)
        rank, across = root.reorder(across, along).split(across, parts=geometry.split_k)
        root.bind(rank, "cluster_rank")
        self._unroll_parts()


def _reductions(stage: Stage) -> list[Axis]:
    return [axis for axis in stage.loops if axis.is_reduction]
