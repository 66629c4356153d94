"""Camera paths. Poses are camera-to-world with OpenCV axes (x right, y down, z forward)."""

from cavia_jax.cameras.files import read_cameras
from cavia_jax.cameras.path import Cameras, pinhole
from cavia_jax.cameras.scale import normalize_paths

__all__ = ["Cameras", "normalize_paths", "pinhole", "read_cameras"]
