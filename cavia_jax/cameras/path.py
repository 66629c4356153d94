"""Camera paths, and the operations that convert them to the model's coordinate frame."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cavia_jax.errors import CaviaError

# In a path's own units: metres, or a reconstruction's, whose scenes span a few units.
MAX_JITTER_DISTANCE = 2e-2  # a noisy path that goes farther is not treated as stationary
MAX_ROUNDING_DISTANCE = 1e-5  # the same limit, for paths too short to estimate their noise
ROTATION_TOLERANCE = 2e-2  # accepts matrices rounded to two decimals


def pinhole(fx: ArrayLike, fy: ArrayLike, cx: ArrayLike = 0.5, cy: ArrayLike = 0.5) -> np.ndarray:
    """Builds normalised pinhole intrinsics. The arguments broadcast together.

    Args:
        fx: the horizontal focal length, as a fraction of the image's width.
        fy: the vertical focal length, as a fraction of its height.
        cx: the principal point's x, as a fraction of the width.
        cy: the principal point's y, as a fraction of the height.

    Returns:
        Float64 intrinsic matrices [..., 3, 3].
    """
    values = np.stack(np.broadcast_arrays(fx, 0, cx, 0, fy, cy, 0, 0, 1), axis=-1)
    return values.reshape(*values.shape[:-1], 3, 3).astype(np.float64)


def get_center_crop_matrix(aspect: float, size: tuple[int, int]) -> np.ndarray:
    """Returns the [3, 3] map from normalised image coordinates to those of a centre crop.

    `aspect` is the image's width over height. The crop is the largest with the aspect ratio of
    `size` (height, width).
    """
    aspect_ratio_quotient = aspect / (size[1] / size[0])
    zoom_x, zoom_y = max(aspect_ratio_quotient, 1), max(1 / aspect_ratio_quotient, 1)
    return pinhole(zoom_x, zoom_y, (1 - zoom_x) / 2, (1 - zoom_y) / 2)


def find_invalid_camera(poses: np.ndarray, intrinsics: np.ndarray) -> tuple[int, str] | None:
    """Returns (index, reason) for the first invalid camera, or None if all are valid.

    `poses` is [F, 4, 4], and `intrinsics` is normalised [F, 3, 3].
    """
    finite = np.isfinite(poses).all((1, 2)) & np.isfinite(intrinsics).all((1, 2))
    rotations = np.where(finite[:, None, None], poses[:, :3, :3], np.eye(3))
    orthogonality_error = np.abs(rotations @ rotations.swapaxes(1, 2) - np.eye(3)).max((1, 2))
    invalid_masks = {
        "a value is NaN or infinite": ~finite,
        "the pose's 3×3 part is not a rotation": orthogonality_error > ROTATION_TOLERANCE,
        "the pose is a reflection (determinant −1), not a rotation": np.linalg.det(rotations) < 0,
        "the pose's last row is not 0 0 0 1": np.abs(poses[:, 3] - [0, 0, 0, 1]).max(1) > 1e-4,
        "a focal length is not positive": (intrinsics[:, [0, 1], [0, 1]] <= 0).any(1),
        "the intrinsics look like pixels, not fractions of the width and height": (
            np.abs(intrinsics[:, :2, 2]).max(1) > 4
        ),
    }
    problems = [
        (int(mask.argmax()), reason) for reason, mask in invalid_masks.items() if mask.any()
    ]
    return min(problems, key=lambda problem: problem[0], default=None)


@dataclass(frozen=True, eq=False, init=False)
class Cameras:
    """A camera path, with one camera per frame. `len` counts frames, and indexing selects them.

    Args:
        camera_to_world: poses [F, 4, 4], with OpenCV axes.
        intrinsics: [F, 3, 3], in fractions of the width and height; the image spans 0 to 1.
            One [3, 3] matrix may be given for all frames.

    Raises:
        CaviaError: if a shape is wrong, a pose is not rigid, or the intrinsics are invalid.
    """

    camera_to_world: np.ndarray
    intrinsics: np.ndarray

    def __init__(self, camera_to_world: ArrayLike, intrinsics: ArrayLike) -> None:
        poses = np.array(camera_to_world, np.float64)
        matrices = np.array(intrinsics, np.float64)
        if poses.shape[1:] != (4, 4) or not len(poses):
            raise CaviaError(f"camera_to_world must be [F, 4, 4], not {list(poses.shape)}.")
        if matrices.shape == (3, 3):
            matrices = np.repeat(matrices[None], len(poses), axis=0)
        if matrices.shape != (len(poses), 3, 3):
            raise CaviaError(
                f"intrinsics must be [{len(poses)}, 3, 3], not {list(matrices.shape)}."
            )
        if problem := find_invalid_camera(poses, matrices):
            index, reason = problem
            raise CaviaError(f"Camera {index}: {reason}.")
        object.__setattr__(self, "camera_to_world", poses)
        object.__setattr__(self, "intrinsics", matrices)

    def __len__(self) -> int:
        return len(self.camera_to_world)

    def __getitem__(self, frames: Any) -> "Cameras":
        indices = np.atleast_1d(np.arange(len(self))[frames])
        return Cameras(self.camera_to_world[indices], self.intrinsics[indices])

    @property
    def positions(self) -> np.ndarray:
        """The camera centres [F, 3], in world coordinates."""
        return self.camera_to_world[:, :3, 3]

    @property
    def max_distance(self) -> float:
        """The largest distance of a camera from the origin."""
        return float(np.linalg.norm(self.positions, axis=-1).max())

    @property
    def aspect(self) -> float:
        """Width over height of the image that the intrinsics describe, if its pixels are square."""
        return float(self.intrinsics[0, 1, 1] / self.intrinsics[0, 0, 0])

    def relative(self, origin: "Cameras | None" = None) -> "Cameras":
        """Returns the path in the coordinate frame of a first camera.

        Args:
            origin: the path whose first camera that is. The default is this path.

        Returns:
            The same cameras, with that one at the identity.
        """
        origin_pose = (origin or self).camera_to_world[0]
        poses = np.linalg.inv(origin_pose) @ self.camera_to_world
        if np.array_equal(self.camera_to_world[0], origin_pose):
            poses[0] = np.eye(4)
        # Rounding in a file leaves rotations slightly skewed, and a product doubles that.
        u, _, vt = np.linalg.svd(poses[:, :3, :3])
        poses[:, :3, :3] = u @ vt
        return Cameras(poses, self.intrinsics)

    def scaled(self, factor: float) -> "Cameras":
        """Returns the path with every position multiplied by `factor`."""
        poses = self.camera_to_world.copy()
        poses[:, :3, 3] *= factor
        return Cameras(poses, self.intrinsics)

    def cropped(self, size: tuple[int, int], aspect: float | None = None) -> "Cameras":
        """Adjusts the intrinsics to the largest centre crop with the aspect ratio of `size`.

        Args:
            size: the crop's (height, width).
            aspect: the original image's width over height. The default assumes square pixels.

        Returns:
            The same poses, with the crop's intrinsics.
        """
        crop = get_center_crop_matrix(aspect or self.aspect, size)
        return Cameras(self.camera_to_world, crop @ self.intrinsics)

    def resampled(self, frames: int) -> "Cameras":
        """Resamples the path along a spline through its cameras.

        Args:
            frames: the number of cameras to return.

        Returns:
            Cameras at even intervals from the first to the last.
        """
        if frames == len(self):
            return self
        if len(self) == 1:
            return self[np.zeros(frames, int)]
        from scipy.interpolate import CubicSpline, PchipInterpolator
        from scipy.spatial.transform import Rotation, RotationSpline

        source_times = np.linspace(0, 1, len(self))
        target_times = np.linspace(0, 1, frames)
        poses = np.tile(np.eye(4), (frames, 1, 1))
        rotations = Rotation.from_matrix(self.camera_to_world[:, :3, :3])
        poses[:, :3, :3] = RotationSpline(source_times, rotations)(target_times).as_matrix()
        poses[:, :3, 3] = CubicSpline(source_times, self.positions, bc_type="natural")(target_times)
        # This spline never overshoots, so focal lengths stay positive.
        return Cameras(poses, PchipInterpolator(source_times, self.intrinsics)(target_times))


def is_stationary(relative_path: Cameras) -> bool:
    """Returns whether `relative_path`, which starts at the origin, moves only by noise.

    That is, its steps change by more than their length, and it goes no farther than that explains.
    """
    steps = np.linalg.norm(np.diff(relative_path.positions, 1, axis=0), axis=-1)
    step_changes = np.linalg.norm(np.diff(relative_path.positions, 2, axis=0), axis=-1)
    if len(step_changes) < 2:
        return relative_path.max_distance < MAX_ROUNDING_DISTANCE
    is_noisy = step_changes.mean() >= steps.mean()
    return bool(
        is_noisy and relative_path.max_distance <= min(3 * step_changes.max(), MAX_JITTER_DISTANCE)
    )


@dataclass(frozen=True)
class Unit:
    """A model's unit of length. The default is the presets' unit: the pivot is at depth 3."""

    normalized: bool = False  # the model has only seen paths whose farthest camera is at `reach`
    reach: float = 1.0  # one unit of a preset, or a whole normalised path, in the model's units

    def __post_init__(self) -> None:
        if not 0 < self.reach < math.inf:
            raise CaviaError(f"A unit's reach must be a positive number, not {self.reach}.")
