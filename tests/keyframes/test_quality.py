"""The model that ships, and the benchmark that scores it."""

import json

import numpy as np
import pytest
from PIL import Image

from benchmarks import keyframes_quality as quality
from cavia_jax.cli import main
from cavia_jax.keyframes.model import KeyframeFolder
from cavia_jax.sampling.result import Result
from cavia_jax.training.config import read_config
from cavia_jax.weights.finding import open_model


def test_shipped_model_is_small_and_matches_its_config():
    config, shipped = read_config("keyframes_demo"), open_model("demo", KeyframeFolder)
    assert (shipped.config, shipped.origin["step"]) == (config.model(None), config.steps)
    assert sum(file.stat().st_size for file in shipped.path.iterdir()) < 8 * 2**20


def test_cross_fade_is_exact_for_linear_change():
    levels = np.interp(np.arange(33), [0, 16, 32], [0, 160, 32]).astype(np.uint8)
    videos = np.broadcast_to(levels[:, None, None, None], (2, 33, 4, 4, 3))
    np.testing.assert_array_equal(quality.cross_fade(videos), videos)


def test_default_model_beats_cross_fade(tmp_path, capsys):
    true_frames, _ = next(quality.iterate_test_videos(2, (32, 32), 0.0))
    for name, frame in (("a.png", true_frames[0]), ("b.png", true_frames[-1])):
        Image.fromarray(frame).save(tmp_path / name)
    main(
        [
            "interpolate",
            f"{tmp_path}/a.png",
            f"{tmp_path}/b.png",
            "--model=demo",
            f"--out={tmp_path}/out",
        ]
    )
    assert "knows nothing of photos" in capsys.readouterr().out
    videos = Result.load(tmp_path / "out").frames, quality.cross_fade(true_frames[None])
    model, fade = (quality.compute_psnr(video[0], true_frames)[1:-1].mean() for video in videos)
    assert model > fade + 2


@pytest.mark.slow
def test_model_gains_2_db_on_test_scenes(tmp_path):
    quality.main(["--scenes=24", f"--json={tmp_path}/a.json", f"--picture={tmp_path}/a.png"])
    scores = json.loads((tmp_path / "a.json").read_text())["scores"]["PSNR"]
    assert scores["blurred"]["value"] > scores["fade"]["value"]
    assert scores["model - blurred"]["interval"][0] > 2
    assert Image.open(tmp_path / "a.png").size == (984, 900)
