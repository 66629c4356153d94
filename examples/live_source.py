"""A data source that makes its samples when they are asked for: a camera slides past a poster.

cavia train --config=examples/live_source.py
"""

import numpy as np
from ml_collections import ConfigDict

from cavia_jax.cameras import pinhole
from cavia_jax.configs import smoke
from cavia_jax.data.clip import LiveSource

DISTANCE, FOCAL = 3.0, 0.9  # in the cameras' units, and as a fraction of the width


def posters(
    sample_indices: np.ndarray,
    *,
    views: int,
    frames: int,
    size: tuple[int, int],
    seed: int,
    split: str,
) -> dict[str, np.ndarray]:
    """Returns one clip of a striped poster for each of `sample_indices`."""
    height, width = size

    def render_sample(sample_index: int) -> dict[str, np.ndarray]:
        # The arguments seed every random draw, so a resumed run sees the same data.
        rng = np.random.default_rng([seed, split == "test", sample_index])
        poses = np.tile(np.eye(4, dtype=np.float32), (views, frames, 1, 1))
        poses[..., 0, 3] = rng.uniform(-1, 1, (views, 1)) * np.linspace(0, 1, frames)

        column_offsets = DISTANCE / FOCAL * ((np.arange(width) + 0.5) / width - 0.5)
        poster_x = poses[..., 0, 3, None, None, None] + column_offsets[:, None]
        stripes = np.sin(rng.uniform(1, 4, 3) * poster_x + rng.uniform(0, 7, 3))
        intrinsics = pinhole(FOCAL, FOCAL * width / height).astype(np.float32)
        return {
            "frames": (127.5 * (1 + stripes)).astype(np.uint8).repeat(height, axis=2),
            "camera_to_world": poses,
            "intrinsics": np.tile(intrinsics, (views, frames, 1, 1)),
        }

    samples = [render_sample(sample_index) for sample_index in sample_indices]
    return {key: np.stack([item[key] for item in samples]) for key in samples[0]}


def get_config() -> ConfigDict:
    config = smoke.get_config()
    config.live_sources = {"posters": LiveSource("static", posters)}
    config.sources = {"posters": 1.0}
    return config
