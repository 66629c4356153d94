"""Plots of camera paths, viewed from behind the first camera."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from cavia_jax.cameras.moves import PIVOT_DEPTH
from cavia_jax.cameras.path import Cameras

AXES = ("right", "ahead", "up")
OPENCV_TO_AXES = np.array([[1, 0, 0], [0, 0, 1], [0, -1, 0]])
PIVOT = np.array([[0, PIVOT_DEPTH, 0]])

# A frustum as one polyline, in homogeneous image coordinates. A triangle marks the image's top.
_APEX = (0, 0, 0)
_UP_MARKER = (0.5, -0.25, 1)
_CORNERS = [(0, 0, 1), (1, 0, 1), (1, 1, 1), (0, 1, 1)]
_FRUSTUM_POLYLINE = np.array(
    [[_APEX, _UP_MARKER, *_CORNERS][i] for i in (0, 2, 1, 3, 0, 4, 3, 2, 5, 4, 0, 5)]
)


class PathGeometry(NamedTuple):
    """The polylines of one path, in the coordinates of `AXES`."""

    track: np.ndarray  # [F, 3]
    frustums: np.ndarray  # [F, points, 3]
    color: str

    def select_frustums(self, count: int = 5) -> np.ndarray:
        """Returns up to `count` evenly spaced frustums [count, points, 3]."""
        return self.frustums[np.unique(np.linspace(0, len(self.track) - 1, count).astype(int))]


def build_path_geometries(paths: Sequence[Cameras]) -> list[PathGeometry]:
    """Returns the polylines and colour of each of `paths`, for any plotting library."""
    depth = 0.3 * max(1, *(np.linalg.norm(path.positions, axis=-1).max() for path in paths))
    geometries = []
    for view, path in enumerate(paths):
        image_to_world = path.camera_to_world[:, :3, :3] @ np.linalg.inv(path.intrinsics)
        frustums = path.positions[:, None] + depth * _FRUSTUM_POLYLINE @ image_to_world.swapaxes(
            1, 2
        )
        track, frustums = (points @ OPENCV_TO_AXES.T for points in (path.positions, frustums))
        geometries.append(PathGeometry(track, frustums, to_hex(colormaps["tab10"](view % 10))))
    return geometries


def compute_bounds(geometries: Sequence[PathGeometry], pivot: bool) -> np.ndarray:
    """Returns a padded bounding box [3, 2] of `geometries`, and of the pivot if `pivot`."""
    point_sets = [geometry.frustums.reshape(-1, 3) for geometry in geometries]
    if pivot:
        point_sets.append(PIVOT)
    points = np.concatenate(point_sets)
    low, high = points.min(0), points.max(0)
    half_extent = np.maximum(0.55 * (high - low), 0.25 * (high - low).max())
    return np.stack([(low + high) / 2 - half_extent, (low + high) / 2 + half_extent], axis=-1)


def plot_cameras(paths: Sequence[Cameras], labels: Sequence[str], pivot: bool = False) -> Figure:
    """Plots camera paths in perspective, from above and from the right.

    Args:
        paths: the paths, in one coordinate frame, as from `resolve_cameras`.
        labels: one legend entry for each path.
        pivot: whether to mark the point that orbits circle.

    Returns:
        A Matplotlib figure with three axes.
    """
    figure = Figure((12, 4.6), layout="constrained")
    geometries = build_path_geometries(paths)
    perspective = figure.add_subplot(1, 3, 1, projection="3d")
    draw_paths(perspective, geometries, pivot)
    for subplot_index, title, axis_indices in (
        (2, "From above", [0, 1]),
        (3, "From the right", [1, 2]),
    ):
        axes = figure.add_subplot(1, 3, subplot_index, title=title)
        axes.grid(alpha=0.3)
        draw_paths(axes, geometries, pivot, axis_indices)
    tracks = [line for line in perspective.lines if line.get_gid() == "track"]
    legend = figure.legend(
        tracks, map(truncate_label, labels), loc="outside lower center", ncols=2, frameon=False
    )
    for text in legend.get_texts():
        text.set_parse_math(False)  # a file's name may hold dollar signs
    return figure


def draw_paths(
    axes: Any,
    geometries: Sequence[PathGeometry],
    pivot: bool,
    axis_indices: Sequence[int] = (0, 1, 2),
    frame: int = -1,
) -> None:
    """Draws camera paths on 2D or 3D Matplotlib axes.

    Args:
        axes: the axes to draw on.
        geometries: from `build_path_geometries`.
        pivot: whether to mark the point that orbits circle.
        axis_indices: the two or three of `AXES` to plot.
        frame: the index of the frame whose cameras are drawn in bold.
    """
    for geometry in geometries:
        axes.plot(
            *geometry.track.T[list(axis_indices)],
            ".-",
            color=geometry.color,
            markersize=4,
            gid="track",
        )
        for frustum in geometry.select_frustums():
            axes.plot(
                *frustum.T[list(axis_indices)], color=geometry.color, linewidth=0.6, alpha=0.35
            )
        axes.plot(
            *geometry.frustums[frame].T[list(axis_indices)], color=geometry.color, linewidth=1.6
        )
    if pivot:
        axes.plot(*PIVOT.T[list(axis_indices)], "+", color="dimgrey", markersize=9)
    limits = compute_bounds(geometries, pivot)
    for letter, axis in zip("xyz", axis_indices, strict=False):
        axes.set(**{f"{letter}lim": limits[axis], f"{letter}label": AXES[axis]})
    axes.locator_params(nbins=4)
    axes.set_aspect("equal")
    if len(axis_indices) == 3:
        axes.view_init(elev=30, azim=-70)


def truncate_label(label: str, length: int = 40) -> str:
    """Shortens `label` to `length` characters by replacing its middle with an ellipsis."""
    half = length // 2
    return label if len(label) <= length else f"{label[:half]}…{label[1 - half :]}"
