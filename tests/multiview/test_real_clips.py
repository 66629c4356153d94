"""The main job on real input: build RealEstate10K clips, train on them, generate."""

import json

import numpy as np
import pytest
from PIL import Image

from cavia_jax import Cameras, Pipeline
from cavia_jax.data.streams import open_streams
from cavia_jax.evaluation.pixels import compute_detail_ratio
from cavia_jax.training.config import read_config
from tests.commands import run_cavia

SMALL = {
    "sources": "re10k",
    "frames": "8",
    "size": "32",
    "steps": "1000",
    "batch_size": "4",
    "unet.widths": "(64,)",
    "unet.heads": "(2,)",
    "unet.attention": "(False,)",
    "unet.layers_per_block": "0",
    "optimizer.learning_rate": "6e-3",
    "optimizer.warmup_steps": "20",
    "optimizer.ema_decay": "0.98",
}


def compute_video_psnr(videos, true_frames):
    return -10 * np.log10(np.mean((videos[:, 1:] / 255 - true_frames[:, 1:] / 255) ** 2))


@pytest.mark.slow
def test_small_model_learns_real_clips(samples, tmp_path):
    run_cavia(
        "data", "build", "re10k", samples / "re10k", "--out", tmp_path / "re10k", "--size", 32
    )
    keys = SMALL | {"data_dir": str(tmp_path)}
    flags = [f"--config.{key}={value}" for key, value in keys.items()]
    run_cavia("train", "--config=demo", "--workdir", tmp_path / "run", *flags)

    pipeline = Pipeline.load(tmp_path / "run")
    # Each clip once.
    batch = open_streams(read_config("demo", keys).data)[0].get_batch(np.arange(7))
    scores = []
    for true_frames, poses, intrinsics in zip(
        batch["frames"], batch["camera_to_world"], batch["intrinsics"], strict=True
    ):
        result = pipeline(true_frames[0, 0], list(map(Cameras, poses, intrinsics)))
        scores.append(
            [
                compute_video_psnr(result.frames, true_frames),
                compute_video_psnr(true_frames[:, [0] * 8], true_frames),
            ]
        )
    model, repeated = np.mean(scores, axis=0)
    print(f"model {model:.1f} dB, first frame repeated {repeated:.1f} dB")
    assert model > repeated + 4  # docs/measurements/quality.md has a gain of 6.6 dB

    photo = samples / "landmark/sacre_coeur/03903474_1471484089.jpg"
    cameras = [f"--camera={file}" for file in sorted((samples / "re10k").glob("*.txt"))[:2]]
    output_directory = tmp_path / "out"
    run_cavia("generate", photo, "--model", tmp_path / "run", *cameras, "--out", output_directory)
    assert {"view_0.mp4", "view_1.mp4", "grid.gif", "run.json"} <= {
        f.name for f in output_directory.iterdir()
    }
    frames = json.loads((output_directory / "transforms.json").read_text())["frames"]
    assert [Image.open(output_directory / frame["file_path"]).size for frame in frames] == [
        (32, 32)
    ] * 16


@pytest.mark.slow
def test_photo_model_interpolates_unposed_photos(samples):
    directory = samples / "colmap/sceaux_txt/images"
    photos = [directory / f"100_710{index}.JPG" for index in (2, 3, 4)]
    result = Pipeline.load("photo").interpolate(photos, frames=8, size=(96, 128))
    assert (result.frames.shape[1], result.keyframes) == (9, (0, 4, 8))
    assert result.record["scene_scale"]["evidence"] == "sparse points"
    frames = result.frames[0]
    cross_fades = np.uint8(frames[[0, 4]] / 2 + frames[[4, 8]] / 2)
    assert compute_detail_ratio(frames[[2, 6]], frames[::4]) > 0.82
    assert compute_detail_ratio(cross_fades, frames[::4]) < 0.82
