"""Measures how much a keyframe model gains over a cross-fade, on held-out synthetic scenes.

python -m benchmarks.keyframes_quality
"""

import argparse
import itertools
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from einops import rearrange
from PIL import Image
from scipy.ndimage import gaussian_filter
from tqdm import tqdm

from cavia_jax import CaviaError
from cavia_jax.data import synthetic
from cavia_jax.data.synthetic.render import render_shape_ids
from cavia_jax.evaluation.intervals import estimate_mean
from cavia_jax.evaluation.pixels import compute_detail_ratio, compute_psnr, compute_ssim
from cavia_jax.keyframes.model_config import KEYFRAME_SPACING, count_frames
from cavia_jax.keyframes.pipeline import Interpolator
from cavia_jax.keyframes.synthetic import VIDEO_FRAME_COUNT, get_video_cameras

WINDING_PROBABILITIES = {"steady": 0.0, "mixed": 0.5, "winding": 1.0}
BLUR_SIGMAS = (0.0, 0.4, 0.5, 0.6, 0.8, 1.0, 1.3, 1.6, 2.0, 3.0)  # in pixels
SHEET_SCENE_COUNT = 6
SHEET_FRAME_STRIDE = 4
SHEET_ZOOM = 3
LABELS = {"fade": "Cross-fade", "blurred": "Cross-fade, best blur", "model": "The model"}


def iterate_test_videos(
    keyframes: int, size: tuple[int, int], winding_probability: float
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields each test video through `keyframes` photos, and the mask of its shapes' pixels.

    Videos from a stationary camera are skipped, since there is nothing to interpolate.
    """
    frame_indices = (
        np.linspace(0, VIDEO_FRAME_COUNT - 1, count_frames(keyframes)).round().astype(int)
    )
    for scene_index in itertools.count():
        path = get_video_cameras(scene_index, frame_indices, 0, "test", size, winding_probability)
        if max(np.ptp(np.asarray(matrices), axis=0).max() for matrices in path) > 1e-4:
            view = synthetic.get_scene(scene_index, moving=False), *path, size
            yield (
                np.asarray(synthetic.render_scene(*view)),
                np.asarray(render_shape_ids(*view)) >= 0,
            )


def cross_fade(videos: np.ndarray) -> np.ndarray:
    """Interpolates linearly between the keyframes of `videos` [scene, F, H, W, 3]."""
    gap, frame_index = np.divmod(np.arange(videos.shape[1]), KEYFRAME_SPACING)
    weight = (frame_index / KEYFRAME_SPACING).astype(np.float32)[:, None, None, None]
    before, after = (np.minimum(KEYFRAME_SPACING * n, videos.shape[1] - 1) for n in (gap, gap + 1))
    return (1 - weight) * videos[:, before] + weight * videos[:, after]


def apply_best_blur(fade: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Blurs each frame index of `fade` by the sigma with the highest mean PSNR against `truth`."""
    blurred = np.stack([gaussian_filter(fade, blur, axes=(2, 3)) for blur in BLUR_SIGMAS])
    best_indices = compute_psnr(blurred, truth).mean(axis=1).argmax(axis=0)
    return np.stack(
        [blurred[blur, :, frame_index] for frame_index, blur in enumerate(best_indices)], axis=1
    )


def score_interpolator(
    interpolator: Interpolator, scenes: int, keyframes: int, paths: str, **options: Any
) -> tuple[dict[str, Any], Image.Image]:
    """Returns the scores of the generated frames of `scenes` videos, and a contact sheet."""
    test_videos = iterate_test_videos(
        keyframes, interpolator.model.config.settings.size, WINDING_PROBABILITIES[paths]
    )
    truth, shape_mask = map(np.stack, zip(*itertools.islice(test_videos, scenes), strict=True))
    results = [
        interpolator(video[::KEYFRAME_SPACING], seed=seed, **options)
        for seed, video in enumerate(tqdm(truth, "Sampling", unit="scene"))
    ]
    fade = cross_fade(truth)
    generated_mask = np.arange(truth.shape[1]) % KEYFRAME_SPACING > 0
    videos = {
        "fade": fade,
        "blurred": apply_best_blur(fade, truth),
        "model": np.concatenate([result.frames for result in results]),
    }
    # The floor's patterns are the same in all scenes and can be memorised; the shapes cannot.
    metrics = {
        "PSNR": lambda video: compute_psnr(video, truth),
        "PSNR, shapes only": lambda video: compute_psnr(video, truth, shape_mask),
        "Detail": lambda video: np.array(
            [list(map(compute_detail_ratio, *x)) for x in zip(video, truth, strict=True)]
        ),
        "SSIM": lambda video: compute_ssim(video, truth),
    }
    scores = {}
    for title, function in metrics.items():
        frame_scores = {name: function(video)[:, generated_mask] for name, video in videos.items()}
        frame_scores |= {
            f"model - {name}": frame_scores["model"] - frame_scores[name]
            for name in ("fade", "blurred")
        }
        scores[title] = {
            name: estimate_mean(values)._asdict() for name, values in frame_scores.items()
        }
    report = {"scores": scores, "scenes": scenes, "keyframes": keyframes, "paths": paths}
    record_keys = ("model", "steps", "guidance", "size", "dtype", "device", "versions")
    report |= {key: results[0].record[key] for key in record_keys}
    return report, make_contact_sheet(truth, fade, videos["model"])


def make_contact_sheet(*rows: np.ndarray) -> Image.Image:
    """Tiles the first scenes, with a strip from each of `rows` [scene, F, H, W, 3]."""
    frames = np.rint(np.stack(rows)[:, :SHEET_SCENE_COUNT, ::SHEET_FRAME_STRIDE]).astype(np.uint8)
    strips = rearrange(frames, "row scene frame h w c -> scene (row h) (frame w) c")
    padding = [(0, len(strips) % 2), (2, 2), (2, 2), (0, 0)]
    strips = np.pad(strips, padding, constant_values=255)
    sheet = rearrange(strips, "(down across) h w c -> (down h) (across w) c", across=2)
    return Image.fromarray(sheet.repeat(SHEET_ZOOM, axis=0).repeat(SHEET_ZOOM, axis=1))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="demo", help="a model directory or a training workdir; default: demo")
    add("--scenes", type=int, default=128, help="default: %(default)s")
    add("--keyframes", type=int, choices=[2, 3, 5], default=2, help="along one path; default: 2")
    add(
        "--paths",
        choices=list(WINDING_PROBABILITIES),
        default="steady",
        help="default: %(default)s",
    )
    add("--steps", type=int, help="default: the model's")
    add("--guidance", type=float, help="default: the model's")
    add("--json", type=Path, metavar="FILE", help="write the scores here")
    add("--picture", type=Path, metavar="FILE.png", help="truth, cross-fade and model, in rows")
    args = parser.parse_args(argv)
    if args.scenes < 2:
        parser.error("--scenes must be 2 or more, for an interval")
    for file in filter(None, (args.json, args.picture)):
        file.parent.mkdir(parents=True, exist_ok=True)

    try:
        scenes = args.scenes, args.keyframes, args.paths
        options = {"steps": args.steps, "guidance": args.guidance}
        report, sheet = score_interpolator(Interpolator.load(args.model), *scenes, **options)
    except CaviaError as error:
        sys.exit(error.format_with_hint())
    print(f"Generated frames of {args.scenes} unseen scenes, with 95% intervals")
    for title, scores in report["scores"].items():
        print(title)
        for name, score in scores.items():
            low, high = score["interval"]
            print(f"  {LABELS.get(name, name):24}{score['value']:8.3f}  ({low:.3f} to {high:.3f})")
    if args.json:
        args.json.write_text(json.dumps(report, indent=2) + "\n")
    if args.picture:
        sheet.save(args.picture, "PNG", optimize=True)


if __name__ == "__main__":
    main()
