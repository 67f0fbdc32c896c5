"""`x.at[key]` gives what NumPy's assignment does, and with `out=x` writes only the named elements."""

import re

import numpy as np
import pytest

import hopsack as hs

BF16 = hs.bfloat16.numpy


def numbers(*shape, dtype=np.float32, seed=0):
    """Small integers, so that every sum is exact."""
    return np.random.default_rng([seed, *shape]).integers(-4, 5, shape).astype(dtype)


def ints(*values, dtype=np.int32):
    return np.array(values, dtype)


def assigned(x, key, values, method="set"):
    result = x.copy()
    if method == "add":
        np.add.at(result, key, values)
    else:
        result[key] = values
    return result


def both_ways(function, x, *others, device="sim", **options):
    """The results of a program whose first is an update of `x`, which must be the same with `out=x`."""
    program, before = hs.jit(function, device=device, **options), x.copy()
    apart = program(x, *others)
    np.testing.assert_array_equal(x, before)
    is_single = not isinstance(apart, tuple)
    in_place = program(before, *others, out=before if is_single else (before, *[None] * (len(apart) - 1)))
    np.testing.assert_equal(in_place, apart)
    assert (in_place if is_single else in_place[0]) is before
    return apart


def kernels_in_place(function, x, *others, **options):
    return hs.jit(function, **options).lower(x, *others, out=x).kernels


ROWS, COLUMNS = ints(2, -1, 2, 0), ints([1], [-2], dtype=np.int64)
KEYS = {
    "int": lambda i, j: 1,
    "slices": lambda i, j: (slice(1, None, 2), None, ..., slice(None, None, -1)),
    "middle": lambda i, j: (slice(None), i),
    "adjacent": lambda i, j: (slice(1, 3), i, j),
    "parted by a slice from an int": lambda i, j: (1, slice(None), i),
    "parted by an empty ellipsis": lambda i, j: (slice(None), i, ..., j),
}


@pytest.mark.parametrize("key", KEYS.values(), ids=KEYS)
def test_a_key_names_the_elements_that_it_does_in_numpy(key):
    x = numbers(4, 5, 6)
    values = numbers(*x[key(ROWS, COLUMNS)].shape, seed=1)

    def function(x, i, j, v):
        return x.at[key(i, j)].set(v), x.at[key(i, j)].add(v), x[key(i, j)]

    found = hs.jit(function, device="sim")(x, ROWS, COLUMNS, values)
    for result, method in zip(found, ("set", "add"), strict=False):
        np.testing.assert_array_equal(result, assigned(x, key(ROWS, COLUMNS), values, method))
    np.testing.assert_array_equal(found[2], x[key(ROWS, COLUMNS)])


@pytest.mark.parametrize("method", ["set", "add"])
@pytest.mark.parametrize("count", [0, 16, 75])
def test_duplicates_count_in_order_and_indices_out_of_range_are_dropped(method, count, device):
    x, values = numbers(6, 4, dtype=BF16), numbers(count, 4, dtype=BF16)
    at = np.random.default_rng(count).choice(
        [0, 0, 0, 0, 3, -3, -6, 6, -7, 2**32, -(2**63), 2**63 - 1], count
    )
    inside = (at >= -6) & (at < 6)
    found = both_ways(lambda x, i, v: getattr(x.at[i], method)(v), x, at, values, device=device)
    np.testing.assert_array_equal(found, assigned(x, at[inside], values[inside], method))


def test_a_long_sum_sorts_only_as_many_digits_as_its_array_needs(device):
    program = hs.jit(lambda x, i, v: x.at[i].add(v), device=device)
    for rows, passes in ((255, 1), (256, 2)):
        x, values = numbers(rows), numbers(5000)
        at = np.random.default_rng(0).integers(0, rows + 1, len(values))
        wanted = assigned(x, at[at < rows], values[at < rows], "add")
        np.testing.assert_array_equal(program(x, at, values), wanted)
        assert sum("sort" in kernel.name for kernel in program.lower(x, at, values).kernels) == passes


def test_many_duplicates_of_several_tensors_beside_a_slice_at_a_run_time_start():
    x, start = numbers(3, 4, 6, dtype=np.int16), np.int32(2)
    i, j = numbers(5, 1, dtype=np.int8) % 3, (numbers(4, dtype=np.int8) % 4).astype(np.uint8)
    values = numbers(5, 4, 2, dtype=np.int16)

    def function(x, i, j, start, v):
        return x.at[i, j, start : start + 2].set(v), x.at[i, j, start : start + 2].add(v)

    found = hs.jit(function, device="sim")(x, i, j, start, values)
    np.testing.assert_equal(found, tuple(assigned(x, (i, j, slice(2, 4)), values, m) for m in ("set", "add")))


def test_a_narrow_sum_is_rounded_once():
    x, values = np.full(1, 256, BF16), np.ones(4, BF16)
    assert both_ways(lambda x, i, v: x.at[i].add(v), x, ints(0, 0, 0, 0), values)[0] == 260


@pytest.mark.parametrize(
    ("start", "places"),
    [(2, [2, 3, 4]), (-3, [5, 6, 7]), (6, [6, 7, None]), (-9, [None, 0, 1]), (2**63 - 1, [None] * 3)],
)
@pytest.mark.parametrize("kind", [np.int64, np.array, lambda n: np.array([n])], ids=["scalar", "0-d", "1-d"])
def test_a_slice_may_start_at_a_run_time_number(start, places, kind):
    x, values = numbers(2, 8), numbers(2, 3)
    updated, read = both_ways(
        lambda x, s, v: (x.at[:, s : s + 3].set(v), x[:, s : s + 3]), x, kind(start), values
    )
    wanted = x.copy()
    for column, at in enumerate(places):
        np.testing.assert_array_equal(read[:, column], np.nan if at is None else x[:, at])
        if at is not None:
            wanted[:, at] = values[:, column]
    np.testing.assert_array_equal(updated, wanted)


OLD_READERS = {
    "before": lambda xp, x, y, i: xp.sum(x, axis=0),
    "after": lambda xp, x, y, i: y - x,
    "a part, after": lambda xp, x, y, i: y * x[1] + xp.sum(x),
    "broadcast, after": lambda xp, x, y, i: y[:, None] + x,
}


@pytest.mark.parametrize("reader", OLD_READERS.values(), ids=OLD_READERS)
def test_readers_of_the_old_array_get_the_old_values(reader):
    def function(x, i):
        y = x.at[i].set(x[hs.flip(i)] + 1)
        return y, reader(hs, x, y, i)

    x, at = numbers(5, 4), ints(1, 3)
    y = assigned(x, at, x[at[::-1]] + 1)
    np.testing.assert_equal(both_ways(function, x, at), (y, reader(np, x, y, at)))


def test_an_array_may_be_its_own_values_and_indices():
    x = ints(2, 0, 0, 1)
    for method in "set", "add":
        found = both_ways(lambda x, method=method: getattr(x.at[x], method)(x), x)
        np.testing.assert_array_equal(found, assigned(x, x, x, method))


def test_a_chain_of_updates_copies_nothing_and_each_reader_sees_its_own_version(device):
    def function(x, i, v):
        first = x.at[i].set(v)
        second = first.at[0].add(hs.sum(first, axis=0))
        return second.at[:, 1].set(second[:, 2] * first[:, 3])

    x, at, values = numbers(64, 8), ints(5, 9), numbers(2, 8)
    first = assigned(x, at, values)
    second = assigned(first, 0, first.sum(0), "add")
    wanted = assigned(second, (slice(None), 1), second[:, 2] * first[:, 3])
    np.testing.assert_array_equal(both_ways(function, x, at, values, device=device), wanted)

    chain = hs.jit(lambda x, i, v: x.at[i].set(v).at[0].add(1.0).at[:, 1].set(2.0))
    plan = chain.lower(x, at, values, out=x)
    assert len(plan.kernels) == 3
    assert sum(plan.simulate(x, at, values, out=x).sectors.values()) < 2 * x.nbytes // 32


def test_a_temporary_is_computed_straight_into_the_updated_array():
    def function(x, i):
        return hs.sum((x * 2).at[i].set(1.0).at[0].add(3.0), axis=0)

    x, at = numbers(5, 4), ints(1, 3)
    program = hs.jit(function, device="sim")
    assert len(program.lower(x, at).kernels) == 4
    np.testing.assert_array_equal(program(x, at), assigned(assigned(x * 2, at, 1), 0, 3, "add").sum(0))


def heads_of(xp, x, w):
    return xp.permute_dims(xp.reshape(x @ w.T, (*x.shape[:2], 2, -1)), (0, 2, 1, 3))


WRITERS = {
    "pointwise": lambda xp, x, w: xp.reshape(x * 2, (x.shape[0], 2, x.shape[1], -1)),
    "rows": lambda xp, x, w: xp.permute_dims(
        xp.reshape(x - xp.max(x, axis=-1, keepdims=True), (*x.shape[:2], 2, -1)), (0, 2, 1, 3)
    ),
    "matmul": heads_of,
}


@pytest.mark.parametrize("writer", WRITERS.values(), ids=WRITERS)
@pytest.mark.parametrize("tokens", [1, 5])
def test_the_kernel_that_computes_the_values_writes_them_into_a_cache(writer, tokens, device):
    def function(cache, x, w, lengths):
        batch = hs.arange(x.shape[0])[:, None, None]
        at = lengths[:, None, None] + hs.arange(x.shape[1])
        return cache.at[batch, hs.arange(2)[:, None], at].set(writer(hs, x, w))

    def from_one_start(cache, x, w, lengths):
        start = lengths[0]
        return cache.at[:, :, start : start + x.shape[1]].set(writer(hs, x, w))

    cache, x, w = (
        numbers(2, 2, 12, 16, dtype=BF16),
        numbers(2, tokens, 32, dtype=BF16),
        numbers(32, 32, dtype=BF16),
    )
    values, lengths = writer(np, x.astype(np.float32), w.astype(np.float32)), ints(3, 6)
    chosen, starts = (function, lengths) if tokens == 1 else (from_one_start, [3, 3])
    wanted = cache.copy()
    for row, start in enumerate(starts):
        wanted[row, :, start : start + tokens] = values[row]
    np.testing.assert_array_equal(both_ways(chosen, cache, x, w, lengths, device=device), wanted)
    assert len(kernels_in_place(chosen, cache, x, w, lengths)) == 1


@pytest.mark.parametrize(("batch", "tokens"), [(16, 1), (1, 2048), (4, 200)])
def test_a_projection_into_a_cache_is_one_kernel_on_tensor_cores(batch, tokens):
    def function(cache, x, w, start):
        k = hs.permute_dims(hs.reshape(x @ w.T, (batch, tokens, 8, 128)), (0, 2, 1, 3))
        return cache.at[:, :, start : start + tokens].set(k)

    specs = [
        hs.Spec(shape, hs.bfloat16) for shape in ((batch, 8, 4096, 128), (batch, tokens, 2048), (1024, 2048))
    ]
    (kernel,) = kernels_in_place(function, *specs, hs.Spec((), hs.int64))
    assert "wgmma" in kernel.ptx


def test_attention_reads_the_updated_cache_by_tma():
    def step(keys, values, q, k, v, at):
        keys, values = keys.at[:, :, at : at + 1].set(k), values.at[:, :, at : at + 1].set(v)
        return keys, values, hs.attention(q, keys, values)

    keys, values, q, k = (
        hs.Spec((16, heads, n, 128), hs.bfloat16) for heads, n in ((8, 4096), (8, 4096), (32, 1), (8, 1))
    )
    plan = hs.jit(step).lower(keys, values, q, k, k, hs.Spec((), hs.int32), out=(keys, values, None))
    alone = hs.jit(lambda q, k, v: hs.attention(q, k, v)).lower(q, keys, values)
    assert len(plan.kernels) <= len(alone.kernels) + 2
    assert plan.loop_nest.count("tma_load") == alone.loop_nest.count("tma_load") > 0


def test_rows_are_stored_as_whole_vectors():
    x, at, values = (
        hs.Spec((4096, 128), hs.bfloat16),
        hs.Spec((16,), hs.int64),
        hs.Spec((16, 128), hs.bfloat16),
    )
    (kernel,) = kernels_in_place(lambda x, i, v: x.at[i].set(v), x, at, values)
    assert set(re.findall(r"st\.global\.(\w+)", kernel.ptx)) == {"v4"}


def test_indices_that_are_sure_to_differ_need_no_other_kernel():
    cache, lengths = hs.Spec((64, 512, 8), hs.float32), hs.Spec((64,), hs.int32)

    def distinct(cache, lengths):
        return cache.at[hs.arange(64)[:, None], lengths[:, None] + hs.arange(40)].add(1.0)

    assert len(kernels_in_place(distinct, cache, lengths)) == 1
    assert len(kernels_in_place(lambda x, i: x.at[i, hs.arange(64) // 2].set(1.0), cache, lengths)) > 1


@pytest.mark.parametrize(
    ("key", "is_distinct"),
    [
        (lambda xp, order: order[0], True),
        (lambda xp, order: (order, xp.arange(20)[:, None]), True),
        (lambda xp, order: order[:, 0], False),
        (lambda xp, order: order, False),
        (lambda xp, order: order[0] + order[1] - xp.arange(20), False),
    ],
)
def test_the_positions_of_a_sort_are_distinct_only_along_its_axis(key, is_distinct):
    def count(x, ranks):
        return x.at[key(hs, hs.argsort(ranks))].add(1.0)

    x, ranks = np.zeros((40, 20), np.float32), numbers(20, 20)
    wanted = assigned(x, key(np, np.argsort(ranks, kind="stable")), 1, "add")
    np.testing.assert_array_equal(both_ways(count, x, ranks), wanted)
    assert (len(kernels_in_place(count, x, ranks)) == 2) == is_distinct


def test_consecutive_indices_that_wrap_around_the_array_are_not_taken_for_distinct():
    found = both_ways(lambda x, s: x.at[s + hs.arange(6)].add(1.0), np.zeros(4, np.float32), ints(-3))
    np.testing.assert_array_equal(found, [1, 2, 2, 1])


def test_a_changing_length_compiles_no_new_kernels():
    program = hs.jit(lambda cache, v, s: cache.at[:, s : s + v.shape[1]].set(v))
    cache = hs.Spec((4, 64, 32), hs.float32)
    plans = (
        program.lower(cache, hs.Spec((4, n, 32), hs.float32), np.int32(0), out=cache) for n in (3, 7, 20)
    )
    assert len({plan.kernels[0].ptx for plan in plans}) == 1


def test_a_schedule_may_ask_for_atomics_and_shape_the_loops_over_the_updates(device):
    def by_hand(s):
        updates = s["y_updates"].resolve_duplicates("atomic")
        block, thread = updates.split(updates.axes[0], 32)
        updates.bind(block, "block").bind(thread, "thread").unroll(updates.split(updates.axes[1], 2)[1])

    def function(x, i, v):
        return x.at[hs.broadcast_to(i, (40,))].add(v).named("y")

    x, at, values = numbers(3, 4), ints(1), numbers(40, 4)
    found = both_ways(function, x, at, values, device=device, schedule=by_hand)
    np.testing.assert_array_equal(found, assigned(x, 1, values.sum(0), "add"))
    assert len(kernels_in_place(function, x, at, values, schedule=by_hand)) == 1


def test_debug_raises_for_an_index_out_of_range():
    x = numbers(4, 2)
    with pytest.raises(hs.LaunchError, match="index is 4, which is out of range for axis 0"):
        hs.jit(lambda x, s: x.at[s : s + 2].set(0.0), device="sim", debug=True)(x, np.int32(3), out=x)
    np.testing.assert_array_equal(x, numbers(4, 2))


def test_a_plan_explains_reports_and_replays_a_scatter(tmp_path):
    x, at = numbers(4, 6), ints(1, 3)
    program = hs.jit(lambda x, i, s: x.at[i, s : s + 2].add(1.0).at[0].set(2.0))
    plan = program.lower(x, at, np.int32(1), out=x)
    assert "computes" in plan.explain()
    plan.report(tmp_path / "plan.html")
    scope = {}
    exec(plan.explain().split("# As Python")[1].split("# Loop nest")[0], scope)
    found = hs.compile(scope["s"], device="sim")(x, at, np.int32(1))
    np.testing.assert_array_equal(found, assigned(assigned(x, (at, slice(1, 3)), 1, "add"), 0, 2))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, i: x.at[i[0] : i[1]].set(0), "start : start \\+ length"),
        (lambda x, i: x[i : i + 2], "must be a single number"),
        (lambda x, i: x.at[x].set(0), "must be integers"),
        (lambda x, i: i.at[0].set(0.5), "values are floats"),
        (lambda x, i: x.at[i].set(x), "does not broadcast"),
        (lambda x, i: (x > 0).at[i].add(True), "cannot be added"),
        (lambda x, i: x.at[7].set(0), "out of range"),
    ],
)
def test_a_bad_update_is_refused(function, message):
    with pytest.raises(hs.DefinitionError, match=message):
        hs.jit(function).lower(numbers(4, 2), ints(1, 3))


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (lambda s: s["y_updates"].resolve_duplicates("atomic"), "Atomics take only `add`"),
        (lambda s: s["y_updates"].resolve_duplicates("distinct"), "not known to be distinct"),
        (lambda s: s["y_updates"].resolve_duplicates("sort"), "expected"),
        (lambda s: s["y"].resolve_duplicates("compare"), "not a scatter stage"),
        (lambda s: s["y"].compute_at("z", s["z"].axes[0]), "needs y in global memory"),
        (lambda s: s["z"].compute_with("y"), "to be done before|must wait"),
        (lambda s: s.recompute("y", readers=s.readers_of(s["y"])), "part of a scatter"),
    ],
)
def test_a_schedule_that_would_miss_the_updates_is_refused(steps, message):
    def function(x, i):
        return (x.at[i].set(1.0).named("y") * 2).named("z")

    with pytest.raises(hs.ScheduleError, match=message):
        hs.jit(function, schedule=steps).lower(numbers(4, 2), ints(1, 3))


def test_a_sum_into_an_array_shares_a_kernel_with_a_reduction_across_a_cluster(device):
    def function(x, updates, start):
        return hs.softmax(updates, axis=0), x.at[start + hs.arange(1024)].add(updates)

    x, updates = numbers(1030, 64), numbers(1024, 64)
    program, start = hs.jit(function, device=device), np.array(3)
    assert any(kernel.cluster > 1 for kernel in program.lower(x, updates, start).kernels)
    weights, added = program(x, updates, start)
    np.testing.assert_allclose(weights, np.exp(updates) / np.exp(updates).sum(axis=0), rtol=1e-5)
    np.testing.assert_array_equal(added, assigned(x, slice(3, 1027), updates, "add"))
