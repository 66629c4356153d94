"""Reads one result's frames and cameras, from any layout that `layouts` recognises."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from cavia_jax.cameras import Cameras
from cavia_jax.cameras.files import read_views
from cavia_jax.cameras.files.text import NotCameraFileError
from cavia_jax.data.clip import View
from cavia_jax.data.frames import fit_frame
from cavia_jax.data.readers import colmap, nerfstudio
from cavia_jax.errors import CaviaError
from cavia_jax.evaluation import layouts, pixels
from cavia_jax.io import media
from cavia_jax.io.json_files import read_json
from cavia_jax.sampling.result import Result

MAX_FRAMES = 512  # of one view
MAX_PIXELS = 2**29  # of one view
SCENE_UNITS_KEY = "scene_units"  # in a reference's run.json: whether its cameras have them
SAME_IMAGE_MIN_PSNR = 25  # dB
ASPECT_TOLERANCE = 0.03  # real lenses have pixels that are not quite square


@dataclass(frozen=True, eq=False)
class Videos:
    """Like a `Result`, but other models' videos and references may come without cameras."""

    frames: np.ndarray  # uint8 [V, F, H, W, 3]
    cameras: Sequence[Cameras] = ()
    keyframes: Sequence[int] = ()

    @property
    def generated_indices(self) -> np.ndarray:
        """The indices of the frames that were not given to the model."""
        return np.setdiff1d(np.arange(self.frames.shape[1]), self.keyframes or [0])

    def compute_digest(self) -> str:
        """Returns a hash of the frames, cameras and keyframes."""
        digest = hashlib.sha256(repr((self.frames.shape, list(self.keyframes))).encode())
        matrices = (x for view in self.cameras for x in (view.camera_to_world, view.intrinsics))
        for array in (self.frames, *matrices):
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()[:24]


def read_videos(path: Path, fit: str | None = None) -> Videos:
    """Reads the result at `path`.

    If the frames' aspect ratio differs from the cameras', `fit` says how the frames were resized:
    by a centre "crop", or by a "stretch".
    """
    videos = _read_any_layout(path, fit)
    _check_shared_first_frame(videos, path)
    return videos


def _check_shared_first_frame(videos: Videos, path: Path) -> None:
    """Raises CaviaError if views start from both different images and different cameras.

    Each view is taken relative to its first frame, which would be wrong for a camera rig.
    """
    for view, cameras in enumerate(videos.cameras[1:], 1):
        first_pose = videos.cameras[0].camera_to_world[0]
        view_pose = cameras.camera_to_world[0]
        is_same_image = (
            pixels.compute_psnr(videos.frames[view, 0], videos.frames[0, 0]) >= SAME_IMAGE_MIN_PSNR
        )
        if not is_same_image and not np.allclose(view_pose, first_pose, atol=1e-4):
            raise CaviaError(
                f"In {path}, views 0 and {view} start from different images and cameras. "
                "The views of one result must share their first frame."
            )


def _read_any_layout(path: Path, fit: str | None) -> Videos:
    if (path / "run.json").is_file() and (path / "frames/view_0").is_dir():
        result = Result.load(path)
        return Videos(result.frames, result.cameras, result.keyframes)
    views = layouts.find_view_paths(path)
    files, are_camera_files = layouts.find_camera_files(path, views)
    if files == [path] and len(views) == 1 and views[0].name.startswith("images"):
        return _read_scene(path)
    frames = _read_frames(path, views)
    cameras: list[Cameras] = []
    for file in files:
        try:
            cameras += read_views(file)
        except NotCameraFileError:  # such as prompt.txt
            if are_camera_files:
                raise
    if cameras and [len(view) for view in cameras] != [frames.shape[1]] * len(frames):
        raise CaviaError(
            f"{path} has {len(frames)} × {frames.shape[1]} frames, but its camera paths have "
            f"{' + '.join(str(len(view)) for view in cameras)}: each frame needs one camera."
        )
    return Videos(frames, [_fit_cameras(view, frames.shape[2:4], fit, path) for view in cameras])


def read_reference(path: Path, shape: Sequence[int], fit: str | None = None) -> Videos:
    """Reads the real frames at `path`, resized to match a result of `shape` [V, F, H, W].

    They are centre-cropped, unless `fit` is "stretch".
    """
    frames = _read_frames(path, layouts.find_view_paths(path))
    _, count, height, width = shape
    if frames.shape[1] != count:
        raise CaviaError(f"The reference {path} has {frames.shape[1]} frames, its result {count}.")
    if frames.shape[2:4] == (height, width):
        return Videos(frames)
    if frames.shape[2] < height or frames.shape[3] < width:
        raise CaviaError(
            f"The reference {path} is {frames.shape[2]}×{frames.shape[3]}, smaller than its result "
            f"({height}×{width}), and enlarging it would not give a valid reference. "
            "Shrink the results."
        )
    aspect = width / height if fit == "stretch" else None
    fitted = [
        [media.fit_image(Image.fromarray(frame), (height, width), aspect) for frame in view]
        for view in frames
    ]
    return Videos(np.array(fitted))


def read_scene_cameras(reference: Path) -> list[Cameras]:
    """Returns the cameras of `reference` if it records that they are in scene units, or []."""
    record_file = reference / "run.json"
    if record_file.is_file() and read_json(record_file).get(SCENE_UNITS_KEY):
        return read_views(reference / "transforms.json")
    return []


def _read_frames(path: Path, views: Sequence[Path]) -> np.ndarray:
    """Returns uint8 [V, F, H, W, 3] from `views`, the videos or frame directories of `path`."""

    def read_images(view: Path) -> Iterable[Image.Image]:
        if view.is_dir():
            return map(media.read_image, layouts.find_frame_files(view))
        return (image for _, image in media.read_video(view))

    frames = [_stack_frames(read_images(view), view) for view in views]
    if len({view.shape for view in frames}) != 1:
        raise CaviaError(f"The views in {path} differ in size or length.")
    return np.stack(frames)


def _stack_frames(images: Iterable[Image.Image], source: Path) -> np.ndarray:
    """Stacks the `images` of `source` into [F, H, W, 3], enforcing MAX_FRAMES and MAX_PIXELS."""
    frames: list[np.ndarray] = []
    for image in images:
        frames.append(np.asarray(image))
        if frames[-1].shape != frames[0].shape:
            raise CaviaError(f"The frames of {source} differ in size.")
        if len(frames) > min(MAX_FRAMES, MAX_PIXELS // (image.width * image.height)):
            raise CaviaError(
                f"{source} is over the limit of {MAX_FRAMES} frames or {MAX_PIXELS:,} pixels."
            )
    if not frames:
        raise CaviaError(f"{source} has no frames.")
    return np.stack(frames)


def _fit_cameras(cameras: Cameras, size: Sequence[int], fit: str | None, path: Path) -> Cameras:
    """Returns `cameras` adjusted by `fit` to frames of `size`. `path` is used in errors."""
    height, width = size
    if fit == "stretch" or abs(cameras.aspect * height / width - 1) < ASPECT_TOLERANCE:
        return cameras
    if fit == "crop":
        return cameras.cropped((height, width))
    raise CaviaError(
        f"The frames of {path} are {width}×{height}, but its cameras describe an image "
        f"{cameras.aspect:.2f} times as wide as high.",
        hint="Give --fit crop or --fit stretch.",
    )


def _read_scene(directory: Path) -> Videos:
    """Reads the nerfstudio or COLMAP scene in `directory`, and undistorts its images."""
    reader = nerfstudio if (directory / "transforms.json").is_file() else colmap
    clip, *other_clips = next(reader.iterate_scenes(directory)).read()
    if other_clips:
        raise CaviaError(
            f"The camera of {directory} jumps, as in a rig: keep the frames of one path."
        )
    view: View = clip.views[0]
    assert view.cameras
    intrinsics = view.cameras.intrinsics.copy()

    def undistort_frames() -> Iterable[Image.Image]:
        for index, (image, distortion) in enumerate(
            zip(view.frames, view.distortion or (), strict=True)
        ):
            size = (image.height, image.width)
            image, intrinsics[index] = fit_frame(
                media.read_image(image), intrinsics[index], size, None, distortion
            )
            yield image

    frames = _stack_frames(undistort_frames(), directory)
    return Videos(frames[None], [Cameras(view.cameras.camera_to_world, intrinsics)])
