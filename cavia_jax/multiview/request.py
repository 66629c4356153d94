"""Validates one generation's inputs, and completes them from the model's defaults."""

import logging
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cavia_jax.cameras import Cameras
from cavia_jax.cameras.resolve import CameraSpec, is_preset, resolve_views
from cavia_jax.cameras.scale import SceneDepth
from cavia_jax.cameras.warp import estimate_coverage
from cavia_jax.diffusion.sampling import Sampler
from cavia_jax.diffusion.sampling_plan import SamplingPlan, resolve_sampling
from cavia_jax.errors import CaviaError, CaviaWarning, check_integer, check_non_negative, check_pair
from cavia_jax.io.media import ImageLike, fit_image
from cavia_jax.models.config import ModelConfig
from cavia_jax.multiview.conditioning import check_input_shape
from cavia_jax.multiview.depth import DepthLike, fit_depth
from cavia_jax.multiview.given_frames import (
    MAX_FPS,
    MAX_FRAMES,
    MAX_PIXELS,
    MAX_SIDE,
    FrameKey,
    Source,
    SourceLike,
    open_source,
    read_conditioning_frames,
    read_given_views,
)
from cavia_jax.multiview.photo_depths import sweep_depth_maps, sweep_scene_depth
from cavia_jax.multiview.windows import Windows, plan_windows
from cavia_jax.sampling.result import get_source_name

MAX_VIEWS = 64
MAX_WINDOW_PIXELS = 2**28  # over all views and frames: 18 views of SVD-XT at full size
MIN_COVERAGE = 0.5  # of a frame by the photo, below which the user is warned

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    """One generation, with every option resolved. Building it needs no weights."""

    image: np.ndarray  # uint8 [H, W, 3], cropped and resized to the output
    cameras: list[Cameras]  # in the model's units and frame of reference
    seed: int
    windows: Windows
    latent_shape: tuple[int, ...]  # of one window: [V, F, h, w, c]
    given_noise: np.ndarray | None  # of the whole video
    given_frames: dict[FrameKey, np.ndarray]  # each like `image`
    plan: SamplingPlan
    inputs: dict[str, np.ndarray]
    depth: np.ndarray | None  # [H, W], in the cameras' units
    photo_depths: dict[FrameKey, np.ndarray]  # of the given frames that the warp re-projects too
    cond_aug: float
    fps: int
    record: dict[str, Any]  # the options, for run.json
    warnings: tuple[CaviaWarning, ...] = ()

    @property
    def window_shape(self) -> tuple[int, ...]:
        """The views, frames, height and width of one window."""
        return *self.latent_shape[:2], *self.image.shape[:2]

    @property
    def keyframes(self) -> tuple[int, ...]:
        """The frames that are given in every view, if any is besides the first."""
        counts = Counter(frame for _, frame in self.given_frames)
        frames = sorted(frame for frame, count in counts.items() if count == len(self.cameras))
        return (0, *frames) if frames else ()

    @property
    def noise(self) -> np.ndarray:
        """The first window's initial noise."""
        return self.get_noise(0)

    @cached_property
    def image_noise(self) -> np.ndarray:
        """The unit noise that `cond_aug` scales and adds to the image."""
        return self._sample_noise(0, self.image.shape)

    def get_noise(self, start: int) -> np.ndarray:
        """Returns the initial noise of the window at frame `start`. It can take gigabytes."""
        if self.given_noise is not None:
            return self.given_noise[:, self.windows.get_frame_indices(start)]
        return self._sample_noise(1 + start, self.latent_shape)

    def log_warnings(self) -> None:
        """Logs each of `warnings` with its hint."""
        for warning in self.warnings:
            log.warning(warning.format_with_hint())

    def _sample_noise(self, stream_index: int, shape: tuple[int, ...]) -> np.ndarray:
        """Draws from one of the seed's streams with NumPy, which all devices reproduce."""
        rng = np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=(stream_index,)))
        return rng.standard_normal(shape, np.float32)


def make_request(
    config: ModelConfig,
    image: SourceLike,
    cameras: CameraSpec | Sequence[CameraSpec] | None = None,
    *,
    conditioning_frames: Mapping[FrameKey, ImageLike] | None = None,
    source_camera: CameraSpec | None = None,
    depth: DepthLike | None = None,
    inverse_depth: bool = False,
    seed: int = 0,
    steps: int | None = None,
    frames: int | None = None,
    window: int | None = None,
    fps: int | None = None,
    size: tuple[int, int] | None = None,
    guidance: float | tuple[float, float] | None = None,
    cond_aug: float | None = None,
    noise: ArrayLike | None = None,
    scale: float = 1.0,
    normalize: bool = True,
    sampler: str | Sampler | None = None,
    inputs: Mapping[str, ArrayLike] | None = None,
    scene_depth: SceneDepth | None = None,
) -> Request:
    """Validates a request to the model of `config`. `Pipeline.__call__` documents the arguments.

    `scene_depth` is that of a stored clip whose paths are `cameras`.
    """
    settings = config.settings
    plan = resolve_sampling(config, sampler, steps, guidance)
    seed = check_integer("seed", seed, 0, 2**64 - 1)
    cond_aug = check_non_negative("cond_aug", settings.cond_aug if cond_aug is None else cond_aug)
    scale = check_non_negative("scale", scale)
    _check_depth_options(config, depth, inverse_depth)
    source = open_source(image)
    _check_source_options(config, source, bool(conditioning_frames), source_camera)
    photo, earlier_result = source.photo, source.result
    size = _resolve_size(config, source, size)
    latent_frame_shape = config.get_latent_shape(size)

    given_noise = None if noise is None else np.asarray(noise, np.float32)
    camera_specs = _list_camera_specs(config, cameras, given_noise)
    earlier_paths = list(earlier_result.cameras) if earlier_result else []
    given_views, source_fps = read_given_views(source, size)
    if source.video_file:
        camera_specs.insert(0, source_camera or "static")
    views = check_integer(
        "The number of views", len(earlier_paths) + len(camera_specs), 1, MAX_VIEWS
    )
    frames = _resolve_frame_count(config, frames, given_views)
    windows, warnings = plan_windows(config, views, frames, window)
    video_shape = views, frames, *size
    _check_pixel_count(video_shape, MAX_PIXELS)
    _check_pixel_count((views, windows.length, *size), MAX_WINDOW_PIXELS)
    if given_noise is not None:
        _check_noise(given_noise, (views, frames, *latent_frame_shape))

    fitted_image = fit_image(photo, size)
    photos = read_conditioning_frames(conditioning_frames or {}, video_shape, len(given_views))
    given_frames = photos | {key: given_views[key] for key in np.ndindex(given_views.shape[:2])}
    resolve = partial(
        resolve_views,
        camera_specs,
        frames,
        size,
        scale,
        normalize,
        config.unit,
        image_size=(photo.height, photo.width),
        keep_centre=config.switches.ray_encoder,
        split_paths=windows.get_all_paths,
    )
    paths, scene_scale = resolve(scene_depth=scene_depth)
    can_sweep = given_frames and not (earlier_result or config.unit.normalized)
    if can_sweep and scene_scale and scene_scale.evidence in ("orbit", "farthest camera"):
        # Presets are not in the files' units, so their frames are no evidence of those.
        posed_frames = {
            key: x for key, x in given_frames.items() if not is_preset(camera_specs[key[0]])
        }
        if swept_depth := sweep_scene_depth(fitted_image, posed_frames, paths):
            file_depth = swept_depth / (scene_scale.factor * scale * config.unit.reach)
            paths, scene_scale = resolve(scene_depth=SceneDepth(file_depth, "posed frames"))
    paths = earlier_paths + paths

    depth_map = earlier_result.depth if earlier_result and config.switches.warp else None
    if depth is not None:
        depth_map, depth_warnings = fit_depth(depth, photo, size, inverse_depth, normalize)
        warnings += depth_warnings
    photo_depths: dict[FrameKey, np.ndarray] = {}
    if config.switches.warp and not config.switches.conditioning_frames and photos:
        swept_map, photo_depths, sweep_warnings = sweep_depth_maps(fitted_image, photos, paths)
        warnings += sweep_warnings
        depth_map = swept_map if depth_map is None else depth_map
    elif config.switches.warp:
        warnings += _check_coverage(paths, depth_map)

    fps = check_integer("fps", source_fps or settings.fps if fps is None else fps, 1, MAX_FPS)
    camera_names = [None] * len(earlier_paths) + [get_source_name(x) for x in camera_specs]
    record = {
        "image": get_source_name(image),
        "cameras": camera_names if config.switches.takes_cameras else None,
        "conditioning_frames": {
            f"{view}:{frame}": get_source_name(value)
            for (view, frame), value in (conditioning_frames or {}).items()
        }
        or None,
        "depth": get_source_name(depth),
        "inverse_depth": inverse_depth,
        "seed": seed,
        **plan.record,
        "frames": frames,
        "window": windows.length if len(windows.starts) > 1 else None,
        "fps": fps,
        "size": list(size),
        "cond_aug": cond_aug,
        "scale": scale,
        "normalize": normalize,
        "scene_scale": scene_scale and scene_scale._asdict(),
    }
    return Request(
        image=fitted_image,
        cameras=paths,
        seed=seed,
        windows=windows,
        latent_shape=(views, windows.length, *latent_frame_shape),
        given_noise=given_noise,
        given_frames=given_frames,
        plan=plan,
        inputs=_check_inputs(config, inputs or {}, video_shape),
        depth=depth_map,
        photo_depths=photo_depths,
        cond_aug=cond_aug,
        fps=fps,
        record=record,
        warnings=tuple(warnings),
    )


def _check_depth_options(config: ModelConfig, depth: DepthLike | None, is_inverse: bool) -> None:
    """Raises CaviaError if the model of `config` cannot use `depth`, or `is_inverse` lacks one."""
    if depth is not None and not config.switches.warp:
        raise CaviaError("This model was not trained with the warp, so it has no use for depth.")
    if depth is None and is_inverse:
        raise CaviaError(
            "inverse_depth describes a depth map, and none was given.",
            hint="With --inverse-depth, give one with --depth.",
        )


def _check_source_options(
    config: ModelConfig, source: Source, has_photos: bool, source_camera: CameraSpec | None
) -> None:
    """Raises CaviaError unless the model of `config` can use `source` and any further photos."""
    if source_camera is not None and not source.video_file:
        raise CaviaError("source_camera is the path of a video, and the input is no video.")
    switches = config.switches
    hint = "Fine-tune one that can, as configs/extended.py does."
    if source.video_file and not switches.conditioning_frames:
        raise CaviaError("This model was not trained to follow a video.", hint)
    if (has_photos or source.result) and not (switches.conditioning_frames or switches.warp):
        raise CaviaError("This model takes one image, and no other frames.", hint)


def _resolve_size(
    config: ModelConfig, source: Source, size: tuple[int, int] | None
) -> tuple[int, int]:
    """Returns `size` validated, or else that of an earlier result, or the model's for `source`."""
    photo_size = source.photo.height, source.photo.width
    if size is None:
        size = photo_size if source.result else config.size_for(photo_size)
    height, width = (check_integer("size", side, 1, MAX_SIDE) for side in check_pair("size", size))
    if source.result and (height, width) != photo_size:
        raise CaviaError(f"size must be the earlier result's, {photo_size[0]}×{photo_size[1]}.")
    return height, width


def _resolve_frame_count(config: ModelConfig, frames: int | None, given_views: np.ndarray) -> int:
    """Returns `frames` validated, or else the length of any `given_views`, or the model's."""
    given_count = given_views.shape[1]
    if given_count and frames not in (None, given_count):
        raise CaviaError(f"frames must be the input's own length, {given_count}, not {frames}.")
    default_count = given_count or config.settings.frames
    return check_integer("frames", default_count if frames is None else frames, 1, MAX_FRAMES)


def _check_pixel_count(shape: tuple[int, ...], limit: int) -> None:
    """Raises CaviaError if the views, frames, height and width in `shape` exceed `limit` pixels."""
    if math.prod(shape) > limit:
        raise CaviaError(
            "{} views × {} frames × {}×{} is more than the limit of {:,} pixels.".format(
                *shape, limit
            )
        )


def _check_coverage(paths: list[Cameras], depth: np.ndarray | None) -> list[CaviaWarning]:
    """Returns a warning if most of a frame on `paths` is outside the photo, which has `depth`."""
    coverage = np.array([estimate_coverage(path, depth) for path in paths])
    view, frame = np.unravel_index(coverage.argmin(), coverage.shape)
    if coverage[view, frame] >= MIN_COVERAGE:
        return []
    message = (
        f"{1 - coverage[view, frame]:.0%} of frame {frame} in view {view} is outside what the "
        "photo shows, so the model has to fill it in."
    )
    return [CaviaWarning("cameras", message, "A smaller move or --scale keeps more of the photo.")]


def _list_camera_specs(
    config: ModelConfig,
    cameras: CameraSpec | Sequence[CameraSpec] | None,
    noise: np.ndarray | None,
) -> list[CameraSpec]:
    """Returns one spec per view. Without `cameras`, each view of `noise` gets a static camera."""
    specs: list[CameraSpec]
    if cameras is None:
        specs = []
    elif isinstance(cameras, str) or not isinstance(cameras, Sequence):
        specs = [cameras]
    else:
        specs = list(cameras)
    if specs and not config.switches.takes_cameras:
        raise CaviaError(
            "This model has not been trained to follow cameras.",
            hint="Leave them out, convert CameraCtrl with it as --base, or train it with: "
            "cavia train --config=re10k",
        )
    default_view_count = len(noise) if noise is not None and noise.ndim == 5 else 1
    return specs or ["static"] * default_view_count


def _check_noise(noise: np.ndarray, expected_shape: tuple[int, ...]) -> None:
    """Raises CaviaError unless `noise` is finite and has `expected_shape`."""
    if noise.shape != expected_shape or not np.isfinite(noise).all():
        raise CaviaError(
            f"noise must be finite and {list(expected_shape)}; it is {list(noise.shape)}."
        )


def _check_inputs(
    config: ModelConfig, inputs: Mapping[str, ArrayLike], video_shape: tuple[int, ...]
) -> dict[str, np.ndarray]:
    """Returns `inputs` as float32. Raises CaviaError unless they are those that `config` names."""
    channel_counts = dict(config.inputs)
    if inputs.keys() != channel_counts.keys():
        raise CaviaError(
            f"This model takes the inputs {list(channel_counts)}, not {list(inputs)}: "
            "see `inputs` of Pipeline."
        )
    arrays = {name: np.asarray(values, np.float32) for name, values in inputs.items()}
    for name, channel_count in channel_counts.items():
        check_input_shape(name, arrays[name].shape, (*video_shape, channel_count))
    return arrays
