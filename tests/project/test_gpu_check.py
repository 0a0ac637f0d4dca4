"""`scripts/gpu-check` has one chance on a real GPU, so it must report whatever happens there."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from scripts.gpu_check import __main__ as gpu_check
from scripts.gpu_check import processes
from scripts.gpu_check.probe import Machine
from scripts.gpu_check.stages import Stage
from scripts.gpu_check.stages import Tests as Pytest
from tests import simulated_gpu
from tests.support.launcher import is_gone, wait_until

MACHINE = Machine("a machine", 1, False, [])


class Program(Pytest):
    def command(self, *_):
        return [sys.executable, "-c", self.arguments]


def run(folder, *arguments, **environment):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = [processes.ROOT / "scripts/gpu-check", "report", *arguments]
    variables = os.environ | environment | {"PATH": path}
    return subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True, timeout=400)


@pytest.mark.gpu
@pytest.mark.simulator
@pytest.mark.usefixtures("plain_install")
def test_two_ranks_share_one_gpu_in_a_race_with_the_stock_strategies(tmp_path):
    done = run(tmp_path, "speed", SIMULATED_GPUS="1", **simulated_gpu.environment())
    report = (tmp_path / "report/report.md").read_text()
    assert done.returncode == 0, report + done.stderr
    for part in ("Ranks share the GPU", "SIMULATED", "## speed: passed", "| fsdp ", "| ldp_zero3 "):
        assert part in report


def test_a_failure_or_a_hang_stops_nothing_else_and_leaves_no_process(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check, "_STAGE_SECONDS", 6)
    monkeypatch.setattr(gpu_check, "_LEAST_SECONDS", 0.1)
    child = "subprocess.Popen(['sleep', '600'])"
    hang = f"import subprocess, time; print('child', {child}.pid, flush=True); time.sleep(600)"
    check = gpu_check.Check(tmp_path, 600)
    check.run_stage("first", Stage("a hang", (Program(hang), Program("print('went on')"))), MACHINE, 2)
    check.run_stage("second", Stage("a failure", (Program("print('FAILED a_test'); exit(1)"),)), MACHINE, 2)
    check.run_stage("third", Stage("a success", (Program("print('3 passed in 1.0s')"),)), MACHINE, 2)
    report = (tmp_path / "report.md").read_text()
    for part in ("first: OUT OF TIME", "went on", "second: FAILED", "FAILED a_test", "third: passed"):
        assert part in report
    assert not check.passed
    wait_until(lambda: is_gone(int(report.partition("child ")[2].split()[0])), 10)


def test_it_falls_back_to_one_rank_and_says_why(tmp_path, monkeypatch):
    def refuse_two(commands, _, environment):
        facts = 'machine: {"description": "", "gpus": 1, "simulated": false, "missing": []}'
        outcome = (1, "", "Duplicate GPU detected") if len(commands) == 2 else (0, facts, "")
        limits.append(environment.get("GPU_TEST_RANKS"))
        return [processes.Outcome(*outcome)] * len(commands)

    limits = []
    monkeypatch.setattr(processes, "run", refuse_two)
    monkeypatch.setattr(sys, "argv", ["gpu-check", str(tmp_path), "training"])
    monkeypatch.setattr(gpu_check.signal, "signal", lambda *_: None)
    with pytest.raises(SystemExit, match="0"):
        gpu_check.main()
    report = (tmp_path / "report.md").read_text()
    assert "Duplicate GPU detected" in report and "ONE RANK" in report
    assert limits == [None, None, "1"]


def test_an_unknown_stage_is_named_before_anything_runs(tmp_path):
    done = run(tmp_path, "sped")
    assert done.returncode == 2 and "unknown stage sped" in done.stderr
    assert not (tmp_path / "report").exists()
