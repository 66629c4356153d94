"""The programs in examples/, and the seams that they use."""

import dataclasses
import runpy

import jax
import numpy as np
import pytest
from PIL import Image

from cavia_jax import Cancelled, CaviaError, Pipeline, Result, Sampler
from cavia_jax.cameras.warp import warp
from cavia_jax.data.clip import LiveSource
from cavia_jax.multiview.experiment import MultiView
from cavia_jax.sharding import MeshConfig, make_mesh
from cavia_jax.training import workdir
from cavia_jax.training.config import read_config
from cavia_jax.training.loop import train
from cavia_jax.weights.folder import write_model
from tests.conftest import ROOT
from tests.training import tiny

EXAMPLES = ROOT / "examples"
SHORT = {"steps": 3, "log_every": 1, "batch_size": 2, "frames": 2, "size": (8, 8)}


def read_example_config(name, **keys):
    return read_config(str(EXAMPLES / f"{name}.py"), SHORT | keys)


def train_on_one_device(config, workdir):
    return train(config, workdir, devices=jax.devices()[:1])


def test_custom_loss_is_logged_validated_and_fixed_on_resume(tmp_path):
    keys = {"gamma": "0.5", "validation.every": 3, "validation.sigmas": (0.01, 0.1)}
    train_on_one_device(read_example_config("min_snr", **keys), tmp_path)
    row = tiny.read_metrics(tmp_path)[-1]
    assert 0 < row["loss"] < 0.4 * row["stock_loss"]
    # An untrained network's stock loss is near 1 at low noise, and this is 0.5 / (1 + SNR) of it.
    assert row["validation_loss_0.01"] == pytest.approx(0.5 / 10_001, rel=0.2)
    assert row["validation_loss_0.1"] == pytest.approx(0.5 / 101, rel=0.2)

    with pytest.raises(CaviaError, match=r"experiment=MinSnr, not cavia_jax\.MultiView"):
        train_on_one_device(read_config("smoke", SHORT | {"steps": 6}), tmp_path)
    with pytest.raises(CaviaError, match=r"gamma=0\.5, not 5"):
        train_on_one_device(read_example_config("min_snr", steps=6), tmp_path)


def test_live_source_trains_with_correct_cameras(tmp_path):
    config = read_example_config("live_source", size=(8, 32))
    train_on_one_device(config, tmp_path)
    assert len(tiny.read_losses(tmp_path)) == 3
    batch = MultiView(config).streams("train")[0].get_batch(np.arange(1))
    frames, poses, intrinsics = (
        batch[key][0, 0] for key in ("frames", "camera_to_world", "intrinsics")
    )
    warped, visibility_mask = jax.jit(warp)(
        frames[0] * 1.0, np.full((8, 32), 3.0), intrinsics[0], poses, intrinsics
    )
    assert (
        np.abs(warped - frames)[visibility_mask].mean()
        < 1
        < np.abs(1.0 * frames[0] - frames).mean() / 5
    )


def test_live_source_with_wrong_shape_is_named():
    source = LiveSource(
        "static", lambda indices, **_: {"frames": np.zeros((len(indices), 8, 8, 3))}
    )
    config = dataclasses.replace(
        read_example_config("live_source"), live_sources={"posters": source}
    )
    with pytest.raises(CaviaError, match=r"posters must give 'frames' as \(2, 2, 2, 8, 8, 3\)"):
        MultiView(config).streams("train")[0].get_batch(np.arange(2))


def test_last_frame_reaches_network(tmp_path):
    train_on_one_device(
        read_example_config("last_frame", **{"sampling.steps": 2, "sampling.guidance": (1.0, 1.0)}),
        tmp_path / "run",
    )
    generate = runpy.run_path(str(EXAMPLES / "last_frame.py"))["generate"]
    for colour in ("black", "white"):
        Image.new("RGB", (8, 8), colour).save(tmp_path / f"{colour}.png")
        generate(
            tmp_path / "run", tmp_path / "black.png", tmp_path / f"{colour}.png", tmp_path / colour
        )
    assert (Result.load(tmp_path / "black").frames != Result.load(tmp_path / "white").frames).any()

    assert np.load(tmp_path / "white/inputs.npz")["last_frame"].min() == 1

    pipeline, image = Pipeline.load(tmp_path / "run"), tmp_path / "black.png"
    with pytest.raises(CaviaError, match=r"takes the inputs \['last_frame'\]"):
        pipeline(image)
    with pytest.raises(CaviaError, match=r"\[1, 2, 8, 8, 3\], not \[8, 8, 3\]"):
        pipeline(image, inputs={"last_frame": np.zeros((8, 8, 3))})


def test_loss_can_read_frozen_teacher(tmp_path):
    config = read_example_config("min_snr")
    teacher = tiny.write_random_model(tmp_path, config.model(None))

    class Student(MultiView):
        def teachers(self):
            return {"teacher": teacher}

        def loss(self, weights, example):
            student_kernel, teacher_kernel = (
                w["unet"]["conv_out"]["kernel"] for w in (weights, weights["teacher"])
            )
            return ((student_kernel - teacher_kernel) ** 2).sum(), {}

    student, mesh = Student(config), make_mesh(MeshConfig(), jax.devices()[:1])
    frozen = student.load_frozen_params(mesh)
    zeros = jax.tree.map(np.zeros_like, frozen["teacher"])
    assert student.get_weight_shapes()[0].keys() == {"unet"}
    _, grads = jax.jit(student.train_step.compute_gradients)(zeros, None, frozen)
    expected = -2 * tiny.read_tensors(teacher)["unet/conv_out/kernel"]
    np.testing.assert_allclose(grads["unet"]["conv_out"]["kernel"], expected)


def test_changed_teacher_is_refused_on_resume(tmp_path):
    config = read_example_config("min_snr")
    first = tiny.write_random_model(tmp_path / "first", config.model(None))
    negated = ((name, -value) for name, value in tiny.read_tensors(first).items())
    teachers = [first, first, write_model(tmp_path / "second", first.config, negated, {})]

    class Student(MultiView):
        def teachers(self):
            return {"teacher": teachers.pop(0)}

    workdir.write_run_record(tmp_path, workdir.describe_run(Student(config)))
    (tmp_path / "checkpoints/2").mkdir(parents=True)
    workdir.check_workdir(tmp_path, Student(config))
    with pytest.raises(CaviaError, match="other weights than teacher has now"):
        workdir.check_workdir(tmp_path, Student(config))


class Halving(Sampler):
    def sigmas(self, steps, highest, lowest):
        return 8 / 2 ** np.arange(steps)


def test_custom_sampler_and_callback_are_used(tmp_path):
    pipeline = Pipeline.load(
        tiny.write_random_model(tmp_path, read_example_config("min_snr").model(None)).path
    )
    image, steps, options = np.zeros((8, 8), np.uint8), [], {"steps": 3, "guidance": 1}
    result = pipeline(image, sampler=Halving(), callback=steps.append, **options)
    assert [(step.done, step.total) for step in steps] == [(1, 3), (2, 3), (3, 3)]
    np.testing.assert_array_equal(steps[-1].frames(), result.frames)
    assert (steps[0].frames() != result.frames).any()
    assert (pipeline(image, **options).frames != result.frames).any()
    assert result.record["sampler"].startswith("Halving(")

    with pytest.raises(Cancelled, match="after 2 of 3"):
        pipeline(image, callback=lambda step: step.done == 2 and step.cancel(), **options)

    class Rising(Sampler):
        def sigmas(self, steps, *_):
            return 1.0 + np.arange(steps)

    with pytest.raises(CaviaError, match="strictly decreasing values"):
        pipeline(image, sampler=Rising())
