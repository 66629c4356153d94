"""Runs that list several shapes."""

import logging
import math
import re
from collections import Counter

import jax
import numpy as np
import pytest

from cavia_jax.data.builder import BuildSettings, build_store
from cavia_jax.data.latents import compute_encoder_fingerprint
from cavia_jax.data.mixture import make_stream_schedule
from cavia_jax.errors import CaviaError, MissingInputsError
from cavia_jax.multiview.experiment import MultiView
from cavia_jax.training import hardware, loop, plan, validation
from cavia_jax.training.config import read_config
from cavia_jax.training.workdir import check_workdir
from tests.data.footage import make_indexed_clip, make_scenes
from tests.data.test_mixture import write_random_model
from tests.training import tiny

SHAPES = {
    "wide": {"weight": 3, "size": (8, 16)},
    "tall": {"weight": 1, "size": (16, 8), "views": 3, "frames": 3, "sources": ("rooms",)},
}
# By (V, F, H, W). Half of the wide steps read the monocular source.
FRACTIONS = {(2, 2, 8, 16): 0.375, (1, 2, 8, 16): 0.375, (3, 3, 16, 8): 0.25}


@pytest.fixture(scope="module")
def make_experiment(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data")
    for name, kind, size in (("rooms", "static", (16, 16)), ("videos", "monocular", (8, 16))):
        clips = (make_indexed_clip(9, kind, seed=seed) for seed in range(3))
        build_store(make_scenes(*clips), directory / name, BuildSettings(size, test_fraction=0))
    defaults = {"data_dir": str(directory), "sources": {"rooms": 1, "videos": 1}, "shapes": SHAPES}
    return lambda **keys: MultiView(tiny.make_config(defaults | keys))


def draw_batches(experiment, steps):
    streams = experiment.streams("train")
    schedule = make_stream_schedule(streams)
    return [streams[i].get_batch(np.array([n])) for i, n in (schedule[step] for step in steps)]


def get_planned_fractions(experiment):
    return {b["frames"].shape[1:5]: share for share, b in experiment.planned_batches(1)[0]}


def test_steps_and_plan_follow_shape_weights(make_experiment):
    experiment = make_experiment()
    counts = Counter(batch["frames"].shape[1:5] for batch in draw_batches(experiment, range(40)))
    assert {axes: count / 40 for axes, count in counts.items()} == FRACTIONS
    planned = get_planned_fractions(experiment)
    assert {axes: share for axes, share in planned.items() if share} == FRACTIONS
    assert list(planned)[-1] == max(FRACTIONS, key=math.prod)


def test_batches_depend_only_on_seed_and_step(make_experiment):
    def draw_poses(steps, **keys):
        return [b["camera_to_world"].tolist() for b in draw_batches(make_experiment(**keys), steps)]

    expected = draw_poses(range(8))[4:]
    assert draw_poses(range(4, 8), shapes=dict(reversed(SHAPES.items()))) == expected
    assert draw_poses(range(4, 8), seed=1) != expected


def test_shapes_draw_different_samples(make_experiment):
    experiment = make_experiment(sources={"rooms": 1}, shapes={"a": {}, "b": {}})
    first, second = (s.get_batch(np.arange(4))["frames"] for s in experiment.streams("train"))
    assert not np.array_equal(first, second)


def test_unusable_stores_are_reported_once_with_their_shapes(make_experiment):
    shapes = {"tall": {"size": (16, 8)}, "long": {"frames": 6}}
    experiment = make_experiment(sources={"absent": 1, "rooms": 1, "videos": 1}, shapes=shapes)
    with pytest.raises(MissingInputsError) as raised:
        experiment.streams("train")
    absent, short, small = map(str, raised.value.errors)
    assert re.match(r"shapes.long, shapes.tall: .*absent", absent)
    assert re.match(r"shapes.long: No clip in .*rooms", short)
    assert re.match(r"shapes.tall: .*videos holds frames of 8x16, too small for 16x8", small)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"a": {"views": 0}}, "shapes.a.views must be from 1"),
        ({"a": {"weight": -1}}, "shapes.a.weight must be from 0"),
        ({"a": {"weight": 0}}, "a positive weight"),
        ({"a": {"height": 8}}, "height"),
        ({"a": {"sources": ("rooms", "typo")}}, "shapes.a.sources must name"),
        ({"a": {"sources": ()}}, "shapes.a.sources must name"),
        ({"a": {"sources": ("rooms",)}}, "videos, which none"),
        ({"a": {}, "b": {"size": (8, 9)}}, "8×9 does not fit"),
    ],
)
def test_invalid_shape_is_rejected(make_experiment, shapes, message):
    with pytest.raises(CaviaError, match=message):
        make_experiment(shapes=shapes).get_weight_shapes()


@pytest.mark.slow
def test_cached_latents_serve_only_their_own_size(tmp_path, caplog):
    model = write_random_model(tmp_path / "model", 0)
    settings = BuildSettings((16, 16), test_fraction=0, latents=model.path)
    store = build_store(make_scenes(make_indexed_clip(5)), tmp_path / "set", settings)
    assert store.encoder == compute_encoder_fingerprint(model)
    shapes = {"full": {"size": (16, 16)}, "half": {"size": (8, 16)}}
    config = tiny.make_config(data_dir=str(tmp_path), sources={"set": 1}, shapes=shapes)
    full, half = (s.get_batch(np.arange(1)) for s in MultiView(config, model).streams("train"))
    assert full["latent_mean"].shape[3:5] == (8, 8)
    assert "latent_mean" not in half
    assert half["frames"].shape[2:5] == (2, 8, 16)
    assert "samples of 8x16 are encoded anew" in caplog.text


def test_most_frequent_shape_is_sampling_default(make_experiment):
    wide = make_experiment().model.config.settings
    tall = make_experiment(shapes=SHAPES | {"wide": {"weight": 0.5}}).model.config.settings
    assert [(wide.frames, wide.size), (tall.frames, tall.size)] == [(2, (8, 16)), (3, (16, 8))]


def test_kernel_and_gradient_checks_cover_every_shape(make_experiment):
    experiment = make_experiment()
    wide = make_experiment(shapes={}, size=(8, 16))
    tall = make_experiment(shapes={}, size=(16, 8), views=3, frames=3)
    assert experiment.attention_shapes() == wide.attention_shapes() | tall.attention_shapes()
    narrow_axes = get_planned_fractions(experiment.narrow().scale_width(2))
    assert set(narrow_axes) == {(1, 2, 8, 16), (2, 2, 8, 16), (1, 3, 8, 16), (3, 3, 8, 16)}


def test_validation_covers_rare_shape(make_experiment):
    streams = make_experiment(shapes=SHAPES | {"wide": {"weight": 99}}).streams("train")
    entries = validation._schedule_loss_batches(streams, 2)
    assert [streams[index].shape_name for index, _ in entries] == ["wide", "wide", "tall"]


def test_plan_and_trainer_choose_same_mesh_for_all_shapes(make_experiment):
    # The largest shape has the fewest views, and the widths of 12 and 8 latents share a factor 4.
    shapes = {"large": {"views": 1, "size": (64, 24)}, "small": {"views": 2, "size": (8, 16)}}
    experiment = make_experiment(sources={"synthetic-static": 1}, shapes=shapes, batch_size=1)
    mesh = loop._make_training_mesh(experiment, experiment.streams("train"), jax.devices())
    planned_mesh = plan.make_plan(experiment.config, hardware.CHIPS["t4"], 8, 1, 0.3).mesh
    assert planned_mesh == dict(mesh.shape) == {"data": 1, "fsdp": 1, "view": 2, "spatial": 4}


def test_high_resolution_recipe_runs_without_portrait_clips():
    config = read_config("high_resolution", {"shapes.portrait.weight": "0"})
    [data] = config.data_by_shape.values()
    assert (data.size, data.sources) == ((576, 1024), {"landscape": 0.75, "portrait": 0})


@pytest.mark.slow
def test_run_compiles_each_shape_once_and_refuses_other_shapes(make_experiment, tmp_path, caplog):
    keys = {"sources": {"rooms": 1}, "batch_size": 1, "unet.widths": (8,)}
    keys |= {"validation.every": 4, "validation.batches": 1, "validation.videos_every": 4}
    experiment = make_experiment(**keys)
    with caplog.at_level(logging.INFO, "cavia_jax"):
        model = loop.train(experiment.config, tmp_path, devices=jax.devices()[:1])
    assert caplog.text.count("Compiling the step") == 2
    assert np.isfinite(tiny.read_losses(tmp_path)).sum() == 4
    assert {"validation_loss", "true_motion"} <= tiny.read_metrics(tmp_path)[-1].keys()
    assert model.config.settings.size == (8, 16)
    check_workdir(tmp_path, experiment)
    with pytest.raises(CaviaError, match=r"shapes\.wide\.weight=3, not 1"):
        check_workdir(tmp_path, make_experiment(**keys, shapes=SHAPES | {"wide": {}}))
