"""Geometric measurements of one result. Each `measure_*` function returns named arrays."""

import itertools

import numpy as np
from PIL import Image

from cavia_jax.cameras import Cameras, epipolar, sfm
from cavia_jax.evaluation import pairs, poses
from cavia_jax.evaluation.matchers import Matcher, match_sift
from cavia_jax.evaluation.videos import Videos
from cavia_jax.io.media import fit_image

SFM_ATTEMPT_COUNT = 5
FEATURE_IMAGE_SIZE = 256  # the longer side up to which frames are upscaled for SIFT
MAX_UPSCALE_FACTOR = 4

Measures = dict[str, np.ndarray]


def measure_camera_errors(
    frames: np.ndarray, cameras: Cameras, free_focal: bool = False, threads: int = 1
) -> Measures:
    """Estimates the poses of `frames` [F, H, W, 3], and compares them with `cameras`.

    With `free_focal`, COLMAP estimates the focal length too.

    Returns:
        "rotation" and "translation" errors [F - 1] in degrees, and "failed", which is true if any
            frame has no pose.
    """
    frames = _upscale_small_frames(frames)
    true_poses = cameras.camera_to_world
    if not poses.has_moved(cameras.positions - cameras.positions[0], true_poses).any():
        estimated = _estimate_rotation_path(frames, cameras)
    else:
        intrinsics = None if free_focal else cameras.intrinsics
        reconstruction = sfm.estimate_cameras(
            frames,
            intrinsics,
            free_focal=free_focal,
            attempt_count=SFM_ATTEMPT_COUNT,
            threads=threads,
        )
        estimated = np.full_like(true_poses, np.nan)
        if reconstruction.cameras:
            estimated[reconstruction.registered] = reconstruction.cameras.camera_to_world
    rotation, translation = poses.compute_pose_errors(estimated, true_poses)
    return {"failed": np.isnan(estimated).any(), "rotation": rotation, "translation": translation}


def measure_view_agreement(videos: Videos, match: Matcher) -> Measures:
    """Matches simultaneous frames of `videos` with `match`, and compares them with the cameras.

    Returns:
        "rotation" and "translation" errors in degrees, and "precision" and "matching_score" in
            percent. Each has one value per pair of views and frame after the first.
    """
    paths = [view.relative() for view in videos.cameras]
    all_poses = np.concatenate([path.camera_to_world for path in paths])
    rows = []
    for first_view, second_view in itertools.combinations(range(len(paths)), 2):
        for frame_index in range(1, videos.frames.shape[1]):
            true_poses = np.stack(
                [paths[view].camera_to_world[frame_index] for view in (first_view, second_view)]
            )
            intrinsics = np.stack(
                [paths[view].intrinsics[frame_index] for view in (first_view, second_view)]
            )
            frames = _upscale_small_frames(videos.frames[[first_view, second_view], frame_index])
            intrinsics = epipolar.to_pixel_intrinsics(intrinsics, frames.shape[1:3])
            baseline = true_poses[1, :3, 3] - true_poses[0, :3, 3]
            if rotation_only := not poses.has_moved(baseline, all_poses):
                true_poses[:, :3, 3] = 0
            points, keypoint_count = match(*frames)
            estimated = np.stack(
                [np.eye(4), pairs.estimate_relative_pose(points, intrinsics, rotation_only)]
            )
            (rotation,), (translation,) = poses.compute_pose_errors(estimated, true_poses)
            correct = 100 * pairs.count_correct_matches(points, true_poses, intrinsics)
            percentages = correct / max(points.shape[1], 1), correct / max(keypoint_count, 1)
            rows.append([rotation, translation, *percentages])
    names = ("rotation", "translation", "precision", "matching_score")
    return dict(zip(names, np.transpose(rows), strict=True))


def measure_photo_registration(videos: Videos, threads: int = 1) -> Measures:
    """Returns which keyframes of `videos` COLMAP registers, "alone" and "with_frames"."""
    photos = list(videos.keyframes)
    alone = reconstruct_unposed_video(videos.frames[0, photos], threads, sequential=False)
    with_frames = reconstruct_unposed_video(videos.frames[0], threads).registered[photos]
    # A single registered photo has not been related to any other.
    return {"alone": alone.registered, "with_frames": with_frames & (with_frames.sum() > 1)}


def reconstruct_unposed_video(
    frames: np.ndarray, threads: int, sequential: bool = True
) -> sfm.SparseReconstruction:
    """Runs COLMAP on `frames` [F, H, W, 3], with a separate focal length for each.

    Keyframes may come from different cameras, and the frames between them zoom. With `sequential`,
    the frames are matched as a video.
    """
    return sfm.estimate_cameras(
        _upscale_small_frames(frames),
        free_focal=True,
        one_camera=False,
        sequential=sequential,
        attempt_count=SFM_ATTEMPT_COUNT,
        threads=threads,
    )


def _upscale_small_frames(frames: np.ndarray) -> np.ndarray:
    """Upscales small `frames`, since SIFT skips the finest scales, where their features are."""
    height, width = frames.shape[1:3]
    factor = min(FEATURE_IMAGE_SIZE // max(height, width), MAX_UPSCALE_FACTOR)
    if factor < 2:
        return frames
    size = factor * height, factor * width
    return np.array([fit_image(Image.fromarray(frame), size) for frame in frames])


def _estimate_rotation_path(frames: np.ndarray, cameras: Cameras) -> np.ndarray:
    """Returns poses [F, 4, 4] for `frames`, by chaining the rotations between neighbours.

    COLMAP needs parallax, and fails on a pure rotation. `cameras` provides the intrinsics.
    """
    intrinsics = epipolar.to_pixel_intrinsics(cameras.intrinsics, frames.shape[1:3])
    path = [np.eye(4)]
    for index in range(len(frames) - 1):
        points, _ = match_sift(frames[index], frames[index + 1])
        path.append(
            path[-1] @ pairs.estimate_relative_pose(points, intrinsics[index : index + 2], True)
        )
    return np.stack(path)
