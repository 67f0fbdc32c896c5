"""Programs compiled ahead of time, for ranges of sizes."""

import itertools
import json
import math
import zipfile

import numpy as np
import pytest

import hopsack as hs
from hopsack.compiler import saving
from hopsack.compiler.cache import archive
from hopsack.compiler.coverage import at_point, open_conditions, split
from hopsack.ir.index import symbol
from hopsack.ir.launch import Array, Fact, ProgramSpec, stride_symbol
from hopsack.runtime.checks import bind_call, broken_fact
from tests.support.automatic import row_sums
from tests.support.processes import run_python

X = np.arange(2000, dtype=np.float32)
N = hs.Dim("N", max=1000)


def by_size(s):
    """A schedule that changes at 100, and at 777 alone, and says so in its facts."""
    stage = s.outputs[0]
    n = stage.shape[0]
    size = s.example(n)
    threads = 32 if size <= 100 else 96 if size == 777 else 64 if size < 777 else 128
    for fact in {32: [n <= 100], 64: [n > 100, n < 777], 96: [n == 777], 128: [n > 777]}[threads]:
        s.assume(fact)
    outer, inner = stage.split(stage.axes[0], threads)
    stage.bind(outer, "block").bind(inner, "thread")


def scaling(**options):
    f = hs.Fusion(name="scaling")
    f.output(f.input("x", ("N",), hs.float32) * f.scalar("factor", hs.float32))
    return hs.compile(f, **options)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "scaling.hopsack"
    scaling(schedule=by_size).save(path, hs.Spec((N,), hs.float32), 0.0)
    return path


def test_a_loaded_program_has_a_variant_for_every_size(saved, driver):
    program = hs.load(saved)
    for n in (1, 100, 101, 776, 777, 778, 1000):
        assert program(X[:n], 2.0).shape == (n,)
    assert [launch.block[0] for launch in driver.launches] == [32, 32, 64, 64, 96, 128, 128]


def test_of_the_variants_that_fit_the_one_made_for_the_nearest_size_runs(tmp_path, driver):
    def schedule(s):
        stage = s.outputs[0]
        outer, inner = stage.split(stage.axes[0], 32 if s.example(stage.shape[0]) < 100 else 256)
        stage.bind(outer, "block").bind(inner, "thread")

    scaling(schedule=schedule).save(tmp_path / "p", hs.Spec((N,), hs.float32), 0.0)
    for n in (20, 900):
        hs.load(tmp_path / "p")(X[:n], 2.0)
    assert [launch.block[0] for launch in driver.launches] == [32, 256]


@pytest.mark.parametrize(
    "args, message",
    [
        ((X[:1001], 2.0), "Axis 0 of x has size 1001; the program was saved for N from 1 to 1000"),
        ((X[:0], 2.0), "size 0; the program was saved for N from 1"),
        ((X[::4], 2.0), r"(?s)x.strides\[0\] = 4.*A loaded program compiles nothing"),
        ((X[:9].astype(np.float16), 2.0), "x has type float16"),
        ((X[:9].reshape(3, 3), 2.0), "expects rank 1"),
        ((X[:9], "two"), "factor is 'two'"),
        ((X[:9],), "Got 1 arguments; expected 2: x, factor"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("gpus", [[(9, 0)], []], ids=["H100", "no GPU"])
def test_a_loaded_program_refuses_what_it_was_not_saved_for(saved, driver, gpus, args, message):
    driver.capabilities = gpus
    with pytest.raises(hs.LaunchError, match=message):
        hs.load(saved)(*args)


@pytest.mark.parametrize("gpus", [[(8, 0)], []], ids=["A100", "no GPU"])
def test_without_a_hopper_a_loaded_program_gives_advice_that_can_be_followed(saved, driver, gpus):
    driver.capabilities = gpus
    with pytest.raises(hs.LaunchError, match=r"Cannot use a GPU: .*on a machine with a Hopper GPU") as raised:
        hs.load(saved)(X[:9], 2.0)
    assert "device=" not in str(raised.value)


@pytest.mark.parametrize("name", ["a\0b", "x" * 300, "file/inside"], ids=["null", "long", "in a file"])
def test_a_path_that_the_system_refuses_is_an_error(tmp_path, name):
    (tmp_path / "file").touch()
    with pytest.raises(hs.Error, match="Cannot write"):
        scaling().save(tmp_path / name, X, 0.0)
    with pytest.raises(hs.Error, match="Cannot read"):
        hs.load(tmp_path / name)


@pytest.mark.gpu
def test_a_loaded_program_runs_without_the_compiler(saved):
    source = f"""
        import sys
        import numpy as np
        import hopsack as hs
        program, x = hs.load({str(saved)!r}), np.arange(1000, dtype=np.float32)
        print(all(np.array_equal(program(x[:n], 2.0), x[:n] * 2) for n in range(1, 1001)))
        print({{"llvmlite", "hopsack.scheduler", "hopsack.codegen.lower"}} & sys.modules.keys())
    """
    assert run_python(source).splitlines() == ["True", "set()"]


@pytest.mark.gpu
def test_a_saved_matmul_is_right_across_its_range(tmp_path):
    program = hs.jit(lambda x, w: x @ w.T)
    program.save(
        tmp_path / "p", hs.Spec((hs.Dim("M", max=300), 64), hs.float16), hs.Spec((128, 64), hs.float16)
    )
    random = np.random.default_rng(0)
    x, w = (random.integers(-2, 3, (rows, 64)).astype(np.float16) for rows in (300, 128))
    for m in (1, 2, 63, 129, 300):
        np.testing.assert_array_equal(hs.load(tmp_path / "p")(x[:m], w), x[:m] @ w.T)


def launched(program, driver, calls):
    driver.launches.clear()
    for arguments in calls:
        program(*arguments)
    return [(x.name, x.grid, x.block, x.cluster, x.shared_bytes) for x in driver.launches]


@pytest.mark.parametrize("rows, columns", [((8, 8), (1, 150)), ((1, 4), (29, 36))])
def test_a_loaded_program_launches_what_the_live_one_does_at_every_size(tmp_path, driver, rows, columns):
    dims = [hs.Dim(name, min=low, max=high) for name, (low, high) in (("M", rows), ("N", columns))]
    row_sums().save(tmp_path / "p", hs.Spec(dims, hs.float32))
    shapes = itertools.product(*(range(dim.min, dim.max + 1) for dim in dims))
    calls = [(np.zeros(shape, np.float32),) for shape in shapes]
    live = launched(row_sums(), driver, calls)
    modules = driver.modules
    assert launched(hs.load(tmp_path / "p"), driver, calls) == live
    assert driver.modules == modules > 1


def test_kernels_that_facts_tell_apart_share_a_cell():
    """Kernels "4" and "2" need such a multiple, and "1" and "big" take any size."""
    wanted = {(n,): "big" if n > 40 else str(math.gcd(n, 4)) for n in range(1, 61)}

    def fits(kernels, point):
        return kernels == "big" or point["N"] % int(kernels) == 0

    entries = saving._in_order({"N": range(1, 61)}, wanted, fits)
    assert [(entry.kernels, entry.cell["N"]) for entry in entries] == [
        *((kernels, range(1, 41)) for kernels in "421"),
        ("big", range(41, 61)),
    ]


def test_a_loaded_program_takes_strides_that_only_the_kernels_of_other_sizes_allow(tmp_path, driver):
    row_sums().save(tmp_path / "p", hs.Spec((8, hs.Dim("N", min=2, max=150)), hs.float32))
    program, padded = hs.load(tmp_path / "p"), np.zeros((8, 151), np.float32)
    assert [program(padded[:, :n]).shape for n in (4, 32)] == [(8,), (8,)]


def test_a_huge_range_of_a_fusion_is_saved_without_a_visit_to_each_size(tmp_path, driver):
    scaling().save(tmp_path / "p", hs.Spec((hs.Dim("N", max=2**33),), hs.float32), 0.0)
    assert [hs.load(tmp_path / "p")(X[:n], 2.0).shape for n in (1, 7, 2000)] == [(1,), (7,), (2000,)]


def test_a_function_that_branches_on_a_size_is_saved_with_each_branch(tmp_path):
    program = hs.jit(lambda x, bump: x + (bump if x.shape[0] == 37 else 123))
    program.save(tmp_path / "p", hs.Spec((hs.Dim("N", min=2, max=64),), hs.int32), 4567)
    manifest, programs = archive.read(tmp_path / "p")
    found = {
        (n, "4567" in programs[v["program"]].ptx[0])
        for v in manifest["variants"]
        for n in range(v["sizes"]["N"][0], v["sizes"]["N"][1] + 1)
    }
    assert found == {(n, n == 37) for n in range(2, 65)}


def test_a_launch_spec_survives_the_file(tmp_path):
    operands = hs.Spec((256, 128), hs.float16), hs.Spec((192, 128), hs.float16)
    program = hs.jit(lambda x, w: x @ w.T)
    program.save(tmp_path / "p", *operands)
    assert archive.read(tmp_path / "p")[1] == [program.lower(*operands)._compiled.assembled()]


def test_ranges_that_cannot_be_saved_are_refused_and_the_old_file_stays(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "MAX_PROGRAMS", 3)
    path, vector = tmp_path / "p", hs.Spec((N,), hs.float32)
    path.write_text("old")
    f = hs.Fusion()
    f.output(f.input("a", ("N",), hs.float32) + f.input("b", ("N",), hs.float32))
    shorter, huge = (hs.Spec((hs.Dim("N", max=size),), hs.float32) for size in (9, 2**20))
    for program, specs, message in [
        (scaling(schedule=by_size), (vector, 0.0), "N from 1 to 1,000 need more than 3 variants"),
        (hs.jit(lambda x: x / x.shape[0]), (vector,), "trace to more than 3 different graphs"),
        (hs.jit(lambda x: x + 1), (huge,), "more than the 65,536 at which a function can be traced"),
        (hs.compile(f), (vector, hs.Spec((1000,), hs.float32)), "Axis 0 of b has size 1000; expected"),
        (hs.compile(f), (vector, shorter), "expected one range for each name"),
    ]:
        with pytest.raises(hs.Error, match=message):
            program.save(path, *specs)
    with pytest.raises(hs.Error, match=r"Cannot write .*: Not a directory"):
        scaling().save(path / "inside", X, 0.0)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_a_missing_damaged_or_newer_file_gets_a_clear_error(saved, tmp_path):
    def with_manifest(**changes):
        with zipfile.ZipFile(saved) as source, zipfile.ZipFile(tmp_path / "p", "w") as copy:
            for name in source.namelist():
                is_manifest = name == "manifest.json"
                copy.writestr(
                    name,
                    json.dumps(json.loads(source.read(name)) | changes) if is_manifest else source.read(name),
                )
        return tmp_path / "p"

    with pytest.raises(hs.Error, match=r"Cannot read .*: No such file"):
        hs.load(tmp_path / "p")
    with pytest.raises(hs.Error, match="The path is a NoneType"):
        hs.load(None)
    with pytest.raises(hs.Error, match="has format version 2; this Hopsack reads version 1"):
        hs.load(with_manifest(version=2))
    with pytest.raises(hs.Error, match="is damaged, or is not a saved Hopsack program"):
        hs.load(with_manifest(variants=None))
    (tmp_path / "p").write_bytes(saved.read_bytes()[:-100])
    with pytest.raises(hs.Error, match="is damaged, or is not a saved Hopsack program"):
        hs.load(tmp_path / "p")


M, K = symbol("M"), symbol("K")
PITCH, OUT_PITCH = stride_symbol("x", 0), stride_symbol("y", 0)


@pytest.mark.parametrize(
    "condition",
    [M * K <= 200, K % 3 == 0, PITCH % 8 == 0, PITCH >= K, OUT_PITCH >= 2, OUT_PITCH + PITCH >= 9, M == K],
    ids=str,
)
def test_a_cell_counts_as_covered_exactly_where_a_launch_would_pass(condition):
    arrays = Array("x", hs.int8, (M, K)), Array("y", hs.int8, (M // 4, K // 2))
    program = ProgramSpec(arrays[:1], arrays[1:], (), facts=(Fact(condition, "the test"),))
    inputs = [hs.Spec((hs.Dim("M", min=0, max=12), hs.Dim("K", min=0, max=24)), hs.int8)]
    covered, cells = set(), [{"M": range(13), "K": range(25)}]
    while cells:
        cell = cells.pop()
        unknown = open_conditions(program, inputs, cell)
        if not unknown:
            covered |= set(itertools.product(*cell.values()))
        elif undecided := [c for c in unknown if c.symbols]:
            cells += split(cell, undecided[0])
    points = itertools.product(range(13), range(25))
    calls = {(m, k): bind_call(program, [at_point(inputs[0], {"M": m, "K": k})], None) for m, k in points}
    assert covered == {point for point, values in calls.items() if not broken_fact(program, values)}
