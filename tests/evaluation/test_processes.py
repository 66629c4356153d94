"""Runs `cavia evaluate` as two processes on loopback."""

import json
import os
import subprocess
import sys

import pytest

from cavia_jax.data.builder import BuildSettings, build_store
from tests.data.footage import make_indexed_clip, make_scenes
from tests.training.processes import TIMEOUT_SECONDS, find_free_address

# Scoring begins only when the test closes the standard input.
PROGRAM = """
import sys
from cavia_jax.cli import main
from cavia_jax.evaluation.run import Evaluation

score = Evaluation.score
Evaluation.score = lambda *args, **options: sys.stdin.read() or score(*args, **options)
main()
"""


@pytest.mark.slow
def test_first_process_scores_after_other_has_exited(pretrained_model, tmp_path):
    scenes = make_scenes(make_indexed_clip(5), split="test")
    build_store(scenes, tmp_path / "data", BuildSettings((8, 8)))
    address = find_free_address()
    arguments = f"evaluate --model={pretrained_model.path} --data=data --out=report.json "
    arguments += f"--frames=2 --stride=1 --workers=1 --coordinator={address} --processes=2"
    first, other = (
        subprocess.Popen(
            [sys.executable, "-c", PROGRAM, *arguments.split(), f"--process-id={index}"],
            cwd=tmp_path,
            env=os.environ | {"JAX_COORDINATOR_BIND_ADDRESS": address},
            stdin=subprocess.PIPE,
        )
        for index in range(2)
    )
    with first, other:
        try:
            assert other.wait(TIMEOUT_SECONDS) == 0
            first.stdin.close()
            assert first.wait(TIMEOUT_SECONDS) == 0
        finally:
            first.kill()
            other.kill()
    assert json.loads((tmp_path / "report.json").read_text())["samples"] == 1
