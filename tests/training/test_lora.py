import dataclasses
import json
import shutil

import flax.linen as nn
import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict, unflatten_dict
from PIL import Image
from scipy.spatial.transform import Rotation

from cavia_jax import Result, sharding
from cavia_jax.cameras.path import pinhole
from cavia_jax.cli import main
from cavia_jax.data.clip import LiveSource
from cavia_jax.errors import CaviaError
from cavia_jax.multiview.experiment import MultiView
from cavia_jax.training import checkpoints
from cavia_jax.training.config import read_config
from cavia_jax.training.loop import train
from cavia_jax.training.validation import Validator, measure_motion
from cavia_jax.weights import lora
from cavia_jax.weights.finding import format_changed_base_hint, open_model
from cavia_jax.weights.folder import write_model
from tests.training import tiny

VALIDATION_KEYS = {"validation.every": 4, "validation.batches": 1, "validation.videos_every": 4}


@pytest.fixture(scope="module")
def config(pretrained_model):
    keys = {"lora.rank": 4, "optimizer.learning_rate": 2e-2, "validation.videos": 1}
    return tiny.make_config(keys | VALIDATION_KEYS, init_from=str(pretrained_model.path))


@pytest.fixture(scope="module")
def adapted(config, tmp_path_factory):
    return train(config, tmp_path_factory.mktemp("lora"), devices=jax.devices()[:1])


def test_only_attention_and_input_convolutions_change(adapted, pretrained_model):
    before, after = tiny.read_tensors(pretrained_model), tiny.read_tensors(adapted)
    for name in before:
        change = after[name] - before[name]
        if "/attention/" in name and name.endswith("kernel"):
            assert np.linalg.matrix_rank(change, tol=1e-5) == 4
        else:
            assert change.any() == name.startswith(("unet/conv_in/", "unet/conv_rays/")), name


def test_merged_and_unmerged_weights_agree(adapted, pretrained_model, config):
    experiment, mesh = MultiView.open(config), sharding.make_mesh(config.mesh, jax.devices()[:1])
    shapes = {"ema": experiment.get_state_shapes(mesh).ema}
    trained = checkpoints.read_fields(adapted.path.parent / "checkpoints/4", shapes)["ema"]
    adapters, objective = lora.get_adapters_by_kernel(trained), experiment.objective
    batch = experiment.streams("test")[0].get_batch(np.arange(8))
    example = jax.jit(objective.prepare)({}, batch, jax.random.split(jax.random.key(0), 8))

    @jax.jit
    def predict(params, scale):
        def side_path(call, args, kwargs, context):
            adapter = context.module.get_variable("params", "adapter")
            output = call(*args, **kwargs)
            if adapter and context.method_name == "__call__":
                output += scale * args[0] @ adapter["left"] @ adapter["right"]
            return output

        with nn.intercept_methods(side_path):
            return objective.model.predict(params, example.noise, example.sigma, example.conditions)

    base = {"unet": pretrained_model.load("float32")["unet"] | trained["unet"]}
    adapter_params = {(*path[:-1], "adapter"): adapter for path, adapter in adapters.items()}
    base = unflatten_dict(flatten_dict(base) | adapter_params)
    merged = predict(adapted.load("float32"), 0.0)
    np.testing.assert_allclose(predict(base, 1.0), merged, atol=1e-5)
    assert np.abs(predict(base, 0.0) - merged).max() > 1e-3


def test_unfinished_run_loads_with_merged_adapters(adapted, tmp_path):
    workdir = shutil.copytree(adapted.path.parent, tmp_path / "run")
    shutil.rmtree(workdir / "model")
    actual, expected = (
        flatten_dict(open_model(workdir).load("float32"), sep="/"),
        tiny.read_tensors(adapted),
    )
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, atol=1e-6), actual, expected)


def copy_unfinished_run(model, base_directory, workdir):
    """Copies the workdir of `model` without the model, and points its init_from elsewhere."""
    shutil.copytree(model.path.parent, workdir, ignore=shutil.ignore_patterns("model"))
    record = json.loads((workdir / "config.json").read_text())
    record["config"]["init_from"] = str(base_directory)
    (workdir / "config.json").write_text(json.dumps(record))


@pytest.mark.parametrize("command", [["export", "--format=hub"], ["generate", "a.png", "--model"]])
def test_unfinished_run_refuses_changed_base(
    adapted, pretrained_model, tmp_path, monkeypatch, command
):
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (8, 8)).save("a.png")
    tensors = tiny.read_tensors(pretrained_model)
    tensors[max(tensors, key=lambda name: tensors[name].size)].flat[-1] += 1e-3
    write_model("base", pretrained_model.config, tensors.items(), pretrained_model.origin)
    copy_unfinished_run(adapted, "base", tmp_path / "run")
    with pytest.raises(SystemExit, match="run was trained on other weights than init_from='base'"):
        main([*command, "run", "--out=out"])
    assert not (tmp_path / "out").exists()


def test_changed_base_hint_names_earlier_model(tmp_path):
    record = {"config": {"init_from": str(tmp_path / "model")}, "start": {"origin": {"step": 20}}}
    assert "init_from=ORIGINAL_MODEL," in format_changed_base_hint(record)
    (tmp_path / "model-20").mkdir()
    assert f"init_from={tmp_path}/model-20," in format_changed_base_hint(record)


def test_unfinished_run_accepts_rewritten_base(adapted, pretrained_model, tmp_path):
    tensors = reversed(tiny.read_tensors(pretrained_model).items())
    write_model(tmp_path / "base", pretrained_model.config, tensors, pretrained_model.origin)
    copy_unfinished_run(adapted, tmp_path / "base", tmp_path / "run")
    assert open_model(tmp_path / "run").load("float32").keys() == {"unet"}


def test_validation_logs_loss_per_sigma_and_video_motion(adapted):
    workdir = adapted.path.parent
    row = tiny.read_metrics(workdir)[-1]
    losses = [row[f"validation_loss_{sigma}"] for sigma in ("0.2", "1", "5", "25", "200")]
    assert len(set(losses)) == 5
    assert row["validation_loss"] == pytest.approx(np.mean(losses))
    files = sorted(workdir.glob("samples/4/0/frames/view_*/*.png"))
    frames = np.array([Image.open(file) for file in files], float).reshape(2, 2, 8, 8, 3)
    assert row["sample_motion"] == pytest.approx(np.abs(frames[:, 1] - frames[:, 0]).mean() / 255)
    assert row["true_motion"] > 0 == measure_motion(np.ones((2, 3, 8, 8, 3), np.uint8))


def test_sample_gif_shows_result_above_truth(adapted, config):
    truth = MultiView.open(config).streams("test")[0].get_batch(np.arange(1))["frames"][0]
    directory = adapted.path.parent / "samples/4/0"
    comparison = np.asarray(Image.open(directory / "with_truth.gif").convert("RGB"), float)
    for row, frames in zip(
        np.split(comparison, 2), (Result.load(directory).frames, truth), strict=True
    ):
        assert np.abs(row - np.hstack(frames[:, 0])).mean() < 5  # a GIF has 256 colours


def test_camera_gap_is_zero_only_if_cameras_are_ignored(adapted, config):
    first, *_, last = tiny.read_metrics(adapted.path.parent)
    assert first["step"] == 0
    assert all(row["camera_gap_200"] != 0 for row in (first, last))

    experiment = MultiView.open(config)
    mesh = sharding.make_mesh(config.mesh, jax.devices()[:1])
    trained, frozen = experiment.init_trainable_params(mesh), experiment.load_frozen_params(mesh)
    trained["unet"]["conv_rays"]["kernel"] *= 0
    row = Validator(experiment, mesh, adapted.path.parent)._compute_loss_scores(trained, frozen)
    assert {value for name, value in row.items() if name.startswith("camera_gap")} == {0}


def test_unmatched_targets_are_refused(config, tmp_path):
    targets = dataclasses.replace(config.lora, targets="nothing")
    with pytest.raises(CaviaError, match="matches no kernel"):
        train(dataclasses.replace(config, lora=targets), tmp_path)


def generate_sky_samples(sample_indices, *, views, frames, size, seed, split):
    """Cameras that turn at random under a sky whose colour is its direction."""
    rngs = (np.random.default_rng([n, split == "test"]) for n in sample_indices)
    angles = np.stack([rng.uniform(-1, 1, (views, frames, 2)) for rng in rngs])
    angles[:, :, 0] = 0
    poses = np.tile(np.eye(4, dtype=np.float32), (*angles.shape[:3], 1, 1))
    rotations = Rotation.from_euler("yx", angles.reshape(-1, 2)).as_matrix()
    poses[..., :3, :3] = rotations.reshape(*angles.shape[:3], 3, 3)
    y, x = np.meshgrid(*((np.arange(side) + 0.5) / side - 0.5 for side in size), indexing="ij")
    rays = np.einsum("bvfij,hwj->bvfhwi", poses[..., :3, :3], np.dstack([x, y, np.ones(size)]))
    pixels = 127.5 * (1 + rays / np.linalg.norm(rays, axis=-1, keepdims=True))
    intrinsics = np.broadcast_to(np.float32(pinhole(1, 1)), (*angles.shape[:3], 3, 3))
    return {"frames": np.uint8(pixels), "camera_to_world": poses, "intrinsics": intrinsics}


@pytest.mark.slow
def test_one_gpu_recipe_learns_camera_control(tmp_path):
    overrides = {
        "sources": {"sky": 1.0},
        "live_sources": {"sky": LiveSource("static", generate_sky_samples)},
    }
    overrides |= {"batch_size": 8, "accumulation": 1, "views": 1, "frames": 2, "size": (4, 4)}
    overrides |= {"optimizer.learning_rate": 6e-3, "optimizer.warmup_steps": 20, "remat": False}
    overrides |= {"steps": 300, "log_every": 300, "checkpoint_every": 300, "noise.sigma.mean": 2.0}
    base_config = tiny.make_config(overrides | {"switches.plucker": False, "unet.widths": (32,)})
    base = train(base_config, tmp_path / "base", devices=jax.devices()[:1])
    overrides |= {"init_from": str(base.path), "lora.rank": 16}
    recipe = read_config("one_gpu", overrides | {"validation.every": 300, "validation.batches": 8})
    train(recipe, tmp_path / "lora", devices=jax.devices()[:1])

    before, after = tiny.read_metrics(tmp_path / "lora")
    print({name: (before[name], after[name]) for name in ("validation_loss_25", "camera_gap_25")})
    assert before["camera_gap_25"] == 0
    assert after["camera_gap_25"] > 2
    assert after["validation_loss_25"] < before["validation_loss_25"] / 2
