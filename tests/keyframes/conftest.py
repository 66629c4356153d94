from functools import partial

import numpy as np
import pytest
from PIL import Image

from cavia_jax.cameras import Cameras
from cavia_jax.data.builder import BuildSettings, build_store
from cavia_jax.data.clip import Clip, Scene, View


def read_indexed_clips(length, kind):
    """Frames whose grey level is twice their number show what a sample took."""
    frames = [Image.new("RGB", (32, 32), (2 * index,) * 3) for index in range(length)]
    if kind == "photos":  # photo n hides its top 4n rows
        masks = [Image.fromarray(np.indices((32, 32))[0] >= 4 * n) for n in range(length)]
        return [Clip([View(frames, masks=masks)], kind)]
    intrinsics = np.array([[1, 0, 0.5], [0, 1, 0.5], [0, 0, 1]])
    cameras = Cameras(np.tile(np.eye(4), (length, 1, 1)), np.tile(intrinsics, (length, 1, 1)))
    return [Clip([View(frames, cameras)], kind)]


@pytest.fixture(scope="session")
def data_dir(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    sets = {"long": [110], "short": [16], "mixed": [20, 40], "photos": [5], "photos-few": [2]}
    for name, lengths in sets.items():
        kind = "photos" if "photos" in name else "static"
        scenes = [Scene(str(n), partial(read_indexed_clips, n, kind), "train") for n in lengths]
        build_store(scenes, root / name, BuildSettings(size=(32, 32)))
    return str(root)
