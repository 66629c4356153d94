"""3D vectors as three arrays. With no axis of length three, their arithmetic fuses well."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Vec:
    """A batch of 3D vectors, whose components broadcast together."""

    x: Any
    y: Any
    z: Any

    @classmethod
    def from_array(cls, array: Array) -> "Vec":
        """Splits `array` [..., 3] into its components."""
        return cls(array[..., 0], array[..., 1], array[..., 2])

    def __add__(self, other: "Vec") -> "Vec":
        return Vec(self.x + other.x, self.y + other.y, self.z + other.z)

    def __sub__(self, other: "Vec") -> "Vec":
        return Vec(self.x - other.x, self.y - other.y, self.z - other.z)

    def __mul__(self, factor: Any) -> "Vec":
        return Vec(self.x * factor, self.y * factor, self.z * factor)

    def __truediv__(self, other: "Vec") -> "Vec":
        return Vec(self.x / other.x, self.y / other.y, self.z / other.z)

    @property
    def components(self) -> tuple[Any, Any, Any]:
        return self.x, self.y, self.z

    def dot(self, other: "Vec") -> Array:
        return self.x * other.x + self.y * other.y + self.z * other.z

    def rotate_about_y(self, angle: Array) -> "Vec":
        """Rotates by `angle` radians about the vertical axis."""
        cos, sin = jnp.cos(angle), jnp.sin(angle)
        return Vec(cos * self.x + sin * self.z, self.y, cos * self.z - sin * self.x)

    def to_y_up(self, pitch: Any) -> "Vec":
        """Converts from a camera's axes, pitched down by `pitch` radians, to y up and −z ahead."""
        cos, sin = jnp.cos(pitch), jnp.sin(pitch)
        return Vec(self.x, -(self.y * cos + self.z * sin), self.y * sin - self.z * cos)

    def lerp(self, other: "Vec", weight: Array) -> "Vec":
        """Interpolates linearly from this vector, at `weight` 0, to `other`, at 1."""
        return self + (other - self) * weight

    def where(self, condition: Array, otherwise: "Vec") -> "Vec":
        """Selects this vector where `condition` holds, and `otherwise` elsewhere."""
        pairs = zip(self.components, otherwise.components, strict=True)
        return Vec(*(jnp.where(condition, if_true, if_false) for if_true, if_false in pairs))
