import dataclasses

import jax
import numpy as np
import pytest

from cavia_jax import Cameras, CaviaError, Pipeline
from cavia_jax.data.synthetic import rooms
from cavia_jax.evaluation.baselines import render_warp_baseline
from cavia_jax.evaluation.pixels import compute_detail, compute_psnr
from cavia_jax.models.config import (
    AutoencoderConfig,
    ModelConfig,
    Switches,
    UNetConfig,
    VideoSettings,
)
from cavia_jax.models.model import Model
from cavia_jax.multiview.conditioning import ConditioningInputs, build_conditions, drop_image
from cavia_jax.multiview.experiment import MultiView
from cavia_jax.sharding import make_abstract_mesh
from cavia_jax.training import hardware, plan
from cavia_jax.training.config import read_config
from tests.training import tiny

PIXELS = ModelConfig(
    UNetConfig((8,), (1,), (False,), layers_per_block=0, id_features=8, norm_groups=2),
    Switches(plucker=True, warp=True),
    VideoSettings(frames=2, size=(8, 8), steps=2, guidance=(1.0, 2.0)),
    autoencoder=None,
    clip=None,
)
LATENTS = dataclasses.replace(PIXELS, autoencoder=AutoencoderConfig((32, 32), layers_per_block=1))
IMAGE = np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8)


@pytest.mark.parametrize("config", [PIXELS, LATENTS], ids=["pixels", "latents"])
def test_warp_with_zero_weights_changes_nothing(tmp_path, config):
    directory = tiny.write_random_model(tmp_path, config).path
    on, off = Pipeline.load(directory), Pipeline.load(directory, warp=False)
    without = off(IMAGE, "truck-left").frames
    assert (on(IMAGE, "truck-left").frames != without).mean() > 0.5
    on.params["unet"]["conv_warp"]["kernel"] *= 0
    np.testing.assert_array_equal(on(IMAGE, "truck-left").frames, without)


def test_warp_weights_start_at_zero():
    layer = jax.jit(lambda: Model(PIXELS).init(jax.random.key(0))["unet"]["conv_warp"])()
    assert layer["kernel"].shape == (8, 3, 3, 48 + 16 + 1)
    assert not layer["kernel"].any()


def test_warp_condition_flags_default_depth_and_is_dropped():
    cameras = np.eye(4, dtype="f")[None, None, None], np.eye(3, dtype="f")[None, None, None]

    @jax.jit
    def get_warp_conditions(depth):
        inputs = ConditioningInputs(
            jax.numpy.asarray(IMAGE[None]), *map(jax.numpy.asarray, cameras), {}, depth
        )
        actual = build_conditions(Model(PIXELS), {}, inputs, jax.numpy.zeros(1), 0.0 * inputs.image)
        return actual.extra["warp"], drop_image(actual, jax.numpy.ones(1, bool)).extra["warp"]

    (known, dropped), (guessed, _) = (
        get_warp_conditions(np.ones((1, 8, 8), "f")),
        get_warp_conditions(None),
    )
    assert (known[..., -1].max(), guessed[..., -1].min()) == (0, 1)
    assert known[..., 48:64].all()
    assert not dropped.any()


def test_model_without_warp_refuses_warp_options():
    with pytest.raises(CaviaError, match="no use for depth"):
        Pipeline.load("demo")(IMAGE, depth=np.ones((8, 8)))
    with pytest.raises(CaviaError, match="not trained with the warp"):
        Pipeline.load("demo", warp=True)


def test_default_size_follows_image_aspect():
    config = read_config("photo").model(None)
    sizes = [config.size_for(image) for image in ((3024, 4032), (1920, 1080), (50, 50), (10, 9000))]
    assert sizes == [(192, 256), (256, 144), (256, 256), (16, 256)]


def test_room_depth_warps_first_frame_onto_last():
    batch = jax.device_get(rooms.generate_samples(np.arange(6), views=1, frames=2, size=(48, 64)))
    scores = []
    for true_frames, depth, *paths in zip(
        *(batch[key] for key in ("frames", "depth", "camera_to_world", "intrinsics")), strict=True
    ):
        views = list(map(Cameras, *paths))
        (true, visibility_mask), (halved, _) = (
            render_warp_baseline(true_frames[0, 0], views, d * depth[0, 0]) for d in (1, 0.5)
        )
        scores.append(
            [
                compute_psnr(x, true_frames, visibility_mask)[0, 1]
                for x in (true, halved, true_frames[:, [0, 0]])
            ]
        )
        assert compute_detail(true_frames) > 1
    true, halved, repeated = np.mean(scores, axis=0)
    assert true > 25
    assert true > max(halved, repeated) + 4
    assert len({frames.tobytes() for frames in batch["frames"]}) == 6


@pytest.mark.slow
def test_full_size_warp_step_lowers_for_tpu_mesh():
    chip, chips = hardware.parse_hardware_name("v5p-256")
    config = read_config("static_warp")
    mesh = make_abstract_mesh(config.mesh.shape(chips), chip.kind)
    with jax.sharding.use_abstract_mesh(mesh):
        text = plan.trace_step(MultiView(config), mesh).lower(lowering_platforms=("tpu",)).as_text()
    assert "mhlo.num_partitions = 128" in text
    assert "splash_mha_dkv" in text
    assert "stablehlo.scatter" in text
    assert "tensor<320x3x3x69x" in text  # the weights that read the warp
