"""Resolves presets, camera files and `Cameras` into the paths that condition the model."""

import os
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from cavia_jax.cameras.files import read_cameras
from cavia_jax.cameras.files.points import read_scene_depth
from cavia_jax.cameras.path import Cameras, Unit
from cavia_jax.cameras.presets import preset, starts_with_preset
from cavia_jax.cameras.scale import SceneDepth, SceneScale, resolve_scene_scale
from cavia_jax.errors import CaviaError

CameraSpec = Cameras | str | os.PathLike[str]  # a path, a camera file or a preset
DEFAULT_INTRINSICS = preset("static", 1).intrinsics[0]  # of presets, and of files that state none


class ResolvedViews(NamedTuple):
    """The paths that condition a model."""

    paths: list[Cameras]  # one for each view, starting at the identity
    scene_scale: SceneScale | None  # of those that are not presets, unless none was scaled


def is_preset(spec: CameraSpec) -> bool:
    """Returns whether `spec` is preset text, possibly mistyped, and not a file name.

    A preset's name takes precedence over a file or directory of that name; write those as ./name.
    """
    if not isinstance(spec, str):
        return False
    is_file_name = os.path.exists(spec) or re.search(r"[/\\]|\.[A-Za-z]\w*$", spec)
    return starts_with_preset(spec) or not is_file_name


def load_cameras(spec: CameraSpec, frames: int) -> Cameras:
    """Returns a preset `spec` as `frames` cameras, and any other path at its own length."""
    if isinstance(spec, Cameras):
        return spec
    if not isinstance(spec, str | os.PathLike):
        raise CaviaError(f"A view is Cameras, a file or a preset, not {type(spec).__name__}.")
    if is_preset(spec):
        return preset(str(spec), frames)
    if not os.path.exists(os.path.expanduser(spec)):
        raise CaviaError(f"The camera file {spec} does not exist.")
    return read_cameras(spec)


def resolve_cameras(
    specs: Sequence[CameraSpec],
    frames: int,
    size: tuple[int, int],
    scale: float = 1.0,
    normalize: bool = True,
    unit: Unit | None = None,
) -> list[Cameras]:
    """Returns one path for each of `specs`. See `resolve_views`, which also gives their scale."""
    return resolve_views(specs, frames, size, scale, normalize, unit).paths


def resolve_views(
    specs: Sequence[CameraSpec],
    frames: int,
    size: tuple[int, int],
    scale: float = 1.0,
    normalize: bool = True,
    unit: Unit | None = None,
    *,
    image_size: tuple[int, int] | None = None,
    scene_depth: SceneDepth | None = None,
    keep_centre: bool = False,
    split_paths: Callable[[list[Cameras]], list[Cameras]] = list,
) -> ResolvedViews:
    """Resolves each view's specification into the path that conditions the model.

    Presets keep their amounts, and the other paths share the scale of `resolve_scene_scale`. For a
    normalised `unit`, all views are then scaled together until the farthest camera is at 1.

    Args:
        specs: for each view, a preset, a camera file or `Cameras`.
        frames: the number of cameras in each path.
        size: the (height, width) of the centre crop that the intrinsics are adjusted to.
        scale: multiplies every position.
        normalize: if false, paths that are not presets keep their own unit of length.
        unit: the model's unit of length, whose `reach` multiplies the positions. The default is the
            presets' unit.
        image_size: the (height, width) of the image before that crop. The default is `size`.
        scene_depth: measured in the units of the paths. The files' sparse points take precedence.
        keep_centre: whether the crop leaves the principal point unchanged, as in CameraCtrl.
        split_paths: gives the parts of a long video's paths that the model gets, in its frames.

    Raises:
        CaviaError: if a preset is invalid, or a file is missing or unreadable.
    """
    unit = unit or Unit()
    paths = [load_cameras(spec, frames) for spec in specs]
    explicit_views = [view for view, spec in enumerate(specs) if not is_preset(spec)]
    relative_paths = [paths[view].relative() for view in explicit_views]
    scene_scale = None
    if normalize and explicit_views:
        point_depths = (
            read_scene_depth(spec, paths[view])
            for view in explicit_views
            if not unit.normalized and not isinstance(spec := specs[view], Cameras)
        )
        scene_depth = next(filter(None, point_depths), scene_depth)
        scene_scale = resolve_scene_scale(relative_paths, unit, scene_depth, frames)
    for view, path in zip(explicit_views, relative_paths, strict=True):
        paths[view] = path.resampled(frames).scaled(scene_scale.factor if scene_scale else 1)

    unit_scale = unit.reach
    if normalize and unit.normalized:
        max_distance = max(path.max_distance for path in split_paths(paths))
        unit_scale = unit_scale / max_distance if max_distance > 1e-9 else 0
    for view, path in enumerate(paths):
        # The default field of view spans the whole image, so a crop of that image is a zoom.
        has_default_intrinsics = np.allclose(path.intrinsics[0], DEFAULT_INTRINSICS, atol=1e-5)
        uncropped = path.cropped(image_size) if image_size and has_default_intrinsics else path
        cropped = uncropped.cropped(size)
        if keep_centre:
            cropped.intrinsics[:, :2, 2] = path.intrinsics[:, :2, 2]
        is_unscaled = not normalize and view in explicit_views
        paths[view] = cropped.scaled(scale * (1 if is_unscaled else unit_scale))
    return ResolvedViews(paths, scene_scale)
