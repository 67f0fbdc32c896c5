"""`HOPSACK_DUMP`: which files a compile leaves, and what is in them."""

import re

import numpy as np
import pytest

import hopsack as hs
from hopsack.compiler import memory_cache, unit
from tests.support.processes import run_python

X = hs.Spec((64, 48), hs.float32)
PASSES = [
    "build_nest",
    "assign_layouts",
    "lay_out_shared",
    "lag_products",
    "form_rings",
    "plan_shared",
    "split_roles",
    "split_early_loads",
    "insert_sync",
    "stagger_products",
    "check_unrolling",
    "distribute",
]
MACHINE = ["llvm.ll", "ptx.ptx", "ptxas.txt"]


@pytest.fixture
def folder(monkeypatch, tmp_path):
    monkeypatch.setenv("HOPSACK_DUMP", str(tmp_path / "new" / "dump"))
    return tmp_path / "new" / "dump"


def files(folder):
    """The text of each file by its name, less its number, which is checked."""
    paths = sorted(folder.iterdir())
    assert [int(path.name.split("-")[0]) for path in paths] == list(range(len(paths)))
    return {path.name.split("-", 1)[1]: path.read_text() for path in paths}


def double(x):
    return (x * 2).named("y")


def test_every_level_is_written_in_order(folder):
    plan = hs.jit(double).lower(X)
    found = files(folder / "0000-double")
    passes, machine = [f"y-{name}.txt" for name in PASSES], [f"y-{name}" for name in MACHINE]
    assert list(found) == ["fusion.py", "schedule.py", *passes, *machine]
    assert plan.explain().endswith(found["y-check_unrolling.txt"].rstrip())
    assert found["y-ptx.ptx"].strip() == plan.kernels[0].ptx.strip()
    assert f"registers: {plan.kernels[0].registers}\n" in found["y-ptxas.txt"]
    assert "fmul" in found["y-llvm.ll"]


def test_the_python_replays_and_the_llvm_ir_parses(folder):
    import llvmlite.binding as llvm

    plan = hs.jit(lambda x, factor: hs.sum(x * factor, axis=1).named("y")).lower(X, 2.0)
    found, scope = files(next(folder.iterdir())), {}
    exec(found["fusion.py"] + found["schedule.py"], scope)
    assert scope["s"].key() == plan.schedule.key()
    assert llvm.parse_assembly(found["y-llvm.ll"]).triple == "nvptx64-nvidia-cuda"


def test_each_compile_has_a_folder_and_a_call_that_compiles_nothing_has_none(folder):
    program = hs.jit(double, device="sim")
    for dtype in np.float32, np.float32, np.int32:
        assert program(np.ones(8, dtype)).tolist() == [2] * 8
    assert sorted(path.name for path in folder.iterdir()) == ["0000-double", "0001-double"]


def test_what_is_in_the_folder_is_kept(folder):
    (folder / "0041-double").mkdir(parents=True)
    (folder / "notes.txt").write_text("mine")
    hs.jit(double).lower(X)
    assert sorted(path.name for path in folder.iterdir()) == ["0041-double", "0042-double", "notes.txt"]
    assert not list((folder / "0041-double").iterdir())


def test_a_program_in_either_cache_is_dumped_all_the_same(monkeypatch, tmp_path):
    monkeypatch.setenv("HOPSACK_CACHE_DIR", str(tmp_path / "cache"))
    memory_cache.kept.clear()
    assert hs.jit(double).lower(X).kernels[0].registers
    monkeypatch.setattr(unit, "assemble", lambda ptx: pytest.fail("missed the disk cache"))
    monkeypatch.setenv("HOPSACK_DUMP", str(tmp_path / "dump"))
    hs.jit(double).lower(X)
    assert len(files(tmp_path / "dump" / "0000-double")) == 2 + len(PASSES) + len(MACHINE)


def test_a_refused_schedule_leaves_the_passes_before_the_refusal(folder):
    f = hs.Fusion()
    f.output(double(f.input("x", (4, 100_000), hs.float32)))
    s = hs.Schedule(f)
    s.cache_read("x", "shared").compute_at("y", s["y"].axes[0])
    with pytest.raises(hs.ScheduleError, match=r"400,\d+ bytes of shared memory") as refusal:
        hs.compile(s)
    found = files(folder / "0000-fusion")
    assert list(found)[2:] == [*(f"y-{name}.txt" for name in PASSES[:5]), "refused.txt"]
    assert found["refused.txt"].strip() == str(refusal.value)


def test_debug_adds_the_kernels_that_check(folder):
    hs.jit(double, debug="nan").lower(X)
    found = files(folder / "0000-double")
    levels = ["instrument.txt", *MACHINE]
    assert list(found)[-8:] == [f"{kernel}-{level}" for kernel in ("y", "y_scan") for level in levels]
    assert "hopsack.log" in found["y-instrument.txt"] and "hopsack.log" not in found["y-distribute.txt"]


def fill(out):
    out[hs.grid.rank] = 7


def test_a_kernel_by_hand_starts_at_kernel_ir(folder):
    out = np.zeros(32, np.int32)
    hs.kernel(fill, device="sim")(out, grid=1, block=32)
    found = files(folder / "0000-fill")
    assert list(found) == [f"fill-{level}" for level in ["kernel_ir.txt", *MACHINE]]
    assert ".entry fill" in found["fill-ptx.ptx"] and out.tolist() == [7] * 32


def test_names_are_safe_in_any_file_system(folder, monkeypatch):
    monkeypatch.setattr(fill, "__name__", "../<up>/é")
    hs.kernel(fill).lower(hs.Spec((32,), hs.int32), grid=1, block=32)
    hs.jit(lambda x: (x + 1).named("y" * 300)).lower(X)
    paths = list(folder.parent.rglob("*/*"))
    assert len(paths) == 2 + 4 + 17
    assert all(re.fullmatch(r"\d{4}-[\w-]{1,80}(\.[a-z]+)?", path.name, re.ASCII) for path in paths)


@pytest.mark.parametrize("where", ["file", "file/below"])
def test_a_folder_that_cannot_be_written_is_an_error(monkeypatch, tmp_path, where):
    (tmp_path / "file").write_text("mine")
    monkeypatch.setenv("HOPSACK_DUMP", str(tmp_path / where))
    with pytest.raises(hs.Error, match=f"HOPSACK_DUMP is '.*{where}', which cannot .* Not a directory"):
        hs.jit(double).lower(X)
    assert (tmp_path / "file").read_text() == "mine"


def test_without_nvidias_packages_the_files_say_what_is_missing(tmp_path):
    source = """
        import os, sys
        sys.modules["cuda"] = None
        import numpy as np, hopsack as hs
        where = os.environ.pop("HOPSACK_DUMP")
        hs.jit(lambda x: x + 1, device="sim")(np.zeros(1, np.float32))
        print([name for name in sys.modules if name.endswith((".dump", ".levels", ".report"))])
        os.environ["HOPSACK_DUMP"] = where
        for function in (lambda x: (x + 1).named("y"), lambda x: hs.sin(x).named("y")):
            print(hs.jit(function, device="sim")(np.zeros(1, np.float32)))
    """
    assert run_python(source, HOPSACK_DUMP=tmp_path).splitlines() == ["[]", "[1.]", "[0.]"]
    plain, with_sine = map(files, sorted(tmp_path.iterdir()))
    assert ".entry hs_" in plain["y-ptx.ptx"] and "needs NVIDIA's ptxas" in plain["y-ptxas-absent.txt"]
    assert "needs NVIDIA's libdevice" in with_sine["y-ptx-absent.txt"]
