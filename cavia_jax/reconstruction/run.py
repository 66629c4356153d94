"""Runs one reconstruction, from a result's videos to the splat file and the orbit video."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from cavia_jax import runtime
from cavia_jax.cameras import Cameras, stereo
from cavia_jax.errors import CaviaError
from cavia_jax.evaluation import geometry, pixels, poses
from cavia_jax.evaluation.videos import Videos
from cavia_jax.io import media
from cavia_jax.io.outputs import create_output_directory, resolve_path
from cavia_jax.reconstruction import fitting, initialization
from cavia_jax.reconstruction.gaussians import Gaussians, write_ply
from cavia_jax.reconstruction.rasteriser import MIN_ALPHA
from cavia_jax.sampling.result import Result

PLY_FILENAME = "splat.ply"
FORMAT_VERSION = 1
MAX_STEPS = 10**6
MIN_SIDE, MAX_SIDE = 16, 2048
COLMAP_MAX_SIDE = 1024
ELLIPSE_VIEW_COUNT = 16
MIN_ELLIPSE_ASPECT = 0.25  # width / length, so that a straight path also gives an ellipse


@dataclass(frozen=True)
class SplatSettings:
    """The options of `cavia reconstruct`, which are recorded in the output's run.json."""

    steps: int = 500
    size: tuple[int, int] | None = None  # the frames' own by default
    hold_out: int = 0  # one frame in this many is scored but not fitted; 0 fits all
    seed: int = 0

    def __post_init__(self) -> None:
        if not 1 <= self.steps <= MAX_STEPS:
            raise CaviaError(
                f"steps must be from 1 to {MAX_STEPS:,}, not {self.steps}.", hint="Change --steps."
            )
        if self.hold_out < 0 or self.hold_out == 1:
            raise CaviaError(
                f"hold_out must be 2 or more, not {self.hold_out}.", hint="Change --hold-out."
            )
        if self.seed < 0:
            raise CaviaError(f"seed must be 0 or more, not {self.seed}.", hint="Change --seed.")


@dataclass(frozen=True, eq=False)
class Reconstruction:
    """A fitted scene, in the units of the result's cameras and with the first as its origin."""

    scene: Gaussians
    orbit_video: Result  # along the ellipse; its record has the scores

    def save(self, output_directory: str | os.PathLike[str]) -> Path:
        """Writes the orbit video and the splat file to a new `output_directory`, and returns it."""
        with create_output_directory(output_directory) as directory:
            self.orbit_video.save(directory)
            write_ply(directory / PLY_FILENAME, self.scene)
        return resolve_path(output_directory)


def reconstruct(
    videos: Videos,
    settings: SplatSettings = SplatSettings(),
    threads: int = 1,
    progress: Callable[[], object] = lambda: None,
) -> Reconstruction:
    """Fits one static scene to all frames of all views in `videos`.

    Without cameras, COLMAP estimates them on `threads` threads. `progress` is called after each
    step.
    """
    size = settings.size or (videos.frames.shape[2], videos.frames.shape[3])
    if min(size) < MIN_SIDE or max(size) > MAX_SIDE:
        raise CaviaError(
            f"The sides must be from {MIN_SIDE} to {MAX_SIDE} pixels.", hint="Give --size."
        )
    if videos.cameras:
        frames, cameras = _flatten_views(videos)
    else:
        frames, cameras = _estimate_poses(videos, threads)
    if size != frames.shape[1:3]:
        cameras = cameras.cropped(size, frames.shape[2] / frames.shape[1])
        frames = np.array([media.fit_image(Image.fromarray(frame), size) for frame in frames])
    held_out_mask = np.zeros(len(frames), bool)
    if settings.hold_out:
        held_out_mask[settings.hold_out // 2 :: settings.hold_out] = True
    if not poses.has_moved(cameras.positions[~held_out_mask], cameras.camera_to_world).any():
        raise CaviaError("The cameras stay in one place, so the frames do not show depth.")

    runtime.enable_compilation_cache()
    depth = stereo.estimate_typical_depth(frames[~held_out_mask], cameras[~held_out_mask])
    cameras = cameras.scaled(1 / depth)
    training_views = frames[~held_out_mask], cameras[~held_out_mask]
    scene = initialization.init_gaussians(*training_views)
    scene = fitting.fit_gaussians(scene, *training_views, settings.steps, settings.seed, progress)
    visible = scene.logit_opacities > np.log(MIN_ALPHA)
    scene = Gaussians(*(values[visible] for values in scene))

    path = make_ellipse_path(cameras, depth=1)
    rendered, orbit_frames = np.split(
        fitting.render_video(scene, _concatenate_paths([cameras, path]), size), [len(frames)]
    )
    record = {
        "format_version": FORMAT_VERSION,
        **vars(settings),
        "size": size,
        "poses": "given" if videos.cameras else "COLMAP",
        "gaussians": len(scene.centers),
        "typical_depth": depth,
        "fitted": _compute_scores(rendered[~held_out_mask], frames[~held_out_mask]),
        "held_out": _compute_scores(rendered[held_out_mask], frames[held_out_mask])
        if held_out_mask.any()
        else None,
        **runtime.get_provenance(),
    }
    return Reconstruction(
        scene.scaled(depth), Result(orbit_frames[None], [path.scaled(depth)], 8, record)
    )


def _flatten_views(videos: Videos) -> tuple[np.ndarray, Cameras]:
    """Returns the frames [N, H, W, 3] and cameras of all views in `videos`.

    Their shared first frame is included once, so that no copy of it can be held out.
    """
    keep_mask = np.ones(videos.frames.shape[:2], bool)
    keep_mask[1:, 0] = False
    return videos.frames[keep_mask], _concatenate_paths(
        [view.relative() for view in videos.cameras]
    )[keep_mask.ravel()]


def _concatenate_paths(paths: Sequence[Cameras]) -> Cameras:
    intrinsics = np.concatenate([path.intrinsics for path in paths])
    return Cameras(np.concatenate([path.camera_to_world for path in paths]), intrinsics)


def _estimate_poses(videos: Videos, threads: int) -> tuple[np.ndarray, Cameras]:
    """Returns the frames of `videos` that COLMAP registers, and their cameras."""
    frames = np.concatenate(list(videos.frames))
    resized = frames
    if (downscale_factor := max(frames.shape[1:3]) / COLMAP_MAX_SIDE) > 1:
        shape = round(frames.shape[2] / downscale_factor), round(frames.shape[1] / downscale_factor)
        resized = np.array([Image.fromarray(frame).resize(shape) for frame in frames])
    reconstruction = geometry.reconstruct_unposed_video(resized, threads)
    if reconstruction.cameras is None or len(reconstruction.cameras) < min(3, len(frames)):
        raise CaviaError(
            f"The result has no cameras, and COLMAP registered {reconstruction.registered.sum()} "
            f"of its {len(frames)} frames. It needs sharp frames of one static scene, from a "
            "moving camera."
        )
    return frames[reconstruction.registered], reconstruction.cameras.relative()


def _compute_scores(rendered: np.ndarray, frames: np.ndarray) -> dict[str, float]:
    return {
        "frames": len(frames),
        "psnr": float(pixels.compute_psnr(rendered, frames).mean()),
        "ssim": float(pixels.compute_ssim(rendered, frames).mean()),
    }


def make_ellipse_path(cameras: Cameras, depth: float) -> Cameras:
    """Returns an ellipse around `cameras`, in the plane of their greatest variance.

    Its views face the mean of the points that are `depth` in front of the cameras.
    """
    positions, axes = cameras.positions, cameras.camera_to_world[:, :3, :3]
    center = positions.mean(0)
    focus = (positions + depth * axes[..., 2]).mean(0)
    down = axes[..., 1].mean(0)
    covariance = np.cov(positions.T, bias=True)
    # Among directions of negligible variance, prefer the vertical.
    variances, directions = np.linalg.eigh(
        covariance + 1e-3 * covariance.trace() * np.outer(down, down)
    )
    length, width = np.sqrt(2 * np.maximum(variances[[2, 1]], 0))
    angles = np.linspace(0, 2 * np.pi, ELLIPSE_VIEW_COUNT, endpoint=False)[:, None]
    ellipse_positions = center + length * np.cos(angles) * directions[:, 2]
    ellipse_positions += max(width, MIN_ELLIPSE_ASPECT * length) * np.sin(angles) * directions[:, 1]

    # On a long forward path, the mean focus lies on the path, and half the views would face back.
    heading = axes[..., 2].mean(0)
    min_distance = ((focus - ellipse_positions) @ heading).min()
    if np.linalg.norm(heading) > 0.9:
        focus = focus + max(0, depth / 2 - min_distance) * heading
    forward = _normalize_vectors(focus - ellipse_positions)
    right = _normalize_vectors(np.cross(down, forward))
    path_poses = np.tile(np.eye(4), (ELLIPSE_VIEW_COUNT, 1, 1))
    path_poses[:, :3] = np.stack(
        [right, np.cross(forward, right), forward, ellipse_positions], axis=-1
    )
    return Cameras(path_poses, np.median(cameras.intrinsics, axis=0))


def _normalize_vectors(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)
