"""Filters one asset and renders it in Blender, as in the paper's appendix B."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

from cavia_jax.curation.filters import FilterContext
from cavia_jax.curation.objects import lpips, measures, metadata, paths
from cavia_jax.curation.objects.blender import Blender, open_blender
from cavia_jax.curation.objects.gltf import Animation, Gltf
from cavia_jax.curation.objects.inside_blender import FRAME_RATE
from cavia_jax.curation.sources import make_input_rng
from cavia_jax.data.builder.filtering import FilterResult
from cavia_jax.data.clip import Clip, View
from cavia_jax.errors import CaviaError

MIN_COVERAGE = 0.1
MAX_JUMP = 0.05
MIN_LPIPS = 0.02
MIN_CHANGED_FRACTION = 0.05
# The camera moves back to frame a whole animation, up to this multiple of one pose's distance.
MAX_DISTANCE_RATIO = 1.5
MAX_STRIDE = 3
MAX_ANIMATIONS = 4
SPEED_FILTERS = {"leaves_frame", "sudden_motion"}

# The filters use small, fast renders (probes), so their results do not depend on the output size.
PROBE_SIZE = (128, 128)
PROBE_SAMPLES = 2
STATIC_PROBE_DIRECTIONS = np.array(
    [(azimuth, 20) for azimuth in range(0, 180, 30)] + [(0, 60), (90, 60)]
)
ANIMATED_PROBE_DIRECTIONS = np.array([paths.FRONT_DIRECTION, (90, 10), (-45, 40)])

MIN_SIDE = 16
MAX_TOTAL_FRAMES = 1024


@dataclass(frozen=True)
class AssetRecipe:
    """The options of `cavia render`. Their `repr` is part of the key of cached results."""

    blender: str
    kind: Literal["auto", "static", "dynamic"] = "auto"
    size: tuple[int, int] = (512, 512)
    orbit_frames: int = 84
    views: int = 4
    frames: int = 14
    engine: Literal["cycles", "eevee"] = "cycles"
    samples: int = 16
    lpips: Path | None = None
    skip: tuple[str, ...] = ()
    seed: int = 0
    threads: int = field(default=1, repr=False)

    def __post_init__(self) -> None:
        if min(self.size) < MIN_SIDE:
            raise CaviaError(f"Frames are rendered at {MIN_SIDE} pixels a side or more.")
        if min(self.orbit_frames, self.frames) < 2:
            raise CaviaError("A clip has at least two frames.")
        if max(self.orbit_frames, self.views * self.frames) > MAX_TOTAL_FRAMES:
            raise CaviaError(f"A clip has up to {MAX_TOTAL_FRAMES:,} frames in all its views.")


@dataclass(frozen=True)
class Asset:
    """One input of `cavia render`, as a `FilterInput`."""

    source: str
    file: Path
    recipe: AssetRecipe
    has_caption: bool | None = None  # None where no captions were given

    @property
    def group(self) -> str:
        return self.file.stem

    def list_files(self) -> list[Path]:
        """Returns the asset's file, and the buffers and images that it refers to."""
        try:
            return [self.file, *Gltf.read(self.file).external_files]
        except Exception:  # `run_filters` reports what is wrong with the file
            return [self.file]

    def run_filters(self, is_requested: Callable[[int], bool]) -> Iterator[FilterResult]:
        """Yields a result for each animation until one passes, or one result for a static asset.

        `is_requested` is ignored, since each result determines whether there is another.
        """
        recipe = self.recipe
        gltf = Gltf.read(self.file)
        animations: Sequence[Animation | None] = [None]
        if recipe.kind != "static" and gltf.animations:
            animations = gltf.animations[:MAX_ANIMATIONS]
        with contextlib.ExitStack() as stack:

            @functools.cache
            def get_blender() -> Blender:
                return stack.enter_context(
                    open_blender(recipe.blender, recipe.engine, recipe.threads)
                )

            for animation in animations:
                make_clip = functools.partial(self._make_clip, gltf, animation, get_blender)
                result = FilterContext(recipe.skip).evaluate_candidate(
                    functools.partial(make_clip, MAX_STRIDE)
                )
                # A stride above 1 may have caused the excessive speed, so retry without it.
                if SPEED_FILTERS & {*result.reasons} and result.measurements["stride"] > 1:
                    result = FilterContext(recipe.skip).evaluate_candidate(
                        functools.partial(make_clip, 1)
                    )
                yield result
                if result.clip or "animation" not in result.measurements:
                    return

    def _make_clip(
        self,
        gltf: Gltf,
        animation: Animation | None,
        get_blender: Callable[[], Blender],
        max_stride: int,
        context: FilterContext,
    ) -> Clip:
        """Applies the filters, and renders `animation` or, if it is None, a static orbit."""
        context.require("not_animated", animation is not None or self.recipe.kind != "dynamic")
        self._check_metadata(gltf, context)
        blender = get_blender()
        rng = make_input_rng(self.file.stem, self.recipe.seed)
        blender.load(gltf, animation)
        if animation:
            stride, times = sample_animation_times(animation, self.recipe.frames, max_stride, rng)
            context.record_measurements(
                animation=animation.name or animation.number, stride=stride, times=times
            )
            return _render_animated_views(blender, times, self.recipe, rng, context)
        return _render_orbit(blender, self.recipe, rng, context)

    def _check_metadata(self, gltf: Gltf, context: FilterContext) -> None:
        """Applies the filters that need no rendering: caption, tags and textures."""
        if self.has_caption is not None:
            context.require("no_caption", self.has_caption)
        elif context.should_run("no_caption"):
            context.not_run["no_caption"] = "no --captions were given"
        if context.should_run("low_poly"):
            if (tags := metadata.read_asset_tags(self.file)) is None:
                context.not_run["low_poly"] = "Objaverse's metadata/ has no tags for the asset"
            else:
                context.require("low_poly", not metadata.is_low_poly(tags))
        context.record_measurements(textures=gltf.texture_count)
        context.require("no_texture", gltf.texture_count > 0)


def _render_orbit(
    blender: Blender, recipe: AssetRecipe, rng: np.random.Generator, context: FilterContext
) -> Clip:
    """Filters the static asset that `blender` has loaded, and renders one orbit of it."""
    hull = _normalize_asset(blender, [0.0], context)
    distance = paths.compute_min_distance(hull, STATIC_PROBE_DIRECTIONS, PROBE_SIZE)
    _check_coverage(_render_probes(blender, STATIC_PROBE_DIRECTIONS, distance, [0.0]), context)

    directions = paths.sample_orbit(rng, recipe.orbit_frames)
    distance = paths.compute_min_distance(hull, directions, recipe.size)
    cameras = paths.make_cameras(directions, distance, recipe.size)
    frames = [
        blender.render_frame(cameras[frame], 0.0, recipe.size, recipe.samples)
        for frame in range(len(cameras))
    ]
    return Clip([View(frames, cameras)], "static")


def _render_animated_views(
    blender: Blender,
    times: Sequence[float],
    recipe: AssetRecipe,
    rng: np.random.Generator,
    context: FilterContext,
) -> Clip:
    """Filters the loaded animation, and renders it at `times` along `recipe.views` paths."""
    hulls = _normalize_asset(blender, times, context)
    _check_motion(blender, hulls, times, recipe, context)

    directions = paths.sample_frontal_paths(rng, recipe.views, recipe.frames)
    distance = max(
        paths.compute_min_distance([hull], directions[:, frame], recipe.size)
        for frame, hull in enumerate(hulls)
    )
    views = [paths.make_cameras(path, distance, recipe.size) for path in directions]
    first_frame = blender.render_frame(views[0][0], times[0], recipe.size, recipe.samples)
    later = [
        [
            blender.render_frame(view[frame], times[frame], recipe.size, recipe.samples)
            for view in views
        ]
        for frame in range(1, recipe.frames)
    ]
    return Clip(
        [
            View([first_frame, *(row[view_index] for row in later)], view)
            for view_index, view in enumerate(views)
        ],
        "dynamic",
    )


def sample_animation_times(
    animation: Animation, frame_count: int, max_stride: int, rng: np.random.Generator
) -> tuple[int, list[float]]:
    """Returns a random stride up to `max_stride`, and the time of each frame in seconds.

    The stride fits `frame_count` frames into `animation`. If none does, the animation loops.
    """
    max_fitting_stride = int((animation.duration * FRAME_RATE + 1e-3) / (frame_count - 1))
    stride = int(rng.integers(1, np.clip(max_fitting_stride, 1, max_stride) + 1))
    elapsed = np.arange(frame_count) * stride / FRAME_RATE
    times = animation.start + (elapsed if max_fitting_stride else elapsed % animation.duration)
    return stride, times.round(6).tolist()


def _normalize_asset(
    blender: Blender, times: Sequence[float], context: FilterContext
) -> list[np.ndarray]:
    """Fits the asset's poses at all `times` into the unit sphere, and returns each one's hull.

    It also applies the "several_objects" filter.
    """
    vertices, triangles = blender.read_mesh(times[0])
    if not len(triangles) or not np.isfinite(vertices).all():
        raise CaviaError("The asset has no surface to draw.")
    vertices_used = np.unique(triangles)
    if context.should_run("several_objects") and np.ptp(vertices[vertices_used], axis=0).any():
        objects = measures.count_objects(vertices, triangles)
        context.record_measurements(objects=objects)
        context.require("several_objects", objects <= 1)

    poses = (blender.read_mesh(time)[0] if frame else vertices for frame, time in enumerate(times))
    hulls = [measures.compute_convex_hull(pose[vertices_used]) for pose in poses]
    all_points = np.concatenate(hulls)
    center = _get_bounding_box_center(all_points)
    radius = float(np.linalg.norm(all_points - center, axis=-1).max())
    if not radius > 0:
        raise CaviaError("The asset has no size.")
    blender.normalize_asset(center, radius)
    context.record_measurements(placement={"centre": center.tolist(), "radius": radius})
    return [(points - center) / radius for points in hulls]


def _get_bounding_box_center(points: np.ndarray) -> np.ndarray:
    return (points.min(0) + points.max(0)) / 2


def _render_probes(
    blender: Blender, directions: np.ndarray, distance: float, times: Sequence[float]
) -> np.ndarray:
    """Renders small videos [V, F, H, W, 4] at `times`, from fixed cameras along `directions`."""
    cameras = paths.make_cameras(directions, distance, PROBE_SIZE)
    images = [
        [
            blender.render_frame(cameras[view_index], time, PROBE_SIZE, PROBE_SAMPLES)
            for view_index in range(len(cameras))
        ]
        for time in times
    ]
    return np.array(images).swapaxes(0, 1)


def _check_coverage(videos: np.ndarray, context: FilterContext) -> None:
    """Rejects the candidate if the asset covers too little of every RGBA probe in `videos`."""
    coverages = (videos[..., 3] / 255).mean((1, 2, 3))
    context.record_measurements(
        coverage=float(coverages.max()), least_coverage=float(coverages.min())
    )
    context.require("coverage", coverages.max() >= MIN_COVERAGE)


def _check_motion(
    blender: Blender,
    hulls: Sequence[np.ndarray],
    times: Sequence[float],
    recipe: AssetRecipe,
    context: FilterContext,
) -> None:
    """Applies the motion and coverage filters to probes of the animation at `times`.

    `hulls` holds the asset's convex hull at each time.
    """
    animation_distance = paths.compute_min_distance(hulls, ANIMATED_PROBE_DIRECTIONS, PROBE_SIZE)
    centered = [hull - _get_bounding_box_center(hull) for hull in hulls]
    pose_distance = paths.compute_min_distance(centered, ANIMATED_PROBE_DIRECTIONS, PROBE_SIZE)
    videos = _render_probes(
        blender,
        ANIMATED_PROBE_DIRECTIONS,
        min(animation_distance, MAX_DISTANCE_RATIO * pose_distance),
        times,
    )

    context.require("leaves_frame", not measures.touches_edge(videos))
    jump = measures.compute_max_jump(videos)
    context.record_measurements(jump=jump)
    context.require("sudden_motion", jump <= MAX_JUMP)
    _check_coverage(videos, context)
    changed = measures.compute_changed_fraction(videos)
    context.record_measurements(changed_share=changed)
    if not context.should_run("little_motion"):
        return
    if recipe.lpips:
        earlier, later = map(measures.composite_on_gray, measures.get_frame_pairs(videos))
        distance = float(lpips.compute_distances(earlier, later, recipe.lpips).mean(1).max())
        context.record_measurements(lpips=distance)
        context.require("little_motion", distance >= MIN_LPIPS)
    else:
        context.not_run["lpips"] = "no --lpips was given, so changed pixels measured the motion"
        context.require("little_motion", changed >= MIN_CHANGED_FRACTION)
