"""Posed images for tests, generated independently of the package's geometry code."""

import dataclasses
from dataclasses import dataclass
from functools import partial

import cv2
import numpy as np
from PIL import Image
from scipy.spatial.transform import Rotation

from cavia_jax.cameras import Cameras
from cavia_jax.data.clip import Clip, Scene, View


@dataclass(frozen=True)
class Footage:
    """Images with their ground-truth cameras."""

    images: list
    poses: np.ndarray  # camera-to-world, OpenCV axes
    intrinsics: np.ndarray  # in pixels, the first centred at 0.5

    @property
    def size(self):
        return self.images[0].size

    @property
    def cameras(self):
        return Cameras(
            self.poses, np.diag([1 / self.size[0], 1 / self.size[1], 1]) @ self.intrinsics
        )

    def with_poses(self, poses):
        return dataclasses.replace(self, poses=poses)

    def to_scene(self, name="scene"):
        return Scene(name, partial(list, [Clip([View(self.images, self.cameras)])]))


def sample_poses(rng, count):
    """Returns `count` random camera-to-world poses [count, 4, 4]."""
    poses = np.tile(np.eye(4), (count, 1, 1))
    poses[:, :3, :3] = Rotation.random(count, rng).as_matrix()
    poses[:, :3, 3] = rng.normal(size=(count, 3))
    return poses


def render_room(frames=8, width=320, height=240):
    """Renders a camera that moves and rotates inside a textured cube, in a random world frame."""
    rng = np.random.default_rng(0)
    texture = rng.integers(256, size=(90, 90, 3), dtype=np.uint8)
    texture = cv2.resize(texture, (900, 900), interpolation=cv2.INTER_CUBIC)
    intrinsics = np.array(
        [[0.6 * width, 0, 0.53 * width], [0, 0.6 * width, 0.48 * height], [0, 0, 1]]
    )
    pixels = np.dstack(
        [*np.meshgrid(np.arange(width), np.arange(height)), np.ones((height, width))]
    )
    rays = (pixels + np.array([0.5, 0.5, 0])) @ np.linalg.inv(intrinsics).T
    images, poses = [], np.tile(np.eye(4), (frames, 1, 1))
    for pose, t in zip(poses, np.linspace(0, 1, frames), strict=True):
        pose[:3, :3] = Rotation.from_euler(
            "yxz", [45 - 30 * t, 20 + 8 * t, 9 * t], True
        ).as_matrix()
        pose[:3, 3] = [0.6 * t - 0.5, 0.2 * t * t, -0.3 - 0.2 * t]
        directions = rays @ pose[:3, :3].T
        distance = ((np.sign(directions) - pose[:3, 3]) / directions).min(axis=-1, keepdims=True)
        x, y, z = np.moveaxis(pose[:3, 3] + distance * directions, -1, 0).astype(np.float32)
        texture_coordinates = 450 + 220 * (x - 0.9 * z), 450 + 220 * (y + 0.5 * x + 0.5 * z)
        images.append(Image.fromarray(cv2.remap(texture, *texture_coordinates, cv2.INTER_LINEAR)))
    return Footage(images, sample_poses(rng, 1) @ poses, intrinsics)


def make_indexed_image(index, size=16, tint=0):
    """Returns a flat image whose red and green encode `index`, in steps that survive JPEG."""
    return Image.new("RGB", (size, size), (index % 20 * 12, index // 20 * 12, tint))


def read_frame_indices(frames):
    """Decodes the indices of `frames` [..., H, W, 3] from `make_indexed_image`."""
    red, green, _ = np.moveaxis(np.rint(np.mean(frames, axis=(-3, -2)) / 12).astype(int), -1, 0)
    return red + 20 * green


def make_indexed_clip(length, kind="static", views=1, tint=0, seed=0, size=32):
    """Returns a clip whose frame i of view v encodes v·length + i, with a random camera each."""
    rng = np.random.default_rng(seed)
    poses = sample_poses(rng, views * length).reshape(views, length, 4, 4)
    poses[:, 0] = poses[0, 0]
    intrinsics = np.tile([[1, 0, 0.5], [0, 1, 0.5], [0, 0, 1]], (views, length, 1, 1))
    intrinsics[..., 0, 0] = intrinsics[..., 1, 1] = rng.uniform(0.5, 2, (views, length))
    frames = [make_indexed_image(index, size, tint) for index in range(views * length)]
    return Clip(
        [
            View(frames[view * length :][:length], Cameras(poses[view], intrinsics[view]))
            for view in range(views)
        ],
        kind,
    )


def make_scenes(*clips, split=None, prefix="scene"):
    """Returns one scene for each of `clips`, named `prefix` and its index."""
    return [Scene(f"{prefix}{n}", partial(list, [clip]), split) for n, clip in enumerate(clips)]
