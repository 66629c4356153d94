"""Measures how well a model follows cameras in held-out synthetic scenes.

python -m benchmarks.demo_quality
"""

import argparse
import itertools
import json
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np
from einops import rearrange
from PIL import Image
from tqdm import tqdm

from cavia_jax import CaviaError, Pipeline
from cavia_jax.data.synthetic.held_out import iterate_test_scenes
from cavia_jax.diffusion.sampling import SAMPLERS
from cavia_jax.evaluation import pixels

SHEET_SCENE_COUNT = 4
SHEET_FRAME_COUNT = 5
PREDICTION_LABELS = {
    "model": "The model",
    "first_frame": "The first frame repeated",
    "other_cameras": "The model, another scene's cameras",
}


def compute_mean_psnr(prediction: np.ndarray, truth: np.ndarray, valid_mask: np.ndarray) -> float:
    """Returns the mean PSNR in dB within `valid_mask`, over the frames where that is not empty."""
    return float(np.nanmean(pixels.compute_psnr(prediction, truth, valid_mask)))


def score_pipeline(
    pipeline: Pipeline, scenes: int, **options: Any
) -> tuple[dict[str, Any], Image.Image]:
    """Samples `scenes` test scenes with `options`. Returns the scores and a contact sheet."""
    settings = pipeline.model.config.settings
    examples = list(itertools.islice(iterate_test_scenes(settings.frames, settings.size), scenes))
    truth = np.stack([example.frames for example in examples])
    samples, mismatched_samples = np.empty_like(truth), np.empty_like(truth)
    for i, example in enumerate(tqdm(examples, "Sampling", unit="scene")):
        for videos, cameras in (
            (samples, example.cameras),
            (mismatched_samples, examples[i - 1].cameras),
        ):
            result = pipeline(example.frames[0, 0], cameras, seed=i, normalize=False, **options)
            videos[i] = result.frames
    predictions = {
        "model": samples,
        "first_frame": np.broadcast_to(truth[:, :, :1], truth.shape),
        "other_cameras": mismatched_samples,
    }

    # The floor's patterns are the same in all scenes and can be memorised; the shapes cannot.
    shape_mask = np.stack([example.shape_mask for example in examples])
    regions = {"all_pixels": np.ones_like(shape_mask), "shapes_only": shape_mask}
    psnr = {
        region: {
            name: compute_mean_psnr(videos[:, :, 1:], truth[:, :, 1:], valid_mask[:, :, 1:])
            for name, videos in predictions.items()
        }
        for region, valid_mask in regions.items()
    }
    record_keys = ("model", "sampler", "steps", "guidance", "frames", "size", "dtype", "device")
    detail = {
        name: pixels.compute_detail_ratio(videos[:, :, 1:], truth[:, :, 1:])
        for name, videos in predictions.items()
    }
    report = {"psnr": psnr, "detail": detail, "scenes": scenes}
    report |= {key: result.record[key] for key in record_keys}
    return report | {"jax": jax.__version__}, make_contact_sheet(truth, samples)


def make_contact_sheet(truth: np.ndarray, samples: np.ndarray) -> Image.Image:
    """Tiles frames of `truth` above those of `samples`. Both are uint8 [scene, V, F, H, W, 3]."""
    frame_indices = np.linspace(0, truth.shape[2] - 1, SHEET_FRAME_COUNT).round().astype(int)
    pairs = np.stack([truth, samples])[:, :SHEET_SCENE_COUNT, :, frame_indices]
    strips = rearrange(pairs, "row scene view frame h w c -> scene view (row h) (frame w) c")
    strips = np.pad(strips, [(0, 0), (0, 0), (3, 3), (3, 3), (0, 0)], constant_values=255)
    sheet = rearrange(strips, "scene view h w c -> (scene h) (view w) c")
    return Image.fromarray(sheet.repeat(2, axis=0).repeat(2, axis=1))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="demo", help="a model directory or a training workdir; default: demo")
    add("--sampler", choices=list(SAMPLERS), default="default")
    add("--steps", type=int, help="default: the model's")
    add("--guidance", type=float, nargs="+", metavar="SCALE", help="default: the model's")
    add("--scenes", type=int, default=32, help="default: %(default)s")
    add("--json", type=Path, metavar="FILE", help="write the scores here")
    add("--picture", type=Path, metavar="FILE.png", help="write truth above samples here")
    args = parser.parse_args(argv)
    if args.scenes < 2:
        parser.error("--scenes must be 2 or more, so that there is another scene's cameras")
    for file in filter(None, (args.json, args.picture)):
        file.parent.mkdir(parents=True, exist_ok=True)

    options = {"sampler": args.sampler, "steps": args.steps, "guidance": args.guidance}
    try:
        report, sheet = score_pipeline(Pipeline.load(args.model), args.scenes, **options)
    except CaviaError as error:
        sys.exit(error.format_with_hint())
    print(f"PSNR in dB on {args.scenes} unseen scenes, frames 1-{report['frames'] - 1}")
    print(f"{'':36}{'all pixels':>12}{'shapes only':>13}{'detail':>8}")
    for name, label in PREDICTION_LABELS.items():
        all_pixels_psnr, shapes_psnr = (scores[name] for scores in report["psnr"].values())
        print(f"{label:36}{all_pixels_psnr:12.2f}{shapes_psnr:13.2f}{report['detail'][name]:8.2f}")
    if args.json:
        args.json.write_text(json.dumps(report, indent=2) + "\n")
    if args.picture:
        sheet.save(args.picture, "PNG")


if __name__ == "__main__":
    main()
