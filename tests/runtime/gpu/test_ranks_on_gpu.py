"""Processes that share one GPU through PyTorch's symmetric memory. The cases are in `ranks.py`."""

import os
import subprocess
import sys

import pytest

pytest.importorskip("torch")
pytestmark = pytest.mark.gpu


def output_of_ranks(count, folder, root):
    from tests.runtime.gpu.ranks import SECONDS

    settings = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    environment = os.environ | settings | {"TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1"}
    logs, ranks = [folder / f"{rank}.txt" for rank in range(count)], []
    try:
        for rank, log in enumerate(logs):
            command = [
                sys.executable,
                "-m",
                "tests.runtime.gpu.ranks",
                str(rank),
                str(count),
                folder / "store",
            ]
            with log.open("w") as file:
                ranks.append(subprocess.Popen(command, cwd=root, env=environment, stdout=file, stderr=file))
        statuses = [rank.wait(SECONDS + 30) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
        output = "".join(f"--- rank {rank}\n{log.read_text()}" for rank, log in enumerate(logs))
        print(output)
    assert statuses == [0] * count
    return output


def test_two_processes_get_what_gloo_gets(tmp_path, pytestconfig):
    from tests.runtime.gpu.ranks import CASES

    assert output_of_ranks(2, tmp_path, pytestconfig.rootpath).count("passed in") == 2 * len(CASES)


def test_the_benchmark_against_nccl_runs_with_one_rank(tmp_path, pytestconfig):
    output = output_of_ranks(1, tmp_path, pytestconfig.rootpath)
    assert "| All-reduce of 4,096 | " in output and "| Row-parallel layer, 16x4096x512 | " in output
