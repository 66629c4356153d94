"""Measures what the photo model adds to the warp, in held-out rooms and on real images.

python -m benchmarks.photo_quality rooms --size 256
python -m benchmarks.photo_quality motorcycle
python -m benchmarks.photo_quality clips --clips RealEstate10K
"""

import argparse
import dataclasses
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from PIL import Image
from tqdm import tqdm

from cavia_jax import Cameras, Pipeline, read_cameras, runtime
from cavia_jax.cameras import pinhole
from cavia_jax.cameras.warp import warp
from cavia_jax.data.synthetic import rooms
from cavia_jax.evaluation.baselines import render_warp_baseline
from cavia_jax.evaluation.intervals import estimate_mean
from cavia_jax.evaluation.pixels import compute_detail, compute_detail_ratio, compute_psnr
from cavia_jax.io.media import fit_image, read_video

MIN_OCCLUDED_FRACTION = 0.01  # of the pixels; a scene with fewer is uninformative
CAMERA_SCALES = (0.3, 0.6, 1.2)  # a clip's cameras do not give the scene's distance
# Middlebury's calibration of the pair, in the pixels of scikit-image's copy.
FOCAL_LENGTH = 994.978
PRINCIPAL_POINT = (311.193, 254.877)
DISPARITY_OFFSET = 31.086
BASELINE_MM = 193.001


class RenderedRoom(NamedTuple):
    """The ground truth of two views, and the first frame warped into each of their cameras."""

    frames: np.ndarray
    depth: np.ndarray  # of every frame
    cameras: list[Cameras]
    warped: np.ndarray
    visibility_mask: np.ndarray  # the pixels that the first frame shows


def iterate_test_rooms(frames: int, size: tuple[int, int]) -> Iterator[RenderedRoom]:
    """Yields the test rooms whose videos show enough that their first frame does not."""
    for scene_index in itertools.count():
        batch = rooms.generate_samples(
            np.array([scene_index]), views=2, frames=frames, size=size, all_depths=True
        )
        truth, depth, *paths = (
            np.asarray(batch[key])[0]
            for key in ("frames", "depth", "camera_to_world", "intrinsics")
        )
        cameras = list(map(Cameras, *paths))
        warped, visibility_mask = render_warp_baseline(truth[0, 0], cameras, depth[0, 0])
        if 1 - visibility_mask.mean() > MIN_OCCLUDED_FRACTION:
            yield RenderedRoom(truth, depth, cameras, warped, visibility_mask)


def generate_videos(
    pipeline: Pipeline, scenes: list[RenderedRoom], **options: Any
) -> list[np.ndarray]:
    """Returns the frames that `pipeline` generates for each of `scenes`, given its true depth."""
    options |= {"normalize": False, "frames": len(scenes[0].cameras[0])}
    return [
        pipeline(
            scene.frames[0, 0],
            scene.cameras,
            depth=scene.depth[0, 0],
            size=scene.visibility_mask.shape[2:],
            seed=i,
            **options,
        ).frames
        for i, scene in enumerate(tqdm(scenes, "Sampling", unit="scene", disable=None))
    ]


def compute_pooled_psnr(video: np.ndarray, truth: np.ndarray, valid_mask: np.ndarray) -> float:
    """Returns the PSNR of all pixels in `valid_mask` together, so that each has equal weight."""
    return float(compute_psnr(video[valid_mask][None], truth[valid_mask][None]))


def score_rooms(videos: list[np.ndarray], scenes: list[RenderedRoom]) -> dict[str, float]:
    """Scores `videos` against the truth where occluded, and against the warp where visible."""
    pairs = list(zip(videos, scenes, strict=True))
    details = [
        (
            compute_detail(video, ~scene.visibility_mask),
            compute_detail(scene.frames, ~scene.visibility_mask),
        )
        for video, scene in pairs
    ]
    return {
        "unseen_psnr": float(
            np.mean(
                [
                    compute_pooled_psnr(video, scene.frames, ~scene.visibility_mask)
                    for video, scene in pairs
                ]
            )
        ),
        "unseen_detail": float(np.divide(*np.sum(details, axis=0))),
        "seen_psnr_against_warp": min(
            compute_pooled_psnr(video, scene.warped, scene.visibility_mask)
            for video, scene in pairs
        ),
    }


def compute_view_agreement(video: np.ndarray, scene: RenderedRoom) -> float:
    """Returns the PSNR between the views, aligned by true depth, on pixels the photo lacks."""
    first, second = scene.cameras
    relative_poses = np.linalg.inv(first.camera_to_world) @ second.camera_to_world
    image_with_mask = np.concatenate(
        [video[0], ~scene.visibility_mask[0, ..., None]], axis=-1, dtype=np.float32
    )
    reprojected, visible = jax.jit(jax.vmap(warp), compiler_options=runtime.get_compiler_options())(
        image_with_mask,
        scene.depth[0],
        first.intrinsics,
        relative_poses[:, None],
        second.intrinsics[:, None],
    )
    reprojected = np.asarray(reprojected[:, 0])
    overlap_mask = (
        np.asarray(visible[:, 0]) & (reprojected[..., 3] > 0.99) & ~scene.visibility_mask[1]
    )
    if overlap_mask.mean() <= MIN_OCCLUDED_FRACTION:
        return np.nan
    return compute_pooled_psnr(reprojected[..., :3], video[1], overlap_mask)


def measure_rooms(model: str, scene_count: int, frames: int, side: int) -> dict[str, Any]:
    """Scores `model`, its variants and the baselines on rooms of `side` × `side` pixels."""
    pipeline = Pipeline.load(model)
    scenes = list(itertools.islice(iterate_test_rooms(frames, (side, side)), scene_count))
    videos = {
        "first_frame": [
            np.broadcast_to(scene.frames[:, :1], scene.frames.shape) for scene in scenes
        ],
        "filled_warp": [scene.warped for scene in scenes],
        "one_step": generate_videos(pipeline, scenes, steps=1),
        "default": generate_videos(pipeline, scenes),
        "without_cross_view": generate_videos(Pipeline.load(model, cross_view=False), scenes),
    }
    agreements = {
        name: np.array(list(map(compute_view_agreement, samples, scenes)))
        for name, samples in videos.items()
    }
    report: dict[str, Any] = {
        name: score_rooms(samples, scenes) | {"agreement": float(np.nanmean(agreements[name]))}
        for name, samples in videos.items()
    }
    gain = estimate_mean(agreements["default"] - agreements["without_cross_view"])
    occluded_fraction = 1 - np.mean([scene.visibility_mask.mean() for scene in scenes])
    return report | {"cross_view_gain": gain._asdict(), "unseen_share": float(occluded_fraction)}


def _score_with_baselines(result: Any, truth: np.ndarray) -> dict[str, tuple[float, float]]:
    """Returns (PSNR, detail ratio) after the first frame, for `result` and for the baselines."""
    videos = {
        "first_frame": np.broadcast_to(result.image, result.frames.shape),
        "filled_warp": render_warp_baseline(result.image, result.cameras, result.depth)[0],
        "model": result.frames,
    }
    return {
        name: (
            float(compute_psnr(video[0, 1:], truth[1:]).mean()),
            compute_detail_ratio(video[0, 1:], truth[1:]),
        )
        for name, video in videos.items()
    }


def measure_motorcycle(model: str) -> dict[str, Any]:
    """Generates the right image of a stereo pair from the left one, and scores it."""
    from skimage.data import stereo_motorcycle

    left, right, disparity = stereo_motorcycle()
    height, width = disparity.shape
    poses = np.tile(np.eye(4), (14, 1, 1))
    progress = np.linspace(0, 1, 14)
    poses[:, 0, 3] = BASELINE_MM / 1000 * progress
    principal_point = (
        (PRINCIPAL_POINT[0] + DISPARITY_OFFSET * progress) / width,
        PRINCIPAL_POINT[1] / height,
    )
    cameras = Cameras(poses, pinhole(FOCAL_LENGTH / width, FOCAL_LENGTH / height, *principal_point))
    depth = np.where(
        np.isfinite(disparity),
        FOCAL_LENGTH * BASELINE_MM / 1000 / (disparity + DISPARITY_OFFSET),
        np.nan,
    )
    result = Pipeline.load(model)(left, cameras, depth=depth, normalize=False)
    endpoints: dict[str, Any] = {
        "frames": result.frames[:, [0, -1]],
        "cameras": [result.cameras[0][[0, -1]]],
    }
    truth = np.stack(
        [fit_image(Image.fromarray(x), result.frames.shape[2:4]) for x in (left, right)]
    )
    return _score_with_baselines(dataclasses.replace(result, **endpoints), truth)


def measure_clips(model: str, directory: Path) -> dict[str, Any]:
    """Scores `model` without depth on each NAME.txt of cameras and NAME.mp4 in `directory`."""
    pipeline = Pipeline.load(model)
    scores = []
    for file in tqdm(sorted(directory.glob("*.txt")), "Sampling", unit="clip", disable=None):
        cameras = read_cameras(file)[:14]
        size = pipeline.model.config.size_for((1000, round(1000 * cameras.aspect)))
        frames = itertools.islice(read_video(file.with_suffix(".mp4")), len(cameras))
        truth = np.stack([fit_image(frame, size, cameras.aspect) for _, frame in frames])
        scale_scores = [
            _score_with_baselines(pipeline(truth[0], cameras, scale=scale), truth)
            for scale in CAMERA_SCALES
        ]
        scores.append(
            {name: max(entry[name] for entry in scale_scores) for name in scale_scores[0]}
        )
    return {name: np.mean([entry[name] for entry in scores], axis=0).tolist() for name in scores[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("check", choices=["rooms", "motorcycle", "clips"])
    add("--model", default="photo", help="default: %(default)s")
    add("--scenes", type=int, default=32, help="rooms; default: %(default)s")
    add("--size", type=int, default=256, help="of the rooms' frames; default: %(default)s")
    add("--clips", type=Path, metavar="DIR", help="RealEstate10K camera files and their videos")
    args = parser.parse_args()
    if args.check == "clips" and not args.clips:
        parser.error("clips needs --clips")
    checks = {
        "rooms": lambda: measure_rooms(args.model, args.scenes, 14, args.size),
        "motorcycle": lambda: measure_motorcycle(args.model),
        "clips": lambda: measure_clips(args.model, args.clips),
    }
    print(json.dumps(checks[args.check]() | runtime.get_provenance(), indent=1))


if __name__ == "__main__":
    main()
