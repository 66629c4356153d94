"""The check, before the first step, that sharding changes no gradient."""

import contextlib
import logging

import jax
import pytest

from cavia_jax import sharding
from cavia_jax.errors import CaviaError
from cavia_jax.keyframes.experiment import Keyframes
from cavia_jax.models.config import ClipConfig, ModelConfig, UNetConfig
from cavia_jax.multiview.experiment import MultiView
from cavia_jax.training import gradients
from cavia_jax.training.config import read_config
from cavia_jax.training.gradients import (
    check_sharded_gradients,  # the real one, which conftest.py replaces
)
from cavia_jax.training.loop import train
from tests.training import tiny

SHARDED_VIEWS = {"mesh.view": 2, "batch_size": 2, "check_gradients": True}


def read_logged_errors(caplog):
    errors = [float(m.split()[4]) for m in caplog.messages if m.startswith("Sharded gradients")]
    print(errors)
    return errors


@pytest.fixture(autouse=True)
def _capture_info_logs(caplog):
    caplog.set_level(logging.INFO, "cavia_jax")


def test_view_sharding_preserves_gradients(caplog):
    config = tiny.make_config(SHARDED_VIEWS)
    check_sharded_gradients(
        MultiView(config), {2}, sharding.make_mesh(config.mesh, jax.devices()[:4])
    )
    (error,) = read_logged_errors(caplog)
    assert 0 < error < gradients.TOLERANCE / 10


def test_wrong_gradients_stop_run_before_writing(tmp_path, monkeypatch):
    monkeypatch.setattr(gradients, "check_sharded_gradients", check_sharded_gradients)
    monkeypatch.setattr(sharding, "pinned_layers", contextlib.nullcontext)
    with pytest.raises(CaviaError, match=r"XLA's gradient of unet/\S+ is off by") as error_info:
        train(tiny.make_config(SHARDED_VIEWS), tmp_path / "run", devices=jax.devices()[:4])
    print(error_info.value)
    assert not (tmp_path / "run").exists()


def test_single_device_skips_gradient_check(monkeypatch):
    monkeypatch.delattr(MultiView, "narrow")
    monkeypatch.delattr(MultiView.__base__, "narrow")
    config = tiny.make_config()
    assert (
        check_sharded_gradients(
            MultiView(config), {2}, sharding.make_mesh(config.mesh, jax.devices()[:1])
        )
        is None
    )


@pytest.mark.slow
def test_view_sharding_preserves_gradients_of_deeper_model(tmp_path, caplog):
    """Two levels, CLIP, the pose vector, the warp, and an odd number of frames."""
    config = tiny.make_config(
        SHARDED_VIEWS | {"switches.pose_vector": True, "switches.warp": True}, frames=3
    )
    unet = UNetConfig((16, 32), (1, 2), (False, False), 0, id_features=8, norm_groups=4)
    clip = ClipConfig(16, 32, layers=1, heads=1, image_size=8, patch_size=4, projection_width=8)
    model = config.model(ModelConfig(unet, autoencoder=None, patch_size=2, clip=clip))
    experiment = MultiView(config, tiny.write_random_model(tmp_path, model))
    check_sharded_gradients(experiment, {2}, sharding.make_mesh(config.mesh, jax.devices()[:4]))
    assert max(read_logged_errors(caplog)) < gradients.TOLERANCE / 10


@pytest.mark.slow
def test_both_keyframe_objectives_are_checked(caplog):
    config = read_config("keyframes_smoke", {"accumulation": 2})
    check_sharded_gradients(
        Keyframes(config), {1}, sharding.make_mesh(config.mesh, jax.devices()[:4])
    )
    assert [error < gradients.TOLERANCE / 10 for error in read_logged_errors(caplog)] == [
        True,
        True,
    ]
