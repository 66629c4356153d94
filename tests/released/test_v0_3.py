"""The workdirs, results and examples of release 0.3.0 still work. `make_v0_3.py` created them."""

import json
import runpy
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

from cavia_jax import Pipeline, Result
from cavia_jax.training.config import read_config
from cavia_jax.training.loop import train
from tests.released.make_v0_3 import CAMERAS, RUNS


@pytest.fixture(autouse=True)
def unpacked_archive(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name("v0_3.tar.xz"), tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "workdir",  # each compiles a training step
    [pytest.param(name, marks=() if name == "lora" else pytest.mark.slow) for name in RUNS],
)
def test_workdir_resumes_with_recorded_losses(workdir):
    run = json.loads(Path("runs.json").read_text())[workdir]
    overrides = {key: str(value) for key, value in run["keys"].items()}
    metrics_file = Path(workdir, "metrics.jsonl")
    metrics_file.unlink()

    train(read_config(run["config"], overrides), workdir, devices=jax.devices()[:1])

    rows = map(json.loads, metrics_file.read_text().splitlines())
    losses = {row["step"]: row["loss"] for row in rows}
    assert losses == pytest.approx({3: run["losses"][2], 4: run["losses"][3]}, rel=1e-5)


@pytest.mark.parametrize("workdir", RUNS)
def test_workdir_generates_recorded_result(workdir):
    expected = Result.load(f"{workdir}-result")
    inputs = dict(np.load("inputs.npz")) if "inputs" in expected.record else None

    pipeline = Pipeline.load(workdir)
    actual = pipeline("photo.png", CAMERAS, depth=expected.record["depth"], inputs=inputs)

    np.testing.assert_allclose(actual.frames, expected.frames.astype(int), atol=1)
    assert actual.record["switches"].items() >= expected.record["switches"].items()
    for key in actual.record.keys() - {"model", "device", "versions", "switches"}:
        assert actual.record[key] == expected.record.get(key)


def test_released_last_frame_example_generates_a_result():
    generate = runpy.run_path("examples/last_frame.py")["generate"]
    generate("last_frame", "photo.png", "photo.png", "output")
    assert Result.load("output").frames.shape == (1, 2, 8, 8, 3)
