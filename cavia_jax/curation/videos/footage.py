"""Applies the filters of the paper's appendix B to one video, window by window."""

import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from cavia_jax.cameras import Cameras
from cavia_jax.cameras.files.posed_images import to_cameras
from cavia_jax.cameras.moves import PIVOT_DEPTH
from cavia_jax.cameras.sfm import estimate_cameras
from cavia_jax.curation.filters import FilterContext
from cavia_jax.curation.sources import make_input_rng
from cavia_jax.curation.videos import motion, predictor, text, workspace
from cavia_jax.curation.videos.images import resize_short_side
from cavia_jax.curation.videos.letterbox import find_content_region
from cavia_jax.curation.videos.masks import compute_motion_masks
from cavia_jax.curation.videos.pure_rotation import estimate_rotating_cameras
from cavia_jax.curation.videos.repeats import drop_repeated_frames
from cavia_jax.curation.videos.scores import Score, get_score_at
from cavia_jax.curation.videos.windows import Window, split_into_shots, split_into_windows
from cavia_jax.data.builder.filtering import FilterResult
from cavia_jax.data.clip import Clip, Kind, View
from cavia_jax.data.frames import has_enough_pixels
from cavia_jax.data.readers.images import open_frame
from cavia_jax.errors import CaviaError
from cavia_jax.io.media import read_resampled_video

MIN_AESTHETIC = 4.0
# SIFT's point count measures texture rather than motion, so it has no upper limit.
COLMAP_POINT_RANGE = (250, math.inf)
PARTICLE_SFM_POINT_RANGE = (1_000, 40_000)  # the paper's, for Particle-SfM's dense tracks
FRAME_COUNT = 32
# Training cuts a static clip into views at further strides, so it needs more frames and distance.
STATIC_FRAME_COUNT = 54
STATIC_MIN_FRAME_COUNT = 27
STATIC_STRIDE = 3
MAX_FRAME_RATE = 30
DECODE_SHORT_SIDE = 720  # keeps small subtitles legible
MAX_ASPECT = 8
SFM_SHORT_SIDE = 360
FOCAL_RANGE = (0.25, 10)  # longer sides: from 127° to 6°

# What follows a video's name in a clip's. InternVid has two times, which download scripts write
# in many ways, also as plain seconds after a YouTube id. OpenVid has a scene and its frames.
_CLIP_SUFFIX_PATTERN = re.compile(
    r"(_(0\d[-_:.]?|\d[-_:.])\d\d[-_:.]?\d\d([-_.,]?\d{3})?){2}$"
    r"|(?<=^[\w-]{11})(_[\d.]+){2}$"
    r"|_\d+_\d+to\d+$"
)


@dataclass(frozen=True)
class FootageRecipe:
    """The options of `cavia curate`. Their `repr` is part of the key of cached results."""

    static: bool = False
    size: tuple[int, int] = (256, 256)
    points: tuple[int, int] | None = None
    predictor: Path | None = None
    skip: tuple[str, ...] = ()
    seed: int = 0
    threads: int = field(default=1, repr=False)

    def __post_init__(self) -> None:
        if self.points and self.points[0] > self.points[1]:
            raise CaviaError("points must be (minimum, maximum), in that order.")

    @property
    def kind(self) -> Kind:
        return "static" if self.static else "monocular"

    @property
    def short_side(self) -> int:
        """The length of the frames' shorter side during filtering, in pixels."""
        return max(DECODE_SHORT_SIDE, *self.size)


@dataclass(frozen=True)
class Video:
    """One input of `cavia curate`, as a `FilterInput`."""

    source: str
    file: Path  # or a workspace of Particle-SfM
    recipe: FootageRecipe
    scores: tuple[Score, ...] | None = None  # None where no metadata was given

    @property
    def group(self) -> str:
        """The name of the video that this one was cut from. A group is never divided by a split."""
        return _CLIP_SUFFIX_PATTERN.sub("", get_video_name(self.file))

    def list_files(self) -> list[Path]:
        """Returns the video, or the parts of a workspace that are read."""
        return [self.file / "images", self.file / "sfm"] if self.file.is_dir() else [self.file]

    def run_filters(self, is_requested: Callable[[int], bool]) -> Iterator[FilterResult | None]:
        """Yields each window's result, or None where `is_requested(window_index)` is false.

        It sets OpenCV's thread count for the process, so `FilterRun` calls it in a worker process.
        """
        cv2.setNumThreads(self.recipe.threads)
        if self.file.is_dir():
            context = FilterContext(self.recipe.skip)
            yield context.evaluate_candidate(self._make_workspace_clip) if is_requested(0) else None
            return
        if self.scores and "aesthetic" not in self.recipe.skip:
            best_score = max(score.value for score in self.scores)
            if best_score < MIN_AESTHETIC:  # every window would fail, so skip decoding
                yield FilterResult(None, ["aesthetic"], {"aesthetic": best_score}, {})
                return
        window = None
        for index, window in enumerate(self._iterate_windows()):
            if is_requested(index):
                context = FilterContext(self.recipe.skip)
                yield context.evaluate_candidate(partial(self._make_window_clip, window))
            else:
                yield None
        if window is None:
            raise CaviaError(f"{self.file.name} has no frames.")

    def _iterate_windows(self) -> Iterator[Window]:
        rng = make_input_rng(get_video_name(self.file), self.recipe.seed)
        strides = (int(rng.integers(1, 3)) for _ in itertools.count())
        timed_frames = read_resampled_video(self.file, self.recipe.short_side, MAX_FRAME_RATE)
        for shot in split_into_shots(drop_repeated_frames(timed_frames)):
            if self.recipe.static:
                yield from split_into_windows(
                    shot,
                    STATIC_FRAME_COUNT,
                    STATIC_MIN_FRAME_COUNT,
                    itertools.repeat(STATIC_STRIDE),
                )
            else:
                yield from split_into_windows(shot, FRAME_COUNT, FRAME_COUNT, strides)

    def _make_window_clip(self, window: Window, context: FilterContext) -> Clip:
        """Filters `window`, estimates its cameras and returns it as a clip."""
        recipe = self.recipe
        times, frames, stride = window
        context.record_measurements(seconds=[round(times[i], 3) for i in (0, -1)])
        context.record_measurements(frames=len(frames), stride=stride)
        context.require(
            "too_short", len(frames) >= (STATIC_MIN_FRAME_COUNT if recipe.static else FRAME_COUNT)
        )
        frames = _crop_black_bars(frames, context)
        self._check_frames(Window(times, frames, stride), context)
        cameras = _estimate_window_cameras(
            frames, recipe.static, recipe.seed % 2**30, recipe.threads, context
        )
        self._check_point_count(recipe.points or COLMAP_POINT_RANGE, context)
        return Clip([View(map(Image.fromarray, frames), cameras)], recipe.kind)

    def _make_workspace_clip(self, context: FilterContext) -> Clip:
        """Filters a Particle-SfM workspace, and returns its frames and cameras as a clip."""
        files = workspace.list_image_files(self.file)
        registered, point_count = workspace.read_model(self.file)
        matches = [registered.get(file.name) for file in files]
        frames = []
        for file, posed_image in zip(files, matches, strict=True):
            frame = np.asarray(
                open_frame(file, posed_image.aspect if posed_image else None).convert("RGB")
            )
            frames.append(resize_short_side(frame, min(self.recipe.short_side, *frame.shape[:2])))
        context.record_measurements(frames=len(files))
        context.require("too_short", len(files) >= 2)
        times = [index / workspace.FRAME_RATE for index in range(len(files))]
        self._check_frames(Window(times, frames, 1), context)

        posed_images = [posed_image for posed_image in matches if posed_image]
        context.record_measurements(
            poses="particle-sfm", registered=len(posed_images), points=point_count
        )
        context.require("unregistered", len(posed_images) == len(files))
        self._check_point_count(self.recipe.points or PARTICLE_SFM_POINT_RANGE, context)
        distortion = [posed_image.distortion for posed_image in posed_images]
        view = View(map(Image.fromarray, frames), to_cameras(posed_images), distortion=distortion)
        return Clip([view], self.recipe.kind)

    def _check_frames(self, window: Window, context: FilterContext) -> None:
        """Applies the filters that need no cameras: size, aesthetics, camera motion and text."""
        times, frames, _ = window
        middle = len(frames) // 2
        shape = frames[0].shape[:2]
        if max(shape) > MAX_ASPECT * min(shape):
            raise CaviaError(f"One side of the frames is over {MAX_ASPECT} times the other.")
        context.require("too_small", has_enough_pixels(shape, self.recipe.size))
        if (score := get_score_at(self.scores or (), times[middle])) is not None:
            _check_aesthetic(score, context)

        if context.should_run("static_camera"):
            classes, speeds = zip(*motion.classify_steps(frames, times), strict=True)
            context.record_measurements(
                camera_motion=motion.vote_motion_class(classes),
                steps=classes,
                least_speed=min(speeds),
            )
            context.require("static_camera", motion.vote_motion_class(classes) != "static")
        if context.should_run("text"):
            area = text.measure_text_area(frames, times, self.recipe.threads)
            context.record_measurements(text_area=area)
            context.require("text", area <= text.MAX_AREA)

        if score is None and context.should_run("aesthetic"):
            if self.recipe.predictor:
                _check_aesthetic(
                    predictor.predict_score(frames[middle], self.recipe.predictor), context
                )
            elif self.scores is None:
                context.not_run["aesthetic"] = "neither --metadata nor --predictor was given"
            else:
                context.not_run["aesthetic"] = "the metadata has no score for it"

    def _check_point_count(self, limits: tuple[int, float], context: FilterContext) -> None:
        """Requires the recorded number of 3D points to be within `limits`, (minimum, maximum).

        The maximum detects scenes without motion, so it does not apply to a static recipe.
        """
        if (points := context.measurements.get("points")) is not None:
            min_count, max_count = limits
            is_within_max = points <= max_count or self.recipe.static
            context.require("point_count", min_count <= points and is_within_max)
        elif context.should_run("point_count"):
            context.not_run["point_count"] = "a camera that only turns gives no 3D points"


def get_video_name(source: Path) -> str:
    """Returns the name by which metadata refers to the video or workspace at `source`."""
    return source.resolve().name if source.is_dir() else source.stem


def _crop_black_bars(frames: Sequence[np.ndarray], context: FilterContext) -> Sequence[np.ndarray]:
    """Returns `frames` without their bars, and records any crop in `context`."""
    rows, columns = find_content_region(frames)
    if frames[0][rows, columns].shape == frames[0].shape:
        return frames
    context.record_measurements(crop=[columns.start, rows.start, columns.stop, rows.stop])
    return [np.ascontiguousarray(frame[rows, columns]) for frame in frames]


def _check_aesthetic(score: float, context: FilterContext) -> None:
    """Records `score` in `context`, and rejects the candidate if it is under MIN_AESTHETIC."""
    context.record_measurements(aesthetic=score)
    context.require("aesthetic", score >= MIN_AESTHETIC)


def _estimate_window_cameras(
    frames: Sequence[np.ndarray], is_static: bool, seed: int, threads: int, context: FilterContext
) -> Cameras:
    """Returns a camera for each of `frames`, or rejects the candidate through `context`.

    Moving pixels are masked unless `is_static`. `seed` and `threads` are passed to COLMAP.
    """
    resized_frames = [
        resize_short_side(frame, min(SFM_SHORT_SIDE, *frame.shape[:2])) for frame in frames
    ]
    motion_masks = None if is_static else compute_motion_masks(resized_frames)
    if motion_masks:
        context.record_measurements(masked_share=float(np.mean(motion_masks)))
    if rotation_fit := estimate_rotating_cameras(resized_frames, motion_masks):
        cameras, track_count = rotation_fit
        context.record_measurements(poses="tripod", registered=len(frames), corners=track_count)
        return cameras

    reconstruction = estimate_cameras(
        resized_frames,
        free_focal=True,
        ignore_masks=motion_masks,
        sequential=True,
        use_global_mapper=True,
        max_features=1024,
        match_error=1.0,
        seed=seed,
        threads=threads,
    )
    context.record_measurements(
        poses="colmap",
        registered=int(reconstruction.registered.sum()),
        points=len(reconstruction.points),
    )
    context.require("unregistered", bool(reconstruction.registered.all()))
    assert reconstruction.cameras
    focal = float(reconstruction.cameras.intrinsics[0].diagonal()[:2].min())
    context.record_measurements(focal=focal, reprojection_error=float(reconstruction.error))
    context.require("implausible_lens", FOCAL_RANGE[0] <= focal <= FOCAL_RANGE[1])
    # COLMAP's scale is arbitrary, and training takes a very short path for a tripod's jitter.
    depth = np.median(
        np.linalg.norm(reconstruction.points - reconstruction.cameras.positions[0], axis=-1)
    )
    return reconstruction.cameras.relative().scaled(PIVOT_DEPTH / depth)
