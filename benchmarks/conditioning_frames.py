"""Measures what given frames gain, and how long videos behave.

python -m benchmarks.conditioning_frames small    # trains two small models, or resumes them
python -m benchmarks.conditioning_frames clips --clips RealEstate10K
python -m benchmarks.conditioning_frames long --frames 300
"""

import argparse
import dataclasses
import itertools
import resource
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.ndimage import median_filter

from cavia_jax import Pipeline, configure_process
from cavia_jax.cameras import read_cameras
from cavia_jax.data.synthetic import render_scene
from cavia_jax.data.synthetic.held_out import RenderedScene, iterate_test_scenes
from cavia_jax.evaluation.intervals import estimate_mean
from cavia_jax.evaluation.pixels import compute_detail_ratio, compute_psnr
from cavia_jax.io.media import fit_image
from cavia_jax.io.video_reader import read_video
from cavia_jax.models.model import Model
from cavia_jax.training.config import read_config
from cavia_jax.training.loop import train

SCENE_COUNT = 64
SMALL_KEYS = {"frames": 5}  # besides those of `ablation_small`
SCORED_FRAMES = np.s_[1, 2:4]  # view 1, at the frames that no row gives
GIVEN_KEYS = {
    "nothing": [],
    "view 0": [(0, frame) for frame in range(1, 5)],
    "last frames": [(0, 4), (1, 4)],
    "first two frames": [(0, 1), (1, 1)],
}
CLIP_KEYFRAMES = (0, 7, 13)
CLIP_SIZE = (128, 224)


def format_mean(values: Any) -> str:
    """Returns the mean of `values` over their first axis, with its 95% interval."""
    estimate = estimate_mean(np.asarray(values))
    bounds = " to ".join(f"{bound:.2f}" for bound in estimate.interval or ())
    return f"{estimate.value:.2f} ({bounds})"


def print_scores(name: str, videos: Sequence[np.ndarray], truths: Sequence[np.ndarray]) -> None:
    """Prints the PSNR and the detail of `videos` against `truths`."""
    psnr = [compute_psnr(*pair).mean() for pair in zip(videos, truths, strict=True)]
    detail = np.mean(list(map(compute_detail_ratio, videos, truths)))
    print(f"{name}: {format_mean(psnr)} dB, detail {detail:.2f}", flush=True)


def with_replacement(pipeline: Pipeline) -> Pipeline:
    """Returns `pipeline` with the switch on and zero weights, which only holds given frames."""
    config = pipeline.model.config
    switches = dataclasses.replace(config.switches, conditioning_frames=True)
    config = dataclasses.replace(config, switches=switches)
    kernel = jnp.zeros(Model.get_param_shapes(config)["unet"]["conv_given"]["kernel"].shape)
    unet = pipeline.params["unet"] | {"conv_given": {"kernel": kernel}}
    return Pipeline(Model(config), {"unet": unet})


@jax.jit
def locate_ball(scene: Any, poses: Any, intrinsics: Any, frames: Any) -> jax.Array:
    """Returns the floor position [N, 2] at which the ball best explains each of `frames`."""
    axis = jnp.linspace(-2.4, 2.4, 25)
    positions = jnp.stack(jnp.meshgrid(axis, axis), -1).reshape(-1, 1, 2)

    def compute_errors(position: jax.Array) -> jax.Array:
        still = scene._replace(position=position, slide=0 * position)
        rendered = render_scene(still, poses, intrinsics, frames.shape[1:3])
        return jnp.square(1.0 * rendered - frames).sum((1, 2, 3))

    return positions[jax.lax.map(compute_errors, positions).argmin(0), 0]


def measure_continuation(pipeline: Pipeline, example: RenderedScene, seed: int) -> np.ndarray:
    """Returns each view's cosine between the ball's moves in window 1 and in windows 2 and 3."""
    result = pipeline(
        example.frames[0, 0], example.cameras, frames=11, window=5, seed=seed, normalize=False
    )
    cosines = []
    for frames, path in zip(result.frames, result.cameras, strict=True):
        arrays = path.camera_to_world, path.intrinsics, frames
        middle, end = np.asarray(locate_ball(example.scene, *(x[[4, 10]] for x in arrays)))
        cosines.append(
            middle @ (end - middle) / (np.hypot(*middle) * np.hypot(*end - middle) + 1e-6)
        )
    return np.array(cosines)


def measure_small_models(args: argparse.Namespace) -> None:
    """Trains `ablation_small` with and without the switch, and scores both on unseen scenes."""
    pipelines = {}
    for name in ("switch", "plain"):
        overrides = SMALL_KEYS | {"switches.conditioning_frames": name == "switch"}
        model = train(read_config("ablation_small", overrides), args.work / name, progress=True)
        pipelines[name] = Pipeline.load(model.path)
    examples = list(itertools.islice(iterate_test_scenes(5, (16, 16), True), SCENE_COUNT))
    truths = [example.frames[SCORED_FRAMES] for example in examples]
    print_scores("first frame", [example.frames[1, [0, 0]] for example in examples], truths)
    rows = {"switch": pipelines["switch"], "replacement": with_replacement(pipelines["plain"])}
    for (name, pipeline), (given, keys) in itertools.product(rows.items(), GIVEN_KEYS.items()):
        videos = [
            pipeline(
                example.frames[0, 0],
                example.cameras,
                conditioning_frames={key: example.frames[key] for key in keys},
                seed=seed,
                normalize=False,
            ).frames[SCORED_FRAMES]
            for seed, example in enumerate(examples)
        ]
        print_scores(f"{name}, given {given}", videos, truths)
    for name, pipeline in pipelines.items():
        cosines = np.array([measure_continuation(pipeline, x, i) for i, x in enumerate(examples)])
        means = ", ".join(map(format_mean, cosines.T))
        print(f"{name}, three windows: cosines {means}; {(cosines > 0).all(1).mean():.0%} both > 0")


def measure_clips(args: argparse.Namespace) -> None:
    """Scores the photo model between `CLIP_KEYFRAMES` of each NAME.txt and NAME.mp4."""
    pipeline = Pipeline.load("photo")
    between = np.setdiff1d(np.arange(14), CLIP_KEYFRAMES)
    nearest = np.take(CLIP_KEYFRAMES, np.abs(between[:, None] - CLIP_KEYFRAMES).argmin(1))
    truths, videos = [], []
    for file in sorted(args.clips.glob("*.txt")):
        cameras = read_cameras(file)[:14]
        frames = itertools.islice(read_video(file.with_suffix(".mp4")), 14)
        truth = np.stack([fit_image(frame, CLIP_SIZE, cameras.aspect) for _, frame in frames])
        given = {(0, index): truth[index] for index in CLIP_KEYFRAMES[1:]}
        videos.append(pipeline(truth[0], cameras, conditioning_frames=given, size=CLIP_SIZE).frames)
        truths.append(truth)
    expected = [truth[between] for truth in truths]
    print_scores("nearest given photo", [truth[nearest] for truth in truths], expected)
    print_scores("photo model", [video[0, between] for video in videos], expected)


def measure_long_video(args: argparse.Namespace) -> None:
    """Prints the time, peak memory and largest jump of a video of the README's photo."""
    pipeline = Pipeline.load("photo")
    pipeline("docs/coffee.jpg", "orbit-left", frames=15, size=args.size)  # compiles
    start, start_cpu = time.perf_counter(), time.process_time()
    result = pipeline("docs/coffee.jpg", "orbit-left", frames=args.frames, size=args.size)
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - start_cpu
    peak_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    changes = np.array(
        [np.abs(1.0 * a - b).mean() for a, b in itertools.pairwise(result.frames[0])]
    )
    jump = (changes / median_filter(changes, 15)).max()
    print(
        f"{args.frames} frames: {seconds:.0f} s, {cpu_seconds:.0f} s of CPU, "
        f"{peak_bytes / 1e9:.2f} GB at the peak, with {result.frames.nbytes / 1e9:.2f} of frames; "
        f"the largest change is {jump:.2f} times the median of the 15 around it"
    )


def main() -> None:
    checks = {"small": measure_small_models, "clips": measure_clips, "long": measure_long_video}
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("check", choices=checks)
    add("--work", type=Path, default=Path("runs/conditioning_frames"), help="for small")
    add("--clips", type=Path, default=Path(), help="camera files and their videos, for clips")
    add("--frames", type=int, default=300, help="for long")
    add("--size", type=int, nargs=2, help="height and width, for long")
    args = parser.parse_args()
    configure_process()
    checks[args.check](args)


if __name__ == "__main__":
    main()
