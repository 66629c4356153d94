"""Frames that are sharded by width give one device's results, for a share of its work."""

import dataclasses
import functools
import math
import re
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image

from cavia_jax import Pipeline, Result, runtime, sharding
from cavia_jax.cli import main
from cavia_jax.models.config import AutoencoderConfig, ModelConfig
from cavia_jax.models.kernels import blocked_attention
from cavia_jax.models.layers import Conv
from cavia_jax.multiview.experiment import MultiView
from cavia_jax.sampling import pipeline
from cavia_jax.sharding import MeshConfig
from cavia_jax.training import gradients, plan
from cavia_jax.training.config import read_config
from cavia_jax.training.gradients import check_sharded_gradients  # conftest.py replaces it
from cavia_jax.weights.folder import ModelFolder
from examples.epipolar_attention import Epipolar
from examples.prope import Prope
from tests.training import tiny

IMAGE = np.random.default_rng(0).integers(256, size=(8, 64, 3), dtype=np.uint8)
VIEWS = ["orbit-left", "dolly-in"]
ONE_LEVEL = {"unet.widths": (16,), "size": IMAGE.shape[:2], "batch_size": 1}
TWO_LEVELS = {"unet.widths": (16, 16), "unet.heads": (1, 1), "unet.attention": (False, False)}
# Each (fsdp, view, spatial) of eight devices that can shard a width.
MESHES = [(2, 2, 2), (1, 2, 4), (1, 1, 8), (4, 2, 1), (2, 1, 4), (4, 1, 2)]


def make_experiment(keys, autoencoder=False, ray_encoder=False):
    """Returns a run of one UNet level at 4×32 latents, unless `keys` say otherwise."""
    config = tiny.make_config(ONE_LEVEL | keys)
    model = config.model(None)
    if ray_encoder:
        switches = dataclasses.replace(model.switches, ray_encoder=True)
        model = dataclasses.replace(model, switches=switches, max_frames=4)
    if autoencoder:
        model = dataclasses.replace(model, autoencoder=AutoencoderConfig((32, 32), 0))
    return MultiView(config, ModelFolder(Path(), model, {}, []))


def measure_gradient_error(experiment, mesh_shape):
    mesh = sharding.make_mesh(MeshConfig(*mesh_shape), jax.devices()[: math.prod(mesh_shape)])
    batch = plan.get_largest_batch(experiment)
    error, tensor_name = gradients.compute_max_gradient_error(experiment, batch, mesh)
    print(mesh_shape, error, tensor_name)
    return error


def get_max_difference(a, b):
    return np.abs(a.astype(int) - b).max()


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    model = make_experiment({}, autoencoder=True).model.config
    return tiny.write_random_model(tmp_path_factory.mktemp("spatial") / "model", model).path


@functools.cache
def generate_on_one_device(model_directory, views):
    return Pipeline.load(model_directory)(IMAGE, VIEWS[:views], guidance=2.0).frames


@pytest.mark.slow
@pytest.mark.parametrize("views", [1, 2])
@pytest.mark.parametrize("shape", MESHES, ids=str)
def test_every_mesh_gives_gradients_of_one_device(shape, views):
    experiment = make_experiment({"views": views, "batch_size": shape[0]})
    assert measure_gradient_error(experiment, shape) < gradients.TOLERANCE / 10


@pytest.mark.slow
@pytest.mark.parametrize("views", [1, 2])
@pytest.mark.parametrize("shape", MESHES, ids=str)
def test_every_mesh_gives_frames_of_one_device(shape, views, model_directory):
    sharded_pipeline = Pipeline.load(model_directory, mesh=MeshConfig(*shape))
    frames = sharded_pipeline(IMAGE, VIEWS[:views], guidance=2.0).frames
    assert frames.std() > 10
    assert get_max_difference(frames, generate_on_one_device(model_directory, views)) <= 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "networks"),
    [
        ({"model_class": Prope, "frames": 3}, {}),
        ({"model_class": Epipolar}, {}),
        # Four devices divide the 12 columns of one level, and only two the 6 of the next.
        (TWO_LEVELS | {"size": (12, 24), "views": 1}, {}),
        ({"switches.cross_frame": False, "switches.pose_vector": True}, {"ray_encoder": True}),
        ({"switches.warp": True, "batch_size": 2, "accumulation": 2, "remat": True}, {}),
    ],
    ids=["prope", "epipolar", "indivisible", "cameractrl", "warp"],
)
def test_model_variants_give_gradients_of_one_device(keys, networks):
    experiment = make_experiment(keys, **networks)
    assert measure_gradient_error(experiment, (1, 2, 2)) < gradients.TOLERANCE / 10


@pytest.mark.slow
def test_batch_of_one_trains_on_eight_devices_and_resumes_on_other_mesh(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(gradients, "check_sharded_gradients", check_sharded_gradients)
    flags = ["train", "--config=smoke", "--config.batch_size=1"]
    main([*flags, f"--workdir={tmp_path / 'first'}"])
    log = "".join(capsys.readouterr())
    assert "{'data': 1, 'fsdp': 1, 'view': 2, 'spatial': 4}" in log
    assert "Sharded gradients are within" in log

    workdir = shutil.copytree(tmp_path / "first", tmp_path / "resumed")
    for directory in ("model", "checkpoints/20"):
        shutil.rmtree(workdir / directory)
    main(
        [
            *flags,
            f"--workdir={workdir}",
            "--config.mesh.spatial=8",
            "--config.check_gradients=False",
        ]
    )
    assert "Resuming from step 10" in "".join(capsys.readouterr())
    np.testing.assert_allclose(*map(tiny.read_losses, (workdir, tmp_path / "first")), rtol=1e-4)


def test_convolution_with_sharded_kernel_and_width_gives_result_of_one_device():
    layer, rng = Conv(32, use_bias=False, upsample=True), np.random.default_rng(0)
    x, kernel = (
        rng.standard_normal(shape, "f4") for shape in [(1, 1, 3, 4, 6, 32), (32, 3, 3, 32)]
    )

    def convolve(kernel, x):
        with sharding.pinned_layers():
            return layer.apply({"params": {"kernel": kernel}}, x)

    mesh = sharding.make_mesh(MeshConfig(fsdp=2, view=2))
    with jax.set_mesh(mesh):
        actual = jax.jit(convolve)(
            jax.device_put(kernel, sharding.get_weight_shardings(kernel, mesh)), x
        )
    np.testing.assert_allclose(actual, jax.jit(convolve)(kernel, x), atol=1e-3)


def compile_step(experiment, device_count):
    config, views = experiment.config, 2  # a monocular step runs on the mesh for two views
    mesh_config = config.mesh.resolve_for_batch(
        1, views, device_count, experiment.get_latent_width()
    )
    mesh = sharding.make_mesh(mesh_config, jax.devices()[:device_count])
    with jax.set_mesh(mesh):
        return plan.trace_step(experiment, mesh).lower().compile()


@pytest.mark.parametrize(
    "keys",
    [
        {"views": 1},
        pytest.param({"views": 2}, marks=pytest.mark.slow),
        # Wider, since every device draws all the noise: a fifth of its work at smoke's width.
        pytest.param(
            {"views": 1, "switches.cross_frame": False, "unet.widths": (32,)},
            marks=pytest.mark.slow,
        ),
    ],
    ids=["monocular", "two_views", "within_pixel"],
)
def test_each_device_does_an_eighth_and_gathers_only_keys_and_values(keys, monkeypatch):
    monkeypatch.setattr(blocked_attention, "MAX_CPU_SCORES", 2**40)  # XLA counts a loop's body once
    monkeypatch.setattr(runtime, "is_single_cpu_device", lambda: False)  # the same kernels in both
    experiment = MultiView(read_config("smoke", {"batch_size": 1, "size": (16, 128)} | keys))
    one, eight = (compile_step(experiment, device_count) for device_count in (1, 8))
    ratio = 8 * eight.cost_analysis()["flops"] / one.cost_analysis()["flops"]
    print(f"Each device does {ratio:.3f} eighths.")
    assert ratio == pytest.approx(1, abs=0.25)

    weight_shapes = {leaf.shape for leaf in jax.tree.leaves(experiment.get_weight_shapes())}
    gathers = re.findall(r"= \w+\[([\d,]*)\]\S* all-gather\((.*)", eight.as_text())
    assert len(gathers) == eight.as_text().count(" all-gather(")
    activation_gathers = [
        details
        for shape, details in gathers
        if tuple(map(int, shape.split(","))) not in weight_shapes
    ]
    assert len(activation_gathers) == (2 if "switches.cross_frame" in keys else 4)
    assert all("attention/shard_map/all_gather" in details for details in activation_gathers)


@pytest.mark.parametrize(
    ("video_shape", "device_count"),
    [((2, 14, 576, 1024), 8), ((2, 14, 256, 256), 8), ((1, 14, 256, 256), 4), ((1, 14, 64, 64), 0)],
)
def test_local_mesh_takes_only_devices_with_enough_work(video_shape, device_count):
    mesh = pipeline.choose_local_mesh(ModelConfig(), video_shape)
    assert (mesh.shape["spatial"] if mesh else 0) == device_count


@pytest.mark.slow
def test_generate_command_uses_all_local_devices(model_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "MIN_WORK_PER_DEVICE", 1)
    device_counts, decode_frames = [], pipeline.decode_frames

    def record_and_decode(model, params, latents):
        device_counts.append(len(latents.sharding.device_set))
        return decode_frames(model, params, latents)

    expected = generate_on_one_device(model_directory, 2)
    monkeypatch.setattr(pipeline, "decode_frames", record_and_decode)
    Image.fromarray(IMAGE).save(tmp_path / "image.png")
    flags = [f"--model={model_directory}", f"--out={tmp_path / 'out'}", "--guidance=2"]
    main(["generate", str(tmp_path / "image.png"), *flags, *(f"--camera={v}" for v in VIEWS)])
    assert device_counts == [8]
    assert get_max_difference(Result.load(tmp_path / "out").frames, expected) <= 1
