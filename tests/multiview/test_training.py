"""The real UNet through the real trainer, from weights that are not zero."""

import dataclasses
import json
import re
import shutil

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from cavia_jax import sharding
from cavia_jax.cli import main
from cavia_jax.data.builder import BuildSettings, build_store
from cavia_jax.data.streams import open_streams
from cavia_jax.errors import CaviaError
from cavia_jax.models.config import AutoencoderConfig, ModelConfig
from cavia_jax.multiview.experiment import MultiView
from cavia_jax.training import plan
from cavia_jax.training.loop import train
from cavia_jax.weights.finding import CheckpointModel, open_model
from tests.data.footage import make_indexed_clip, make_scenes
from tests.training import tiny


@pytest.fixture(scope="module")
def config(pretrained_model):
    return tiny.make_config(init_from=str(pretrained_model.path))


@pytest.fixture(scope="module")
def one_device(config, tmp_path_factory):
    return train(config, tmp_path_factory.mktemp("one"), devices=jax.devices()[:1])


@pytest.fixture
def at_step_2(one_device, tmp_path):
    workdir = shutil.copytree(one_device.path.parent, tmp_path / "run")
    for directory in ("model", "checkpoints/4"):
        shutil.rmtree(workdir / directory)
    return workdir


def assert_same_run(model, reference, initial_model):
    losses = [tiny.read_losses(directory.path.parent) for directory in (model, reference)]
    np.testing.assert_allclose(*losses, rtol=1e-5)
    actual, expected, initial = (
        np.concatenate([value.ravel() for _, value in sorted(tiny.read_tensors(directory).items())])
        for directory in (model, reference, initial_model)
    )
    assert np.linalg.norm(actual - expected) < 1e-3 * np.linalg.norm(expected - initial)


def test_training_updates_every_pretrained_tensor(one_device, pretrained_model, config):
    before, after = tiny.read_tensors(pretrained_model), tiny.read_tensors(one_device)
    for name, value in before.items():
        # Adam moves a weight by about the learning rate in a step, at most.
        assert 0 < np.abs(after[name] - value).max() < 4 * config.optimizer.learning_rate, name


def test_four_devices_match_one_device(config, one_device, pretrained_model, tmp_path):
    assert_same_run(
        train(config, tmp_path, devices=jax.devices()[:4]), one_device, pretrained_model
    )


def test_resumed_run_equals_uninterrupted_run(config, one_device, at_step_2):
    resumed = train(config, at_step_2, devices=jax.devices()[:1])
    np.testing.assert_equal(tiny.read_tensors(resumed), tiny.read_tensors(one_device))
    assert tiny.read_losses(at_step_2) == tiny.read_losses(one_device.path.parent)


def test_resume_with_view_sharding_accumulation_and_remat_matches(
    config, one_device, pretrained_model, at_step_2
):
    mesh = sharding.MeshConfig(fsdp=2, view=2)
    other = dataclasses.replace(config, mesh=mesh, accumulation=2, remat=True)
    assert_same_run(train(other, at_step_2), one_device, pretrained_model)


def test_unfinished_run_loads_sharded_like_its_model(one_device, tmp_path):
    workdir = shutil.copytree(one_device.path.parent, tmp_path / "run")
    shutil.rmtree(workdir / "model")
    run, mesh = open_model(workdir), sharding.make_mesh(sharding.MeshConfig())
    assert isinstance(run, CheckpointModel)
    actual, expected = run.load("bfloat16", mesh), one_device.load("bfloat16", mesh)
    jax.tree.map(lambda *pair: np.testing.assert_array_equal(*pair, strict=True), actual, expected)
    for params in (actual, expected):
        total_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(params))
        assert sharding.count_bytes_per_device(params) < total_bytes / 6


def test_checkpoint_is_exported_and_starts_a_run(one_device, at_step_2, tmp_path):
    checkpoint = one_device.path.parent / "checkpoints/2"
    expected = flatten_dict(open_model(at_step_2).load("float32"), sep="/")
    name = "unet/conv_in/kernel"
    assert not np.array_equal(expected[name], one_device.open_tensors().read(name))

    main(["export", str(checkpoint), "--format=hub", f"--out={tmp_path / 'hub'}"])
    np.testing.assert_equal(
        tiny.read_tensors(open_model(tmp_path / "hub")), jax.device_get(expected)
    )
    experiment = MultiView.open(tiny.make_config(init_from=str(checkpoint)))
    initial = experiment.init_trainable_params(sharding.make_mesh(sharding.MeshConfig()))
    np.testing.assert_equal(*jax.device_get((flatten_dict(initial, sep="/"), expected)))
    assert experiment.config.init_from == str(checkpoint)


@pytest.mark.parametrize("name", ["checkpoints/3", "checkpoints"])
def test_missing_checkpoint_lists_steps(one_device, name):
    with pytest.raises(CaviaError, match="these steps: 2, 4"):
        open_model(one_device.path.parent / name)


@pytest.mark.slow
def test_evaluated_checkpoints_give_step_curve(one_device, tmp_path):
    scenes = make_scenes(make_indexed_clip(5), split="test")
    scenes += make_scenes(make_indexed_clip(5), split="train", prefix="seen")
    build_store(scenes, tmp_path / "set", BuildSettings((8, 8)))
    models = [str(one_device.path), str(one_device.path.parent / "checkpoints/2")]
    options = f"--frames=2 --data={tmp_path}/set --weights={tmp_path} --out={tmp_path}/report.json"
    main(["evaluate", "--model", *models, *options.split()])

    report = json.loads((tmp_path / "report.json").read_text())
    (curve,), (final_row, early_row) = report["step_curves"], report["rows"][:2]
    assert curve["steps"] == [2, 4]
    assert curve["scores"]["psnr"] == [early_row["psnr"], final_row["psnr"]]
    assert early_row["psnr"] != final_row["psnr"]
    assert (tmp_path / "report.steps.png").read_bytes().startswith(b"\x89PNG")


def test_changed_init_from_is_refused(config, one_device, at_step_2):
    with pytest.raises(CaviaError, match="started from another model"):
        train(dataclasses.replace(config, init_from=str(one_device.path.parent)), at_step_2)


@pytest.mark.slow
def test_initial_weights_are_sharded_and_mesh_independent():
    meshes = (sharding.make_mesh(sharding.MeshConfig(), jax.devices()[:n]) for n in (1, 8))
    one, eight = map(MultiView(tiny.make_config()).init_trainable_params, meshes)
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, atol=1e-6), one, eight)
    assert sharding.count_bytes_per_device(eight) < sharding.count_bytes_per_device(one) / 6


def test_new_pose_vector_layers_start_at_zero(pretrained_model):
    config = tiny.make_config({"switches.pose_vector": True}, init_from=str(pretrained_model.path))
    params = MultiView.open(config).init_trainable_params(sharding.make_mesh(config.mesh))
    actual, pretrained_tensors = flatten_dict(params, sep="/"), tiny.read_tensors(pretrained_model)
    assert actual.keys() > pretrained_tensors.keys()
    for name, value in actual.items():
        assert name in pretrained_tensors or "/pose" in name
        np.testing.assert_array_equal(value, pretrained_tensors.get(name, 0))


def test_collectives_move_only_weights(config):
    # No weight has an axis of 7 or of a multiple of it, so any array that has is an activation.
    experiment = MultiView.open(dataclasses.replace(config, batch_size=8 * 7, remat=True))
    mesh = sharding.make_mesh(config.mesh)
    with jax.set_mesh(mesh):
        step = plan.trace_step(experiment, mesh).lower().compile()
    total_bytes = sum(
        x.size * x.dtype.itemsize for x in jax.tree.leaves(experiment.get_state_shapes(mesh))
    )
    assert total_bytes / 8 < step.memory_analysis().alias_size_in_bytes < total_bytes / 7

    kinds = "all-gather|all-to-all|all-reduce|collective-permute"
    results = re.findall(rf"= (.*?) (?:{kinds})(?:-start)?\(", step.as_text())
    shapes = {shape for result in results for shape in re.findall(r"f32\[([\d,]+)\]", result)}
    assert "64,3,3,64" in shapes
    assert not [shape for shape in shapes if any(int(n) % 7 == 0 for n in shape.split(","))]


def test_cached_latents_in_bfloat16_match_frames_in_float32(tmp_path):
    codec = AutoencoderConfig((32,), layers_per_block=0)
    config = tiny.make_config({"unet.widths": (8,)}, size=(4, 4), steps=1, batch_size=2)
    model = config.model(ModelConfig(config.unet, autoencoder=codec, clip=None))
    initial_model = tiny.write_random_model(tmp_path / "start", model)
    settings = BuildSettings((4, 4), test_fraction=0, latents=initial_model.path)
    build_store(
        make_scenes(make_indexed_clip(6), make_indexed_clip(6, seed=1)), tmp_path / "set", settings
    )
    keys = {"init_from": str(initial_model.path), "data_dir": str(tmp_path), "sources": {"set": 1}}
    config = dataclasses.replace(config, dtype="bfloat16", **keys)
    assert MultiView.open(config).streams("train")[0].latents
    trained = train(config, tmp_path / "run", devices=jax.devices()[:1])

    plain = MultiView.open(dataclasses.replace(config, dtype="float32"))
    frames = jax.device_put(open_streams(config.data)[0].get_batch(np.arange(2)))
    keys = jax.random.split(jax.random.fold_in(jax.random.key(config.seed), 0), 2)
    loss = jax.jit(lambda weights: plain.loss(weights, plain.prepare(weights, frames, keys))[0])
    (actual,), expected = (
        tiny.read_losses(tmp_path / "run"),
        float(loss(initial_model.load("float32"))),
    )
    assert 0 < abs(actual / expected - 1) < 0.01  # other samples or noise move it by tenths
    before, after = (
        tiny.read_tensors(directory)["unet/conv_in/kernel"]
        for directory in (initial_model, trained)
    )
    assert 0 < np.abs(after - before).max() < 1e-3  # a step too small for bfloat16 weights
