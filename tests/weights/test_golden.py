"""Compares converted CameraCtrl and MotionCtrl with outputs of their original implementations."""

import dataclasses
import json
import shutil

import jax
import numpy as np
import pytest
from PIL import Image

from cavia_jax import Cameras, CaviaError, Pipeline, read_cameras, sharding
from cavia_jax.cameras.rays import compute_plucker_rays
from cavia_jax.cli import main
from cavia_jax.multiview import generation
from cavia_jax.multiview.experiment import MultiView
from cavia_jax.multiview.request import make_request
from cavia_jax.training import plan
from cavia_jax.training.config import read_config
from cavia_jax.training.loop import train
from tests.training import tiny
from tests.weights import golden_models as golden

IMAGE = np.random.default_rng(0).integers(256, size=(36, 64, 3), dtype=np.uint8)


def assert_matches(actual, expected, label, tolerance=1e-4):
    error = np.linalg.norm(np.reshape(actual, expected.shape) - expected) / np.linalg.norm(expected)
    print(f"{label}: {error:.1e}")
    assert error < tolerance


def run_case(model_folder, case, cameras, monkeypatch):
    """Runs the pipeline with its defaults, but with the image latent and embedding of `case`."""
    encode, captured = generation.encode_conditions, {}

    def encode_with_case_image(*inputs):
        image, context = case["sample"][1:, 0, ..., 4:], case["context"][1:]
        captured["conditions"] = encode(*inputs)._replace(image=image, context=context)
        return captured["conditions"]

    monkeypatch.setattr(generation, "encode_conditions", encode_with_case_image)
    frames, height, width, _ = case["noise"].shape
    result = Pipeline.load(model_folder.path)(
        IMAGE,
        cameras,
        frames=frames,
        size=(8 * height, 8 * width),
        noise=case["noise"][None],
        normalize=False,
        callback=lambda step: captured.update(final=step.estimate),  # the last step ends at σ = 0
    )
    assert_matches(captured["conditions"].ids, case["ids"][1], "ids", 1e-7)
    assert_matches(captured["final"], case["final"], "final latents")
    return result, captured["conditions"]


def test_cameractrl_matches_golden_outputs(monkeypatch):
    case, model_folder = np.load(golden.CAMERACTRL / "io.npz"), golden.get_cameractrl()
    result, conditions = run_case(
        model_folder, case, golden.CAMERACTRL / "cameras.txt", monkeypatch
    )
    (view,) = result.cameras
    rays = compute_plucker_rays(view.camera_to_world, view.intrinsics, 32, 64)
    assert_matches(np.roll(rays, 3, axis=-1), case["plucker"], "rays", 1e-5)
    for level, features in enumerate(conditions.ray_features):
        assert_matches(features, case[f"features_{level}"], f"features {level}", 1e-5)

    # Tight enough to tell diffusers' norm epsilons from the original's, which are off by 5e-5.
    pipeline, latents = Pipeline.load(model_folder.path), case["sample"][1:, None, ..., :4]
    predict = jax.jit(pipeline.model.predict)
    output = predict(pipeline.params, latents, case["noise_level"][1:], conditions)
    assert_matches(output, case["output"][1], "one UNet pass", 1e-5)


def test_motionctrl_matches_golden_outputs(monkeypatch):
    case, cameras = (
        np.load(golden.MOTIONCTRL / "io.npz"),
        read_cameras(golden.MOTIONCTRL / "cameras.json"),
    )
    world_to_camera = np.linalg.inv(cameras.camera_to_world[1:15])  # their script takes the middle
    world_to_camera[:, :3, 3] *= (6, 2, 8)  # and stretches it, which we never do
    stretched = Cameras(np.linalg.inv(world_to_camera), cameras.intrinsics[0])
    _, conditions = run_case(golden.get_motionctrl(), case, stretched, monkeypatch)
    assert_matches(conditions.poses, case["poses"], "poses", 1e-5)


@pytest.mark.parametrize(
    ("model", "min_distance", "max_distance"),
    [(golden.get_cameractrl, 0.5, 2.9), (golden.get_motionctrl, 2.3, 9.1)],
)
def test_preset_distances_are_within_published_range(model, min_distance, max_distance):
    def get_distances(*views):
        request = make_request(model().config, IMAGE, views, frames=3)
        return np.linalg.norm([view.positions[-1] for view in request.cameras], axis=1)

    default_distances = get_distances(
        "truck-left", "pedestal-up", "dolly-in", "orbit-left", "arc-up"
    )
    assert min_distance < min(default_distances) < max(default_distances) < max_distance
    np.testing.assert_allclose(
        get_distances("truck:0.5", "pedestal:0.5", "dolly:0.5"), default_distances[0] / 2
    )


def test_cameractrl_rejects_more_than_max_frames():
    config = golden.get_cameractrl().config
    with pytest.raises(CaviaError, match=f"at most {config.max_frames} frames"):
        make_request(config, IMAGE, frames=config.max_frames + 1, window=config.max_frames + 1)


def test_run_inherits_cameractrl_config():
    pretrained_model = golden.get_cameractrl()
    model = read_config("re10k", {"init_from": str(pretrained_model.path)}).model(
        pretrained_model.config
    )
    assert (model.switches, model.unet) == (
        pretrained_model.config.switches,
        pretrained_model.config.unet,
    )
    assert model.settings.guidance == (1, 3)
    with pytest.raises(CaviaError, match="converted from CameraCtrl"):
        tiny.make_config({"switches.ray_encoder": True}).model(None)


@pytest.mark.slow
def test_reduced_cameractrl_traces_in_bfloat16_on_mesh():
    config = read_config("re10k", {"init_from": str(golden.get_cameractrl().path), "batch_size": 8})
    narrow, mesh = MultiView.open(config).narrow(), sharding.make_mesh(config.mesh)
    narrow = dataclasses.replace(
        narrow, config=dataclasses.replace(narrow.config, dtype="bfloat16")
    )
    with jax.set_mesh(mesh):
        state, _ = plan.trace_step(narrow, mesh).out_info
    assert "merge_rays" in state.params["unet"]["middle_0_transformer"]["temporal_0"]
    assert "ray_encoder" not in state.params


@pytest.mark.slow
def test_cameractrl_fine_tunes_with_the_switches_on_resumes_and_samples(tmp_path, capsys):
    pretrained_model, devices = golden.get_cameractrl(), jax.devices()[:1]
    overrides = {f"switches.{name}": True for name in ("plucker", "cross_frame", "cross_view")}
    overrides |= {
        "init_from": str(pretrained_model.path),
        "size": (32, 32),
        "batch_size": 1,
        "frames": 2,
    }
    uninterrupted = train(tiny.make_config(overrides), tmp_path / "whole", devices=devices)
    shutil.copytree(tmp_path / "whole", tmp_path / "run")
    for name in ("model", "checkpoints/4"):  # as if it had been killed after step 2
        shutil.rmtree(tmp_path / "run" / name)
    resumed = train(tiny.make_config(overrides), tmp_path / "run", devices=devices)
    before, after = tiny.read_tensors(pretrained_model), tiny.read_tensors(resumed)
    np.testing.assert_equal(after, tiny.read_tensors(uninterrupted))
    for name, value in before.items():
        if "merge_rays" in name or "conv_rays" in name or not name.startswith("unet/"):
            assert np.array_equal(after[name], value) != name.startswith("unet/"), name

    Image.fromarray(IMAGE).save(tmp_path / "in.png")
    main(["generate", str(tmp_path / "in.png"), f"--model={tmp_path}/run", f"--out={tmp_path}/out"])
    switches = json.loads((tmp_path / "out/run.json").read_text())["switches"]
    assert [name for name, enabled in switches.items() if not enabled] == ["warp", "pose_vector"]
    assert np.asarray(Image.open(tmp_path / "out/frames/view_1/001.png")).std() > 1
