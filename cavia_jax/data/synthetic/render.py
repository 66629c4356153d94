"""The ray tracer: one bounce, hard shadows, four rays per pixel."""

import functools
import itertools
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from einops import reduce
from jaxtyping import Array, Float, UInt8

from cavia_jax.cameras.moves import PIVOT_DEPTH
from cavia_jax.cameras.rays import compute_ray_directions
from cavia_jax.data.synthetic.scene import BALL_COUNT, WALL_RADIUS, SyntheticScene
from cavia_jax.data.synthetic.vectors import Vec

# The first camera has the same pose in every scene, looking down at the shapes.
CAMERA_HEIGHT = 1.7
CAMERA_PITCH = np.radians(24)
SUN_DIRECTION = Vec(*(np.array([0.45, 0.8, 0.4]) / np.linalg.norm([0.45, 0.8, 0.4])).tolist())
TILE_SIZE = 0.9
MISS_DISTANCE = 1e9  # of a ray that hits nothing


# Ends a fused kernel, so that XLA does not repeat one stage's work inside each part of the next.
fusion_barrier = jax.lax.optimization_barrier


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Shape:
    """One shape at each frame's time."""

    center: Vec
    heading: Array
    radius: Array
    is_ball: bool = field(metadata={"static": True})


class Hit(NamedTuple):
    """The intersection of each ray with a surface."""

    distance: Array
    normal: Vec
    color: Vec
    texture_point: Vec  # travels with the surface


@functools.partial(jax.jit, static_argnames="size")
def render_scene(
    scene: SyntheticScene,
    camera_to_world: Float[Array, "*views frame 4 4"],
    intrinsics: Float[Array, "*views frame 3 3"],
    size: tuple[int, int],
) -> UInt8[Array, "*views frame height width 3"]:
    """Renders `scene` at `size` (height, width), from poses relative to its first camera.

    The frames span the scene's motion from start to end.
    """
    scene, camera_to_world, intrinsics = fusion_barrier((scene, camera_to_world, intrinsics))
    origin, direction, shapes = _make_rays_and_shapes(
        scene, camera_to_world, intrinsics, 2 * size[0], 2 * size[1]
    )
    hits = [
        _intersect_shape(shape, scene.colors[i], origin, direction)
        for i, shape in enumerate(shapes)
    ]
    hit = fusion_barrier(
        functools.reduce(_select_nearer_hit, hits, _intersect_backdrop(scene, origin, direction))
    )

    shadow_origin = origin + direction * hit.distance + hit.normal * 1e-3
    sunlit = functools.reduce(
        jnp.logical_and,
        (
            compute_hit_distance(shape, shadow_origin, SUN_DIRECTION) == MISS_DISTANCE
            for shape in shapes
        ),
    )
    light = 0.6 + 0.5 * sunlit * jnp.maximum(hit.normal.dot(SUN_DIRECTION), 0)
    pixel_size = hit.distance / (intrinsics[..., 0, 0, None, None] * size[1])
    color = hit.color * (
        light * _compute_grain(hit.texture_point + Vec.from_array(scene.grain), pixel_size)
    )

    channels = [
        reduce(c, "... (h 2) (w 2) -> ... h w", "mean") for c in fusion_barrier(color).components
    ]
    return jnp.rint(255 * jnp.clip(jnp.stack(channels, axis=-1), 0, 1)).astype(jnp.uint8)


@functools.partial(jax.jit, static_argnames="size")
def render_shape_ids(
    scene: SyntheticScene, camera_to_world: Array, intrinsics: Array, size: tuple[int, int]
) -> Array:
    """Returns the shape's index at each pixel centre [..., F, H, W], or −1 for the backdrop."""
    origin, direction, shapes = _make_rays_and_shapes(scene, camera_to_world, intrinsics, *size)
    distances = [compute_hit_distance(shape, origin, direction) for shape in shapes]
    return (
        jnp.stack([_intersect_backdrop(scene, origin, direction).distance, *distances]).argmin(0)
        - 1
    )


def _make_rays_and_shapes(
    scene: SyntheticScene, camera_to_world: Array, intrinsics: Array, height: int, width: int
) -> tuple[Vec, Vec, list[Shape]]:
    """Returns a pixel grid's world-space ray origins and directions, and the animated shapes."""
    start = Vec(0.0, CAMERA_HEIGHT, PIVOT_DEPTH * np.cos(CAMERA_PITCH))
    origin = Vec.from_array(camera_to_world[..., None, None, :3, 3]).to_y_up(CAMERA_PITCH) + start
    direction = Vec.from_array(compute_ray_directions(camera_to_world, intrinsics, height, width))
    direction = direction.to_y_up(CAMERA_PITCH)
    time = jnp.linspace(0, 1, camera_to_world.shape[-3])[:, None, None]
    shapes = []
    for i in range(len(scene.radius)):
        x, z = (scene.position[i, axis] + scene.slide[i, axis] * time for axis in (0, 1))
        y = scene.radius[i] + scene.hop[i] * 4 * time * (1 - time)
        heading = scene.heading[i] + scene.spin[i] * time
        shapes.append(Shape(Vec(x, y, z), heading, scene.radius[i], is_ball=i < BALL_COUNT))
    return fusion_barrier((origin, direction, shapes))


def compute_hit_distance(shape: Shape, origin: Vec, direction: Vec) -> Array:
    """Returns the distance along each unit ray to `shape`, or `MISS_DISTANCE`."""
    offset = origin - shape.center
    if shape.is_ball:
        closest_approach = -offset.dot(direction)
        half_chord_squared = shape.radius**2 - offset.dot(offset) + closest_approach**2
        entry = closest_approach - jnp.sqrt(jnp.abs(half_chord_squared))
        intersects = half_chord_squared > 0
    else:
        offset, direction = (
            offset.rotate_about_y(-shape.heading),
            direction.rotate_about_y(-shape.heading),
        )
        entry, exit_distance = jnp.float32(-MISS_DISTANCE), jnp.float32(MISS_DISTANCE)
        for start, step in zip(offset.components, direction.components, strict=True):
            inverse_step = 1 / jnp.where(step == 0, 1e-9, step)
            middle = -start * inverse_step
            half_span = shape.radius * jnp.abs(inverse_step)
            entry = jnp.maximum(entry, middle - half_span)
            exit_distance = jnp.minimum(exit_distance, middle + half_span)
        intersects = entry < exit_distance
    return jnp.where(intersects & (entry > 0), entry, MISS_DISTANCE)


def _intersect_shape(shape: Shape, colors: Array, origin: Vec, direction: Vec) -> Hit:
    """Intersects the rays with `shape`, whose `colors` [2, 3] are its body's and its band's."""
    distance = compute_hit_distance(shape, origin, direction)
    point = (origin + direction * distance - shape.center).rotate_about_y(-shape.heading)
    unit = point * (1 / shape.radius)
    if not shape.is_ball:
        unit = Vec(
            *(jnp.sign(component) * (jnp.abs(component) > 0.999) for component in unit.components)
        )
    band = jnp.abs(point.y) < 0.35 * shape.radius
    color = Vec.from_array(colors[1]).where(band, Vec.from_array(colors[0]))
    return Hit(distance, unit.rotate_about_y(shape.heading), color, point)


def _intersect_backdrop(scene: SyntheticScene, origin: Vec, direction: Vec) -> Hit:
    """Intersects the rays with the floor and the wall, a sphere textured with hills and sky."""
    closest_approach = -origin.dot(direction)
    to_wall = closest_approach + jnp.sqrt(
        jnp.abs(WALL_RADIUS**2 - origin.dot(origin) + closest_approach**2)
    )
    to_floor = jnp.where(
        direction.y < 0, -origin.y / jnp.minimum(direction.y, -1e-9), MISS_DISTANCE
    )
    distance = jnp.minimum(to_floor, to_wall)
    on_floor = to_floor < to_wall
    point = origin + direction * distance
    light_tile, dark_tile, hill, sky = (Vec.from_array(color) for color in scene.backdrop)

    u, v = point.x / TILE_SIZE + 0.5, point.z / TILE_SIZE + 0.5
    checker = jnp.floor(u) + jnp.floor(v)
    diamonds = jnp.floor((u + v) / 1.5) + jnp.floor((u - v) / 1.5)
    rings = jnp.floor(1.5 * jnp.hypot(point.x, point.z) / TILE_SIZE)
    tile = jnp.select(
        [scene.floor_pattern == 0, scene.floor_pattern == 1], [checker, diamonds], rings
    )
    floor = light_tile.where(tile % 2 == 0, dark_tile)

    azimuth = jnp.arctan2(point.x, -point.z)
    skyline = 1.0 + sum(
        height * jnp.sin(frequency * azimuth + scene.hills[i])
        for i, (frequency, height) in enumerate(((2, 0.22), (5, 0.16), (9, 0.07)))
    )
    wall = sky.lerp(Vec(0.35, 0.5, 0.9), point.y / WALL_RADIUS).where(point.y > skyline, hill)
    # The wall has the floor's normal, so that it is lit evenly.
    return Hit(distance, Vec(0.0, 1.0, 0.0), floor.where(on_floor, wall), point)


def _select_nearer_hit(a: Hit, b: Hit) -> Hit:
    """Returns the nearer of the hits `a` and `b`, for each ray."""
    is_a_nearer = a.distance <= b.distance
    surface = (
        a_value.where(is_a_nearer, b_value) for a_value, b_value in zip(a[1:], b[1:], strict=True)
    )
    return Hit(jnp.minimum(a.distance, b.distance), *surface)


def _compute_grain(point: Vec, pixel_size: Array) -> Array:
    """Returns a speckled brightness factor at `point`, which gives feature matchers texture.

    Speckles fade as they shrink to `pixel_size`, in world units.
    """
    brightness = jnp.float32(1)
    for cell, contrast in ((0.11, 0.45), (0.05, 0.55)):
        fade = jnp.clip(0.5 * cell / pixel_size - 0.75, 0, 1)
        brightness += contrast * fade * (_compute_value_noise(point * (1 / cell)) - 0.5)
    return brightness


def _compute_value_noise(point: Vec) -> Array:
    """Returns value noise from 0 to 1: hashes of the integer lattice, interpolated at `point`."""
    axes = []
    for component, prime in zip(
        point.components, (0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D), strict=True
    ):
        cell = jnp.floor(component).astype(jnp.int32).astype(jnp.uint32)
        fraction = component - jnp.floor(component)
        axes.append(
            [(cell * np.uint32(prime), 1 - fraction), ((cell + 1) * np.uint32(prime), fraction)]
        )
    total = jnp.float32(0)
    for (hash_x, x), (hash_y, y), (hash_z, z) in itertools.product(*axes):
        mixed = hash_x ^ hash_y ^ hash_z
        mixed = (mixed ^ (mixed >> 15)) * np.uint32(0x2C1B3C6D)
        total += x * y * z * (mixed >> 8) / 2**24
    return total
