"""The camera of each image in a camera file, converted to the package's convention."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cavia_jax.cameras.path import ROTATION_TOLERANCE, Cameras, find_invalid_camera
from cavia_jax.errors import CaviaError


@dataclass(frozen=True)
class Distortion:
    """OpenCV's coefficients: k1 k2 p1 p2 k3 k4 k5 k6, or k1 k2 k3 k4 of a fisheye."""

    coefficients: tuple[float, ...]
    fisheye: bool = False

    @classmethod
    def from_named_coefficients(
        cls, values: dict[str, float], fisheye: bool
    ) -> "Distortion | None":
        """Builds it from `values` such as {"k1": 0.1}. Returns None for an undistorted pinhole."""
        names = "k1 k2 k3 k4" if fisheye else "k1 k2 p1 p2 k3 k4 k5 k6"
        coefficients = tuple(values.get(name, 0.0) for name in names.split())
        return cls(coefficients, fisheye) if fisheye or any(coefficients) else None


@dataclass(frozen=True, eq=False)
class PosedImage:
    """The name and camera of one image."""

    image: str
    location: str  # the file and line, for error messages
    camera_to_world: np.ndarray
    intrinsics: np.ndarray
    aspect: float | None = None  # width over height of the calibrated image
    distortion: Distortion | None = None


def get_natural_sort_key(name: str) -> list[str | int]:
    """Returns a sort key for `name` that puts frame_9 before frame_10."""
    parts = re.split(r"(\d+)", name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def to_cameras(posed_images: Sequence[PosedImage]) -> Cameras:
    """Stacks `posed_images` into a path. An error names the invalid camera's file and line."""
    poses = np.array([posed_image.camera_to_world for posed_image in posed_images])
    intrinsics = np.array([posed_image.intrinsics for posed_image in posed_images])
    check_cameras(poses, intrinsics, [posed_image.location for posed_image in posed_images])
    return Cameras(poses, intrinsics)


def check_cameras(poses: np.ndarray, intrinsics: np.ndarray, locations: Sequence[str]) -> None:
    """Raises CaviaError at the entry of `locations` that belongs to the first invalid camera."""
    if problem := find_invalid_camera(poses, intrinsics):
        index, reason = problem
        raise CaviaError(f"{locations[index]}: {reason}.")


def to_homogeneous(poses: np.ndarray) -> np.ndarray:
    """Appends the row 0 0 0 1 to `poses` [..., 3, 4]."""
    last_row = np.broadcast_to([0.0, 0.0, 0.0, 1.0], (*poses.shape[:-2], 1, 4))
    return np.concatenate([poses, last_row], axis=-2)


def quaternion_to_matrix(quaternion: np.ndarray, location: str) -> np.ndarray:
    """Returns the rotation [3, 3] of the unit `quaternion` (w, x, y, z). Errors name `location`."""
    from scipy.spatial.transform import Rotation

    if abs(np.linalg.norm(quaternion) - 1) > ROTATION_TOLERANCE:
        raise CaviaError(f"{location}: the quaternion's length is not 1: it is not a rotation.")
    return Rotation.from_quat(quaternion, scalar_first=True).as_matrix()


def quaternions_to_poses(
    quaternions: np.ndarray, positions: np.ndarray, locations: Sequence[str]
) -> np.ndarray:
    """Returns poses [F, 4, 4] from `quaternions` (w, x, y, z) and `positions` at `locations`."""
    rotations = np.array(list(map(quaternion_to_matrix, quaternions, locations)))
    return to_homogeneous(np.concatenate([rotations, positions[..., None]], axis=-1))


def from_world_to_camera(
    poses: np.ndarray, intrinsics: np.ndarray, locations: Sequence[str]
) -> Cameras:
    """Returns cameras from world-to-camera `poses` [F, 3, 4], validated before inversion."""
    check_cameras(to_homogeneous(poses), intrinsics, locations)
    return Cameras(np.linalg.inv(to_homogeneous(poses)), intrinsics)
