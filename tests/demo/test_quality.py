import itertools
import json
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from PIL import Image

from benchmarks import demo_quality
from cavia_jax import Pipeline
from cavia_jax.multiview import demo


def test_masked_psnr_matches_opencv():
    actual, true_frames = np.random.default_rng(0).integers(
        256, size=(2, 3, 8, 8, 3), dtype=np.uint8
    )
    valid_mask = np.zeros((3, 8, 8), bool)
    valid_mask[0], valid_mask[1, :2] = True, True  # the third frame shows no shape
    expected = np.mean(
        [cv2.PSNR(actual[0], true_frames[0]), cv2.PSNR(actual[1, :2], true_frames[1, :2])]
    )
    assert demo_quality.compute_mean_psnr(actual, true_frames, valid_mask) == pytest.approx(
        expected, abs=1e-4
    )


def test_no_test_scene_has_static_view():
    for example in itertools.islice(demo_quality.iterate_test_scenes(3, (16, 16)), 40):
        for view in example.cameras:
            assert np.ptp(view.camera_to_world, axis=0).any() or np.ptp(view.intrinsics, 0).any()


def test_oracle_scores_well_only_with_true_cameras(toy_model):
    first_frames = [demo.scene_image(index, (16, 16)).astype(int) for index in range(8)]
    toy = Pipeline.load(toy_model)

    class Oracle:
        model = toy.model

        def __call__(self, image, cameras, **options):
            result = toy(image, cameras, **options)
            scene = np.argmin([np.abs(first - image).sum() for first in first_frames])
            frames = demo.render_ground_truth(int(scene), result.cameras, (16, 16))
            return SimpleNamespace(frames=frames, record=result.record)

    for scores in demo_quality.score_pipeline(Oracle(), 3)[0]["psnr"].values():
        assert scores["model"] > 45
        assert max(scores["first_frame"], scores["other_cameras"]) < 25


def test_benchmark_prints_and_writes_scores(toy_model, tmp_path, capsys):
    report, image_file = tmp_path / "new" / "scores.json", tmp_path / "samples.png"
    files = ["--json", str(report), "--picture", str(image_file)]
    demo_quality.main(["--model", toy_model, "--scenes", "2", *files])
    score = json.loads(report.read_text())["psnr"]["shapes_only"]["model"]
    assert f"{score:.2f}" in capsys.readouterr().out
    with Image.open(image_file) as opened:
        assert opened.width > opened.height
