"""A student of a tiny guided teacher, from its config to its samples."""

import itertools
from dataclasses import replace

import jax
import numpy as np
import pytest

from benchmarks import samplers
from cavia_jax import CaviaError, Pipeline
from cavia_jax.data.synthetic.held_out import iterate_test_scenes
from cavia_jax.diffusion.sampling import StudentSampler
from cavia_jax.models.model import Model
from cavia_jax.multiview.distill import Distill
from cavia_jax.multiview.experiment import MultiView
from cavia_jax.training import costs, plan
from cavia_jax.training.config import read_config
from cavia_jax.training.loop import train
from tests.training import tiny

SMALL = {"frames": 2, "size": (8, 8), "steps": 150, "batch_size": 4, "checkpoint_every": 1000}
STUDENT_KEYS = {
    "student.guidance": 3,
    "student.sigmas": (20, 4, 1),
    "optimizer.learning_rate": 1e-3,
}
IMAGE = np.zeros((8, 8, 3), np.uint8)


def make_config(teacher, **keys):
    return read_config(
        "distill_demo", SMALL | STUDENT_KEYS | {"init_from": str(teacher.path)} | keys
    )


@pytest.fixture(scope="module")
def student(pretrained_model, tmp_path_factory):
    return train(
        make_config(pretrained_model), tmp_path_factory.mktemp("student"), devices=jax.devices()[:1]
    )


def test_student_beats_teacher_at_same_sigmas(pretrained_model, student):
    examples = list(itertools.islice(iterate_test_scenes(2, (8, 8)), 4))
    pipelines = (Pipeline.load(model.path) for model in (pretrained_model, student))
    scores = samplers.score_samplers(*pipelines, examples, guidance=3)
    distilled, baseline = scores["student"], scores["Euler at the student's levels"]
    assert (distilled["passes"], baseline["passes"]) == (3, 6)
    assert distilled["psnr"].value > baseline["psnr"].value + 2


@pytest.mark.parametrize("option", [{"steps": 25}, {"guidance": 1}, {"sampler": "fast"}])
def test_student_refuses_other_sampling_options(student, option):
    with pytest.raises(CaviaError, match="distilled for 3 steps"):
        Pipeline.load(student.path)(IMAGE, ["spiral"], **option)


def test_student_records_guidance_without_applying_it(student):
    pipeline = Pipeline.load(student.path)
    result = pipeline(IMAGE, ["spiral"], guidance=3)
    assert (result.record["student_sigmas"], result.record["guidance"]) == ([20, 4, 1], [3, 3])

    config = pipeline.model.config
    ordinary = replace(config, settings=replace(config.settings, student_sigmas=()))
    options = {"sampler": StudentSampler(levels=(20, 4, 1)), "guidance": 1}
    unguided = Pipeline(Model(ordinary), pipeline.params)(IMAGE, ["spiral"], **options)
    np.testing.assert_array_equal(result.frames, unguided.frames)


def test_student_cannot_be_fine_tuned(student, tmp_path):
    with pytest.raises(CaviaError, match="Train its teacher"):
        train(tiny.make_config(init_from=str(student.path)), tmp_path)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"init_from": ""}, "needs a teacher"),
        ({"student.sigmas": (1, 2)}, "strictly decreasing"),
        ({"student.sigmas": (900, 2)}, "teacher's 700"),
        ({"student.sigmas": "many"}, "takes a list such as 40.0,8.0"),
        ({"init_from": "photo", "student.guidance": 1, "size": (16, 16)}, "would save none"),
        ({"init_from": "runs/study/full"}, "Train it first"),
        ({"init_from": "runs/nope"}, "Train it first"),
        ({"student.guidance": (1, 2, 3)}, "guidance must be a number or a list of 2 numbers"),
        ({"sampling.steps": 8}, "not steps"),
        ({"switches.cross_view": False}, "keep its switches"),
    ],
)
def test_invalid_distillation_config_is_refused(pretrained_model, tmp_path, keys, message):
    with pytest.raises(CaviaError, match=message):
        train(make_config(pretrained_model, **keys), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_teacher_flops_have_no_backward_pass(pretrained_model):
    plain = MultiView.open(tiny.make_config(init_from=str(pretrained_model.path), batch_size=4))
    distilled = Distill.open(make_config(pretrained_model))
    flops = [
        costs.count_step_flops(each, plan.get_largest_batch(each)) for each in (plain, distilled)
    ]
    assert flops[1] / flops[0] == pytest.approx((3 + 4 * 2) / 3, rel=0.02)


@pytest.mark.slow
def test_sharded_lora_distillation_matches_one_device(pretrained_model, tmp_path):
    keys = {"steps": 3, "log_every": 1, "lora.rank": 4}
    checked = {"mesh.view": 2, "validation.every": 3, "validation.videos_every": 3}
    train(make_config(pretrained_model, **keys), tmp_path / "one", devices=jax.devices()[:1])
    train(make_config(pretrained_model, **keys | checked), tmp_path / "eight")
    assert tiny.read_losses(tmp_path / "eight") == pytest.approx(
        tiny.read_losses(tmp_path / "one"), rel=1e-3
    )
    first, *_, last = tiny.read_metrics(tmp_path / "eight")
    assert last["validation_loss"] < first["validation_loss"]
