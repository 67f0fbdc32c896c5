"""`hopsack demo`."""

import re
import subprocess
import sys
from pathlib import Path

from hopsack.compiler.commands import demo
from hopsack.compiler.commands.main import main


def test_the_demo_prints_its_choices_and_its_error(device):
    command = [sys.executable, "-m", "hopsack", "demo", "--device", device]
    done = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "MatmulParams(tile=" in done.stdout
    assert 1e-3 < float(re.search(r"against float64: (\S+)", done.stdout)[1]) < 3e-3
    assert ("TFLOP/s" in done.stdout) == (device == "cuda")


def test_a_gpu_is_used_and_timed_if_there_is_one(driver, monkeypatch, capsys):
    monkeypatch.setattr(demo, "_relative_error", lambda *arrays: 0.0)  # the fake driver computes nothing
    driver.microseconds = lambda launch: 4
    assert main(["demo", "--size", "1000", "512", "256"]) == 0
    printed = capsys.readouterr().out
    assert "M=1000, N=512, K=256, on the H100" in printed
    assert "4.0 us, which is 65.5 TFLOP/s" in printed


def test_a_wrong_result_fails_the_demo(driver, capsys):
    assert main(["demo", "--size", "1000", "512", "256"]) == 1
    assert capsys.readouterr().err.startswith("Error: The result is wrong: its relative error is")


def test_an_error_is_printed_without_a_traceback(driver, capsys):
    driver.capabilities = [(8, 0)]
    assert main(["demo", "--device", "cuda"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("LaunchError: GPU 0 is an NVIDIA A100")


def test_a_size_past_any_memory_is_refused(capsys):
    assert main(["demo", "--device", "sim", "--size", "2000000000", "8", "2000000000"]) == 1
    assert "The host is out of memory" in capsys.readouterr().err


def test_a_size_too_slow_for_the_simulator_is_refused_before_its_inputs_are_made(monkeypatch, capsys):
    made = []
    monkeypatch.setattr(demo.gpu, "find_hopper", lambda: None)
    monkeypatch.setattr(demo, "_inputs", lambda *size: made.append(size))
    assert main(["demo", "--size", "32768", "32768", "32768"]) == 1
    assert "would keep the simulator busy" in capsys.readouterr().err
    assert not made
