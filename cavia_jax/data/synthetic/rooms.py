"""Static rooms with their depth, each with a random layout, focal length and textures.

The world has y up and its origin at the first camera.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from cavia_jax.cameras.rays import compute_ray_directions
from cavia_jax.data.clip import Batch
from cavia_jax.data.synthetic.paths import derive_sample_keys, sample_paths
from cavia_jax.data.synthetic.render import (
    MISS_DISTANCE,
    Shape,
    compute_hit_distance,
    fusion_barrier,
)
from cavia_jax.data.synthetic.textures import compute_texture, hash_integers
from cavia_jax.data.synthetic.vectors import Vec

BALL_COUNT = 3
BOX_COUNT = 5
OBJECT_COUNT = BALL_COUNT + BOX_COUNT
CLEARANCE = 1.7  # no path goes farther from the first camera, and no object is nearer
VIEW_CORRELATION = 0.6  # the fraction of samples whose views overlap, and so must agree


class Room(NamedTuple):
    """The parameters of one room."""

    low: Array  # the minimum and maximum corners
    high: Array
    pitch: Array  # of the first camera, downwards
    heading: Array
    zoom: Array
    sun: Array
    centers: Array  # a row for each object, the ellipsoids first
    radii: Array
    headings: Array
    seed: Array


def sample_room(key: Array) -> Room:
    """Samples a room's walls, objects, lighting and first camera from `key`."""
    # One draw for everything: each call to the generator costs a second of compiling.
    draws = jax.random.uniform(key, (11, OBJECT_COUNT))
    azimuth, distance_draw, elevation, yaw, presence, size = draws[:6]
    sides = draws[6:9].T
    walls, (height, ceiling, pitch, heading, zoom, sun, seed, _) = draws[9:]
    low = -jnp.array([2.2 * 16 ** walls[0] ** 2, 1.4 + 0.9 * height, 3 * 14 ** walls[1] ** 1.5])
    high = jnp.array([2.2 * 16 ** walls[2] ** 2, 1.7 * 12**ceiling**1.5, 3.0])

    heading = 1.4 * (heading - 0.5)
    radii = 0.25 * 4 ** size[:, None] * 3.5 ** (sides - 0.5)
    distance = CLEARANCE + jnp.hypot(radii[:, 0], radii[:, 2]) + 0.2 * 25**distance_draw
    azimuth = 2.2 * (azimuth - 0.5) - heading
    center_y = low[1] + radii[:, 1] + 2.5 * jnp.maximum(elevation - 0.4, 0)
    center_y = jnp.where(presence < 0.3 + walls[3], center_y, 1e3)  # absent objects go outside
    centers = jnp.stack(
        [distance * jnp.sin(azimuth), center_y, -distance * jnp.cos(azimuth)], axis=-1
    )
    sun = jnp.array([0.6 * jnp.cos(7 * sun), 0.8, 0.6 * jnp.sin(7 * sun)])
    pitch = np.radians(35) * (pitch - 0.3)
    zoom = 2 ** (1.2 * zoom - 0.4)
    seed = (seed * 2**23).astype(int)
    return Room(low, high, pitch, heading, zoom, sun, centers, radii, jnp.pi * yaw, seed)


@partial(jax.jit, static_argnames=("split", "views", "frames", "size", "all_depths"))
def generate_samples(
    sample_indices: Array,
    *,
    views: int,
    frames: int,
    size: tuple[int, int],
    seed: int = 0,
    split: str = "test",
    all_depths: bool = False,
) -> Batch:
    """Renders one room for each of `sample_indices`; see `synthetic.generate_samples`.

    The batch also has "depth": [B, V, 1, H, W] of the first frame, or of all F if `all_depths`.
    """

    def generate_sample(sample_index: Array) -> Batch:
        room_key, path_key = derive_sample_keys(sample_index, seed, split)
        room = sample_room(room_key)
        poses, intrinsics = sample_paths(path_key, views, frames, size, 0.3, VIEW_CORRELATION)
        intrinsics = intrinsics.at[..., (0, 1), (0, 1)].multiply(room.zoom)
        room, poses, intrinsics = fusion_barrier((room, poses, intrinsics))
        pixels, depth = _render_room(room, poses, intrinsics, size)
        return {
            "frames": pixels,
            "depth": depth if all_depths else depth[:, :1],
            "camera_to_world": poses,
            "intrinsics": intrinsics,
        }

    return jax.vmap(generate_sample)(sample_indices)


def _render_room(
    room: Room, poses: Array, intrinsics: Array, size: tuple[int, int]
) -> tuple[Array, Array]:
    """Returns uint8 frames [V, F, H, W, 3] and depth [V, F, H, W] of `room`.

    One ray per pixel suffices, because the textures are prefiltered.
    """
    origin, direction = _compute_rays(room, poses, intrinsics, size)
    distance, object_index = fusion_barrier(_trace_rays(room, origin, direction))

    # The room is the last object: a box that is seen from inside.
    def gather_by_object(values: Array, room_value: Array) -> Vec:
        return Vec(
            *(jnp.append(values[:, axis], room_value[axis])[object_index] for axis in range(3))
        )

    center = gather_by_object(room.centers, (room.high + room.low) / 2)
    radii = gather_by_object(room.radii, (room.high - room.low) / 2)
    heading = jnp.append(room.headings, 0)[object_index]
    point = (origin + direction * distance - center).rotate_about_y(-heading)
    unit = point / radii
    x, y, z = (jnp.abs(part) for part in unit.components)
    face = jnp.where(x > jnp.maximum(y, z), 0, jnp.where(y > z, 1, 2))
    face_normal = Vec(
        *(jnp.sign(part) * (face == axis) for axis, part in enumerate(unit.components))
    )
    normal = (unit / radii).where(object_index < BALL_COUNT, face_normal)
    normal = (normal * jax.lax.rsqrt(normal.dot(normal))).rotate_about_y(heading)
    normal = normal * jnp.where(object_index == OBJECT_COUNT, -1, 1)

    u = jnp.where(face == 0, point.z, point.x)
    v = jnp.where(face == 1, point.z, point.y)
    wall = jnp.where(object_index == OBJECT_COUNT, face_normal.dot(Vec(1, 2, 3)), 0)
    slant = jnp.maximum(jnp.abs(normal.dot(direction)), 0.02) ** 0.7
    pixel_size = 0.9 * distance / (intrinsics[..., 0, 0, None, None] * size[1] * slant)
    light = 0.95 + 0.2 * normal.dot(Vec.from_array(room.sun))
    material, u, v, pixel_size, light = fusion_barrier(
        (hash_integers(room.seed, object_index, wall), u, v, pixel_size, light)
    )
    color = fusion_barrier(
        compute_texture(material, hash_integers(room.seed), u, v, pixel_size) * light
    )
    pixels = jnp.rint(255 * jnp.clip(jnp.stack(color.components, axis=-1), 0, 1)).astype(jnp.uint8)
    forward = (
        Vec.from_array(poses[..., None, None, :3, 2])
        .to_y_up(room.pitch)
        .rotate_about_y(room.heading)
    )
    return pixels, distance * direction.dot(forward)


def _compute_rays(
    room: Room, poses: Array, intrinsics: Array, size: tuple[int, int]
) -> tuple[Vec, Vec]:
    """Returns the world-space origin and unit direction of each pixel's ray."""

    def to_world(v: Vec) -> Vec:
        return v.to_y_up(room.pitch).rotate_about_y(room.heading)

    origin = to_world(Vec.from_array(poses[..., None, None, :3, 3]))
    return fusion_barrier(
        (origin, to_world(Vec.from_array(compute_ray_directions(poses, intrinsics, *size))))
    )


def _trace_rays(room: Room, origin: Vec, direction: Vec) -> tuple[Array, Array]:
    """Returns each ray's hit distance and object index. The walls have index `OBJECT_COUNT`."""
    nearest = jnp.float32(MISS_DISTANCE)
    for axis, (start, step) in enumerate(zip(origin.components, direction.components, strict=True)):
        gap = jnp.where(step > 0, room.high[axis] - start, start - room.low[axis])
        nearest = jnp.minimum(nearest, jnp.maximum(gap, 0.05) / (jnp.abs(step) + 1e-9))

    def intersect_object(
        is_ball: bool, index: Array, hit: tuple[Array, Array]
    ) -> tuple[Array, Array]:
        # In a coordinate frame where the object is the unit ball or cube.
        radii = Vec.from_array(room.radii[index])
        yaw = -room.headings[index]
        start = (origin - Vec.from_array(room.centers[index])).rotate_about_y(yaw) / radii
        step = direction.rotate_about_y(yaw) / radii
        inverse_length = jax.lax.rsqrt(step.dot(step))
        unit = Shape(Vec(0.0, 0.0, 0.0), jnp.float32(0), jnp.float32(1), is_ball)
        distance = compute_hit_distance(unit, start, step * inverse_length) * inverse_length
        return jnp.minimum(hit[0], distance), jnp.where(distance < hit[0], index, hit[1])

    hit = nearest, jnp.full(nearest.shape, OBJECT_COUNT)
    hit = jax.lax.fori_loop(0, BALL_COUNT, partial(intersect_object, True), hit)
    return jax.lax.fori_loop(BALL_COUNT, OBJECT_COUNT, partial(intersect_object, False), hit)
