"""Constants that differ in type or in any bit share no kernel, in whichever cache."""

import struct

import numpy as np
import pytest

import hopsack as hs

BITS = [0, 1 << 63, 1, 0x3FF0 << 48, (0x3FF0 << 48) + 1, 0x7FF8 << 48, 0xFFF8 << 48, (0x7FF8 << 48) + 1]
FLOATS = [struct.unpack("d", struct.pack("Q", bits))[0] for bits in BITS]
"""Zeros of both signs, neighbours, and NaNs that differ in sign or payload."""
X = np.zeros(1, np.uint64)


def bits_of(x, constants):
    return x + hs.bitcast(hs.full((1,), constants[0], dtype=hs.float64), hs.uint64)


def test_a_program_tells_floats_apart_by_their_bits(device):
    program = hs.jit(bits_of, device=device)
    assert [program(X, (number,)).item() for number in FLOATS * 2] == BITS * 2


def test_a_kernel_tells_floats_apart_by_their_bits(device):
    @hs.kernel(device=device)
    def store(y, constants):
        y[0] = constants[0]

    y, found = np.zeros(1), []
    for number in FLOATS * 2:
        store(y, (number,), grid=1, block=1)
        found.append(y.view(np.uint64).item())
    assert found == BITS * 2


def test_each_float_has_its_own_code_on_disk_and_in_a_saved_program(monkeypatch, tmp_path):
    monkeypatch.setenv("HOPSACK_CACHE_DIR", str(tmp_path / "cache"))
    program, files = hs.jit(lambda x, constants: bits_of(x, constants).named("on_disk")), set()
    for number in FLOATS:
        program.save(tmp_path / "saved", X, (number,))
        files.add((tmp_path / "saved").read_bytes())
    assert len(files) == len(list((tmp_path / "cache").iterdir())) == len(FLOATS)


@pytest.mark.parametrize(
    "constants", [(1, True), ((1,), (True,), (1.0,), (np.float64(1),)), (((0,),), ((False,),))]
)
def test_equal_constants_of_different_types_are_traced_apart(constants):
    seen = []
    program = hs.jit(lambda x, constant: seen.append(constant) or x + 1, device="sim")
    for constant in constants:
        program(X, constant)
    assert repr(seen) == repr(list(constants))
