"""scripts/gpu_check and the doctor command, rehearsed so that neither fails for a reason of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from torchdensity.cli import self_test
from torchdensity.cli.commands import commands

ROOT = Path(__file__).parents[1]
# On a bare machine, with one part that crashes and one that hangs.
REHEARSAL = """
import os, sys, time
sys.modules.update(dict.fromkeys("numba narwhals safetensors tqdm scipy sklearn click".split()))
import gpu_check

def crash(bench):
    yield gpu_check.Row("before the crash", "", "", "ok")
    os.kill(os.getpid(), 9)

parts = {name: (part, 500) for name, (part, _) in gpu_check.PARTS.items()}
gpu_check.PARTS = {"crash": (crash, 500), "hang": (lambda _: time.sleep(500), 0.2), **parts}
gpu_check.main()
"""


def test_the_whole_script_runs_on_the_stand_in(tmp_path):
    pytest.importorskip("triton")
    paths = os.pathsep.join([str(ROOT), str(ROOT / "scripts")])
    done = subprocess.run(
        [sys.executable, "-c", REHEARSAL, "--rehearse"],
        env=os.environ | {"PYTHONPATH": paths, "OUT": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert (tmp_path / "gpu_check.md").exists(), done.stderr
    table = (tmp_path / "gpu_check.md").read_text()
    assert done.returncode == 1 and done.stdout.endswith(f"{table}\n")
    rows = [line.strip("| ").split(" | ") for line in table.splitlines() if line.startswith("| ")]
    verdicts = {row[0]: row[-1] for row in rows}
    failed = {job for job, verdict in verdicts.items() if verdict in ("FAILED", "OUT OF TIME")}
    assert failed == {"crash", "hang"}, done.stdout + done.stderr
    passed = ["before the crash", *(check.name for check in self_test.CHECKS)]
    assert all(verdicts[name] == "ok" for name in passed)
    for job in ("dense", "a training", "fit + score", '"loo"', "mean shift", "10 neigh", "launch"):
        assert any(name.startswith(job) for name in verdicts), job


def test_doctor_reports_and_fails_with_a_check(monkeypatch):
    def wrong(query, data):
        return query[:, 0] + 0.1 * (query.element_size() == 4)

    checks = [*self_test.CHECKS[:2]]
    monkeypatch.setattr(self_test, "CHECKS", checks)
    result = CliRunner().invoke(commands, ["doctor", "--device", "cpu"])
    assert result.exit_code == 0, result.output
    assert "back end: numba" in result.stdout and "2 of 2 checks passed" in result.stdout

    checks[:0] = self_test.Check("wrong", wrong, 1), self_test.Check("broken", lambda *_: 1 / 0, 1)
    result = CliRunner().invoke(commands, ["doctor", "--device", "cpu"])
    assert result.exit_code == 1 and "2 of 4 checks passed" in result.stdout
    assert "FAILED wrong" in result.stdout and "FAILED broken: ZeroDivisionError" in result.stdout
