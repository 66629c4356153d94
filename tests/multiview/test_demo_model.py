"""The shipped model, judged against the ray tracer in scenes that it has not seen."""

import numpy as np
import pytest

from benchmarks.demo_quality import compute_mean_psnr, score_pipeline
from cavia_jax import Pipeline
from cavia_jax.cameras.presets import MOVES
from cavia_jax.cameras.resolve import resolve_cameras
from cavia_jax.multiview import demo

MARGIN_DB = 1.0  # dB by which the right path's truth must beat a wrong path's
OPPOSITES = {
    f"{name}-{direction}": f"{name}-{opposite}"
    for name, move in MOVES.items()
    for direction, opposite in zip(move.directions, move.directions[::-1], strict=True)
}


@pytest.fixture(scope="module")
def pipeline():
    return Pipeline.load("demo")


def assert_follows_paths(pipeline, scene, wrong_paths, **options):
    """Generates a view per key: each must be more like its own truth than its wrong paths'."""
    settings = pipeline.model.config.settings

    def compute_path_psnr(video, path):
        cameras = resolve_cameras([path], settings.frames, settings.size)
        true_frames = demo.render_ground_truth(scene, cameras, settings.size)[0, 1:]
        return compute_mean_psnr(video[1:], true_frames, np.ones(true_frames.shape[:-1], bool))

    result = pipeline(demo.scene_image(scene, settings.size), list(wrong_paths), **options)
    margins = {
        f"{path} over {wrong}": round(
            compute_path_psnr(video, path) - compute_path_psnr(video, wrong), 2
        )
        for video, path in zip(result.frames, wrong_paths, strict=True)
        for wrong in wrong_paths[path]
    }
    assert min(margins.values()) >= MARGIN_DB, margins


def list_wrong_paths(*paths):
    return {path: [OPPOSITES[path], "static"] for path in paths}


def test_each_of_four_views_follows_its_path(pipeline):
    views = list_wrong_paths("pan-left", "truck-right", "dolly-in", "orbit-left")
    assert_follows_paths(pipeline, 0, views, sampler="fast", steps=5, guidance=1)


@pytest.mark.slow
def test_default_sampler_follows_four_paths(pipeline):
    views = list_wrong_paths("orbit-left", "orbit-right", "arc-up", "dolly-out")
    assert_follows_paths(pipeline, 1, views)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, move in MOVES.items() if move.directions])
def test_each_preset_moves_in_its_direction(pipeline, name):
    views = list_wrong_paths(*(f"{name}-{direction}" for direction in MOVES[name].directions))
    assert_follows_paths(pipeline, 2 + list(MOVES).index(name), views)


@pytest.mark.slow
def test_static_and_chained_paths_are_followed(pipeline):
    views = {
        "static": list(OPPOSITES),
        "orbit-left:15,dolly-in:0.7": ["orbit-left:15", "dolly-in:0.7,orbit-left:15"],
    }
    assert_follows_paths(pipeline, 2, views)


@pytest.mark.slow
def test_model_beats_both_baselines_by_4_db(pipeline):
    scores = score_pipeline(pipeline, scenes=8)[0]["psnr"]["all_pixels"]
    assert scores["model"] >= 4 + max(scores["first_frame"], scores["other_cameras"])
