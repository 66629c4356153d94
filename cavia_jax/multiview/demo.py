"""Compares the model's videos of a synthetic scene with the ray tracer's."""

import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from einops import rearrange
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from cavia_jax.cameras import Cameras, plots
from cavia_jax.cameras.resolve import resolve_cameras
from cavia_jax.data import synthetic
from cavia_jax.errors import CaviaError
from cavia_jax.io import media
from cavia_jax.io.outputs import create_output_directory
from cavia_jax.sampling.result import Result

COMPARISON_FILENAME = "demo.gif"
PLOT_FILENAME = "cameras.png"
TILE_PIXELS, GAP_PIXELS, HEADING_PIXELS = 192, 8, 28
DPI = 100


def render_ground_truth(
    scene_seed: int, cameras: Sequence[Cameras], size: tuple[int, int]
) -> np.ndarray:
    """Ray-traces the test scene `scene_seed` along `cameras`, as uint8 [V, F, *size, 3]."""
    if not 0 <= scene_seed < 2**31:
        raise CaviaError(f"A scene's seed is an integer from 0 to {2**31 - 1}, not {scene_seed}.")
    poses = np.stack([view.camera_to_world for view in cameras], dtype=np.float32)
    intrinsics = np.stack([view.intrinsics for view in cameras], dtype=np.float32)
    return np.asarray(
        synthetic.render_scene(synthetic.get_scene(scene_seed), poses, intrinsics, size)
    )


def scene_image(scene: int, size: tuple[int, int]) -> np.ndarray:
    """Returns the first frame, uint8 [*size, 3], of the synthetic test scene with seed `scene`."""
    return render_ground_truth(scene, resolve_cameras(["static"], 1, size), size)[0, 0]


def enlarged(images: np.ndarray, height: int) -> np.ndarray:
    """Upscales `images` [..., H, W, 3] by the largest integer factor that fits in `height`."""
    scale_factor = max(height // images.shape[-3], 1)
    return images.repeat(scale_factor, axis=-3).repeat(scale_factor, axis=-2)


def unused_folder(name: Path) -> Path:
    """Returns the first of name, name-2, name-3, … that does not exist."""
    numbered_paths = (name.with_name(f"{name.name}-{suffix}") for suffix in itertools.count(2))
    return next(
        path for path in itertools.chain([name], numbered_paths) if not os.path.lexists(path)
    )


def save_demo(result: Result, true_frames: np.ndarray, directory: Path) -> None:
    """Saves `result` in `directory`, with its comparison to `true_frames` and a camera plot."""
    with create_output_directory(directory) as output_directory:
        result.save(output_directory)
        media.write_gif(
            output_directory / COMPARISON_FILENAME, draw_comparison(result, true_frames), result.fps
        )
        plots.plot_cameras(result.cameras, result.record["cameras"], pivot=True).savefig(
            output_directory / PLOT_FILENAME
        )


def draw_comparison(result: Result, true_frames: np.ndarray) -> np.ndarray:
    """Returns a uint8 video with a row per view of `result`, `true_frames` and the cameras."""
    tiles = enlarged(np.stack([result.frames, true_frames]), TILE_PIXELS)
    frames, height, width = tiles.shape[2:5]
    padding = [(0, 0)] * 3 + [(0, GAP_PIXELS), (0, GAP_PIXELS), (0, 0)]
    tiles = np.pad(tiles, padding, constant_values=255)
    grid = rearrange(tiles, "column view f h w c -> f (view h) (column w) c")

    grid_right, plot_size = HEADING_PIXELS + grid.shape[2], max(grid.shape[1], 2 * TILE_PIXELS)
    figure = Figure(((grid_right + plot_size) / DPI, (HEADING_PIXELS + plot_size) / DPI), DPI)
    canvas, geometries = FigureCanvasAgg(figure), plots.build_path_geometries(result.cameras)

    def draw_text(text: str, x: float, y: float, **style: Any) -> None:
        x, y = x / (grid_right + plot_size), 1 - y / (HEADING_PIXELS + plot_size)
        figure.text(x, y, text, ha="center", va="center", parse_math=False, **style)

    for column, title in enumerate(("Generated", "Truth")):
        draw_text(
            title,
            HEADING_PIXELS + column * (width + GAP_PIXELS) + width / 2,
            HEADING_PIXELS / 2,
            size=11,
        )
    draw_text("Cameras", grid_right + plot_size / 2, HEADING_PIXELS / 2, size=11)
    for view, label in enumerate(result.record["cameras"]):
        y = HEADING_PIXELS + view * (height + GAP_PIXELS) + height / 2
        draw_text(
            plots.truncate_label(label, 22),
            HEADING_PIXELS / 2,
            y,
            color=geometries[view].color,
            rotation=90,
        )

    plot_fraction = plot_size / (grid_right + plot_size)
    axes = figure.add_axes((1 - plot_fraction, 0.03, plot_fraction * 0.93, 0.93), projection="3d")
    video = []
    for frame in range(frames):
        axes.clear()
        plots.draw_paths(axes, geometries, pivot=True, frame=frame)
        axes.tick_params(labelsize=7, pad=0)
        canvas.draw()
        image = np.array(canvas.buffer_rgba())[..., :3]
        image[HEADING_PIXELS : HEADING_PIXELS + grid.shape[1], HEADING_PIXELS:grid_right] = grid[
            frame
        ]
        video.append(image)
    return np.stack(video)
