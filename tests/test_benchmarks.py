"""Tests that the speed benchmark and the accelerator check run, verify outputs, and resume."""

import json
import subprocess
import sys

import numpy as np
import pytest

from tests.conftest import ROOT

pytestmark = pytest.mark.slow


def run_benchmark(name, workdir, *arguments):
    command = [sys.executable, "-m", f"benchmarks.{name}", f"--work={workdir}", "--model=tiny"]
    return subprocess.run([*command, *arguments], cwd=ROOT, capture_output=True, text=True)


def run_rows(workdir, *rows):
    return run_benchmark("speed", workdir, "--rows", *rows)


def read_result(workdir, name):
    return json.loads((workdir / f"tiny/{name}.json").read_text())


def test_step_and_student_rows_match_peer(tmp_path):
    run_rows(tmp_path, "step-ours-2x8x8", "student-ours-2x8x8")
    step = read_result(tmp_path, "step-ours-2x8x8")
    student = read_result(tmp_path, "student-ours-2x8x8")
    assert step["error"] < 1e-4
    assert student["error"] < 2e-3  # a few pixels may round to the next grey level
    assert min(step["profile"][kind] for kind in ("attention", "convolution", "dense")) > 0


def test_row_is_timed_only_if_it_matches_peer(tmp_path):
    assert "| denoise | 2 × 8×8 | ours |" in run_rows(tmp_path, "denoise-ours-2x8x8").stdout
    assert read_result(tmp_path, "denoise-ours-2x8x8")["error"] < 1e-4

    reference = tmp_path / "tiny/denoise-float32-2x8x8.npy"
    np.save(reference, -np.load(reference))
    resumed = run_rows(tmp_path, "denoise-ours-2x8x8", "denoise-eager-2x8x8")
    assert "was not timed" in resumed.stderr
    assert "denoise-ours" not in resumed.stderr


def test_accelerator_check_keeps_finished_results_after_timeout(tmp_path):
    arguments = ["--shape=2x8x8", "--only", "warp", "key-mask", "denoise"]
    first = run_benchmark("accelerator", tmp_path, *arguments)
    assert first.returncode == 0, first.stdout
    assert "| warp | passed |" in first.stdout
    assert "| denoise-ours-2x8x8 | timed |" in first.stdout

    second = run_benchmark("accelerator", tmp_path, "--minutes=0.005", *arguments, "resume")
    assert second.returncode == 1
    assert "| key-mask | passed |" in second.stdout
    assert "| resume | unfinished | timed out |" in second.stdout
