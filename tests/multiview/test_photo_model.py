"""The shipped photo model."""

import itertools

import numpy as np
import pytest
from PIL import Image
from skimage import data

from benchmarks import photo_quality as quality
from cavia_jax import Pipeline, Result
from cavia_jax.cli import main
from cavia_jax.evaluation.baselines import render_warp_baseline
from cavia_jax.evaluation.pixels import compute_detail
from cavia_jax.training.config import read_config
from cavia_jax.weights.finding import open_model


def test_shipped_model_is_small_and_matches_its_config():
    shipped, recipe = open_model("photo"), read_config("photo")
    assert (shipped.config, shipped.origin) == (recipe.model(None), {"step": recipe.steps})
    assert sum(file.stat().st_size for file in shipped.path.iterdir()) < 8 * 2**20


def test_generate_keeps_visible_pixels_and_inpaints_rest(tmp_path, capsys):
    Image.fromarray(data.coffee()).save(tmp_path / "coffee.png")
    arguments = "--camera pan-right --frames 2 --size 64x96 --out"
    main(["generate", str(tmp_path / "coffee.png"), *arguments.split(), str(tmp_path / "out")])
    assert "For true parallax, add --depth" in capsys.readouterr().out
    result = Result.load(tmp_path / "out")
    assert result.record["model"]["path"] == "photo"

    warped, visibility_mask = render_warp_baseline(
        np.asarray(Image.open(tmp_path / "out/input.png")), result.cameras
    )
    change = np.abs(result.frames.astype(int) - warped)
    assert 0.5 < visibility_mask[0, 1].mean() < 0.8
    assert change[visibility_mask].max() <= 1
    assert 2 < change[~visibility_mask].mean() < 20
    assert compute_detail(result.frames, ~visibility_mask) > 1.3 * compute_detail(
        warped, ~visibility_mask
    )


@pytest.mark.slow
def test_model_beats_push_pull_fill_on_test_rooms():
    scenes, pipeline = (
        list(itertools.islice(quality.iterate_test_rooms(4, (80, 80)), 32)),
        Pipeline.load(),
    )
    fill, estimate, sample = (
        quality.score_rooms(videos, scenes)
        for videos in (
            [scene.warped for scene in scenes],
            quality.generate_videos(pipeline, scenes, steps=1),
            quality.generate_videos(pipeline, scenes),
        )
    )
    print(fill, estimate, sample)
    assert estimate["unseen_psnr"] > fill["unseen_psnr"] + 0.2
    assert sample["unseen_psnr"] > fill["unseen_psnr"] + 0.3
    assert fill["unseen_detail"] < 0.4 < 0.6 < sample["unseen_detail"] < 1.3


@pytest.mark.slow
def test_model_predicts_right_stereo_image_from_left():
    scores = quality.measure_motorcycle("photo")
    assert scores["model"][0] > 20 > scores["first_frame"][0] + 6
