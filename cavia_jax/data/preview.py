"""Plots packed samples as training receives them, with their cameras and epipolar lines."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from cavia_jax.cameras import epipolar
from cavia_jax.data.clip import Batch
from cavia_jax.data.packing import Packer
from cavia_jax.data.record import Record

COLUMN_COUNT = 5  # frames plotted for each view
POINT_COUNT = 6
COLORS = colormaps["tab10"]


def pack_samples(
    records: Iterable[Record], views: int, frames: int, seed: int = 0
) -> list[tuple[str, Batch]]:
    """Returns (title, sample) for each record, with at most `views` views and `frames` frames."""
    rng = np.random.default_rng(seed)
    samples = []
    for record in records:
        view_count = min(views, record.length - 1 if record.kind == "static" else record.views)
        stride_count = (record.length - 1) // (view_count if record.kind == "static" else 1)
        height, width, _ = record.image(0).shape
        packer = Packer(view_count, min(frames, stride_count + 1), (height, width))
        samples.append((f"{record.name} ({record.kind})", packer(record, rng)))
    return samples


def draw_samples(samples: Sequence[tuple[str, Batch]]) -> Figure:
    """Plots the (title, sample) pairs `samples`, with one row for each view.

    With correct cameras, each point of the first frame lies on the line of its colour in the
    others.
    """
    row_counts = [len(sample["frames"]) for _, sample in samples]
    height, width = samples[0][1]["frames"].shape[2:4]
    inches = (
        2.2 * (COLUMN_COUNT + 1.3),
        sum(row_counts) * (2.2 * height / width + 0.3) + 0.3 * len(row_counts),
    )
    figure = Figure(inches, layout="constrained")
    panels = figure.subfigures(len(samples), squeeze=False, height_ratios=row_counts)
    for panel, (name, sample) in zip(panels.flat, samples, strict=True):
        _draw_sample(panel, name, sample)
    return figure


def _draw_sample(panel: Any, name: str, sample: Batch) -> None:
    """Draws the frames, epipolar lines and cameras of `sample` on the subfigure `panel`."""
    views, frames, height, width, _ = sample["frames"].shape
    times = np.unique(np.linspace(0, frames - 1, COLUMN_COUNT).round().astype(int))
    grid = panel.add_gridspec(views, len(times) + 1, width_ratios=[1] * len(times) + [1.3])
    panel.suptitle(name, parse_math=False)
    poses = sample["camera_to_world"].astype(float)
    intrinsics = epipolar.to_pixel_intrinsics(sample["intrinsics"], (height, width))
    first_features = epipolar.find_features(sample["frames"][0, 0])
    matches = {
        (view, time): epipolar.match_features(first_features, epipolar.find_features(video[time]))
        for view, video in enumerate(sample["frames"])
        for time in times[1:]
    }
    matched = [points[0] for points in matches.values() if points is not None]
    key_points = _sample_farthest_points(np.concatenate(matched or [first_features.points]))

    for view, column in np.ndindex(views, len(times)):
        axes = panel.add_subplot(grid[view, column])
        time = times[column]
        axes.imshow(sample["frames"][view, time], extent=(0, width, height, 0))
        title = f"view {view}, frame {time}"
        cameras = poses[view, [0, time]], intrinsics[view, [0, time]]
        if time == 0:
            axes.scatter(*key_points.T, color=COLORS(range(len(key_points))), edgecolor="white")
        elif (lines := epipolar.compute_epipolar_lines(key_points, *cameras)) is not None:
            for index, (a, b, c) in enumerate(lines):
                line_point = (-a * c, -b * c)
                axes.axline(
                    line_point,
                    (line_point[0] - b, line_point[1] + a),
                    color=COLORS(index),
                    linewidth=1,
                )
        if (points := matches.get((view, time))) is not None:
            title += f": {np.median(epipolar.compute_epipolar_errors(points, *cameras)):.2f} px"
        axes.set(xlim=(0, width), ylim=(height, 0), xticks=[], yticks=[])
        axes.set_title(title, fontsize=9)
    _draw_cameras(panel.add_subplot(grid[:, -1]), poses)


def _sample_farthest_points(points: np.ndarray) -> np.ndarray:
    """Selects up to `POINT_COUNT` of `points` [N, 2] by farthest-point sampling."""
    selected = points[len(points) // 2 :][:1]
    while 0 < len(selected) < min(POINT_COUNT, len(points)):
        distance = np.linalg.norm(points[:, None] - selected, axis=-1).min(axis=1)
        selected = np.vstack([selected, points[distance.argmax()]])
    return selected


def _draw_cameras(axes: Any, poses: np.ndarray) -> None:
    """Draws the positions and directions of `poses` [V, F, 4, 4] from above."""
    for view, path in enumerate(poses):
        x, z = path[:, [0, 2], 3].T
        forward = 0.2 * path[:, [0, 2], 2].T
        axes.plot(x, z, ".-", color=COLORS(view), label=f"view {view}")
        axes.quiver(x, z, *forward, color=COLORS(view), angles="xy", scale_units="xy", scale=1)
    axes.set(xlim=(-1.3, 1.3), ylim=(-1.3, 1.3), aspect=1, xlabel="right", ylabel="ahead")
    axes.set_title("cameras from above", fontsize=9)
    axes.legend(fontsize=8)
