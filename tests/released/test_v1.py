"""What release 0.2.0 stored still opens. `make_v1.py` says how each piece was made."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

from cavia_jax import CaviaError, Interpolator, Pipeline, Result
from cavia_jax.data.store import Store
from cavia_jax.training.config import read_config
from cavia_jax.training.loop import train
from tests.training.tiny import read_losses


@pytest.fixture(autouse=True)
def unpacked_archive(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name("v1.tar.gz"), tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def read_recorded_run(workdir, **changes):
    run = json.loads(Path("runs.json").read_text())[workdir]
    keys = {key: str(value) for key, value in run["keys"].items()}
    return read_config(run["config"], keys | changes), run["losses"]


@pytest.mark.parametrize("workdir", ["cavia-run", "keyframes-run"])
def test_run_resumes_with_recorded_losses(workdir):
    config, expected = read_recorded_run(workdir)
    train(config, workdir, devices=jax.devices()[:1])
    assert read_losses(Path(workdir)) == pytest.approx(expected, rel=1e-5)
    assert not list(Path(workdir).glob("checkpoints/damaged*"))


def test_key_missing_from_release_must_keep_default():
    config, _ = read_recorded_run("cavia-run", inputs={"edges": 1})
    with pytest.raises(CaviaError, match=r"inputs\.edges=None, not 1"):
        train(config, "cavia-run", devices=jax.devices()[:1])


def test_models_reproduce_recorded_results():
    actual = Pipeline.load("cavia-model")("photo.png", ["orbit-left", "orbit-right"], steps=2)
    np.testing.assert_allclose(
        actual.frames, Result.load("cavia-result").frames.astype(int), atol=1
    )
    photos = ["photo.png", "cavia-result/frames/view_0/001.png"]
    actual, expected = (
        Interpolator.load("keyframes-model")(photos, steps=2),
        Result.load("keyframes-result"),
    )
    np.testing.assert_allclose(actual.frames, expected.frames.astype(int), atol=1)
    assert tuple(actual.keyframes) == expected.keyframes


@pytest.mark.parametrize(
    ("cls", "workdir"), [(Pipeline, "cavia-run"), (Interpolator, "keyframes-run")]
)
def test_unfinished_run_loads(cls, workdir):
    loaded = cls.load(workdir)
    assert loaded.origin["step"] == 2
    expected = loaded.model.get_param_shapes(loaded.model.config)
    assert jax.tree.map(np.shape, loaded.params) == jax.tree.map(lambda x: x.shape, expected)


def test_store_opens():
    (record,) = Store.open("store").records("train")
    assert (record.kind, record.length, len(record.cameras)) == ("static", 8, 8)
