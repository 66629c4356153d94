"""The page's previews: the cameras in 3D, which preview.js draws, and all views in one video."""

import json
from collections.abc import Sequence

import numpy as np
from matplotlib import font_manager
from PIL import Image, ImageDraw, ImageFont

from cavia_jax.cameras import Cameras, plots
from cavia_jax.multiview.demo import enlarged
from cavia_jax.sampling.result import Result

GRID_LINE_COUNT = 7
TILE_SIZE = 512  # pixels of each view in the video
TILE_GAP = 16
BACKGROUND = "#202024"


def render_path_preview(paths: Sequence[Cameras]) -> str:
    """Returns HTML that shows `paths` over a horizontal grid, with a dot at the pivot."""
    geometries = plots.build_path_geometries(paths)
    *horizontal_bounds, (floor, _) = plots.compute_bounds(geometries, pivot=True)
    x_values, y_values = (
        np.linspace(low, high, GRID_LINE_COUNT) for low, high in horizontal_bounds
    )
    grid = np.dstack(np.broadcast_arrays(x_values[:, None], y_values, floor))
    lines = [
        _format_polyline(row[[0, -1]], "grey", 1, 0.35) for row in (*grid, *grid.swapaxes(0, 1))
    ]
    lines.append(_format_polyline(plots.PIVOT[[0, 0]], "grey", 9))
    for geometry in geometries:
        lines += [
            _format_polyline(frustum, geometry.color, 1, 0.4)
            for frustum in geometry.select_frustums()[:-1]
        ]
        lines += [
            _format_polyline(geometry.frustums[-1], geometry.color, 2),
            _format_polyline(geometry.track, geometry.color, 3, is_track=True),
        ]
    legend = (
        f'<b style="color: {geometry.color}">View {view}</b>'
        for view, geometry in enumerate(geometries)
    )
    return (
        f'<camera-preview><svg role="img" aria-label="Camera paths">{"".join(lines)}</svg>'
        f'{"".join(legend)}<span class="note">Drag to turn. Orbits circle the dot.</span>'
        "</camera-preview>"
    )


def _format_polyline(
    points: np.ndarray, color: str, width: int, opacity: float = 1, is_track: bool = False
) -> str:
    """Returns an SVG polyline that holds `points` [N, 3], for preview.js to project."""
    css_class = "track" if is_track else ""
    return (
        f'<polyline class="{css_class}" data-points="{json.dumps(points.round(4).tolist())}" '
        f'stroke="{color}" stroke-width="{width}" opacity="{opacity}"/>'
    )


def tile_labeled_views(result: Result) -> np.ndarray:
    """Returns the views of `result` as one video [F, H, W, 3], labelled and in two columns."""
    tiles = enlarged(result.frames, TILE_SIZE)
    views, frames, height, width, _ = tiles.shape
    columns = min(views, 2)
    rows = -(-views // columns)
    font_size = max(width // 16, 12)
    cell_width = width + TILE_GAP
    cell_height = height + 2 * font_size
    background = Image.new("RGB", (columns * cell_width - TILE_GAP, rows * cell_height), BACKGROUND)
    font = ImageFont.truetype(font_manager.findfont("DejaVu Sans"), font_size)
    corners = [
        (view % columns * cell_width, view // columns * cell_height) for view in range(views)
    ]
    geometries = plots.build_path_geometries(result.cameras)
    for view, ((x, y), geometry) in enumerate(zip(corners, geometries, strict=True)):
        name = plots.truncate_label(f"View {view}: {result.record['cameras'][view]}", 26)
        draw = ImageDraw.Draw(background)
        draw.rectangle(
            (x, y + font_size / 2, x + font_size / 2, y + 1.5 * font_size), geometry.color
        )
        draw.text((x + font_size, y + font_size), name, "white", font, "lm")
    video = np.repeat(np.asarray(background)[None], frames, axis=0)
    for (x, y), tile in zip(corners, tiles, strict=True):
        video[:, y + 2 * font_size : y + cell_height, x : x + width] = tile
    return video
