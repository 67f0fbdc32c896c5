import os
import subprocess
import sys

import pytest

pytest.importorskip("torch")


def test_programs_run_on_dtensors_and_refuse_mismatches(device, tmp_path, pytestconfig):
    """Two gloo ranks in the simulator, and one NCCL rank on the GPU. The checks are in `ranks.py`."""
    count, loopback = 1 if device == "cuda" else 2, "lo0" if sys.platform == "darwin" else "lo"
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    command = [sys.executable, "-m", "tests.pytorch.ranks", device]
    ranks = [
        subprocess.Popen(
            [*command, str(rank), str(count), tmp_path / "store"], cwd=pytestconfig.rootpath, env=environment
        )
        for rank in range(count)
    ]
    try:
        assert [rank.wait(300) for rank in ranks] == [0] * count
    finally:
        for rank in ranks:
            rank.kill()
