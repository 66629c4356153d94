"""Synthetic scenes: balls and boxes on a patterned floor, inside a textured spherical wall.

The world has y up and its origin on the floor, under the point that presets orbit.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

BALL_COUNT = 3
BOX_COUNT = 2
SHAPE_COUNT = BALL_COUNT + BOX_COUNT
WALL_RADIUS = 5.0
FLOOR_PATTERN_COUNT = 3
SINGLE_BALL_SLIDE = 0.9


class SyntheticScene(NamedTuple):
    """A scene's parameters. Every field but the last four has one row per shape, balls first."""

    position: Array  # x and z on the floor
    radius: Array
    heading: Array  # radians about the vertical
    slide: Array  # x and z travelled by the last frame
    spin: Array
    hop: Array  # height
    colors: Array  # two per shape
    backdrop: Array  # two floor colours, the hills' and the sky's
    floor_pattern: Array
    hills: Array  # the phases of the skyline's waves
    grain: Array  # offsets the fine texture


def sample_scene(key: Array, moving: bool) -> SyntheticScene:
    """Samples a scene from `key`. Unless `moving`, its shapes are stationary."""
    # One draw for everything: each call to the generator costs a second of compiling.
    draws = jax.random.uniform(key, (14, SHAPE_COUNT + 3))
    order, angle, distance, size, heading, direction, speed, hop, spin = draws[:9, :SHAPE_COUNT]
    hue, shade, extra, hills, grain = draws[9:]

    # One shape per sector of a ring, so that none starts inside another.
    angle = 2 * jnp.pi * (extra[0] + (order.argsort() + 0.2 * angle) / SHAPE_COUNT)
    position = (0.8 + 0.45 * distance)[:, None] * jnp.stack([jnp.cos(angle), jnp.sin(angle)], -1)
    direction = jnp.stack([jnp.cos(2 * jnp.pi * direction), jnp.sin(2 * jnp.pi * direction)], -1)

    # The first ball slides, the second hops, and the first box spins.
    slides, hops, spins = moving * np.eye(SHAPE_COUNT)[[0, 1, BALL_COUNT]]
    body_colors = _hsv_to_rgb(hue[:SHAPE_COUNT], 0.8, 0.75 + 0.25 * shade[:SHAPE_COUNT])
    floor, ridge, sky = hue[SHAPE_COUNT:]
    return SyntheticScene(
        position=position,
        radius=np.where(np.arange(SHAPE_COUNT) < BALL_COUNT, 1.0, 0.8) * (0.26 + 0.14 * size),
        heading=2 * jnp.pi * heading,
        slide=(slides * (0.25 + 0.25 * speed))[:, None] * direction,
        spin=spins * jnp.sign(spin - 0.5) * (0.7 + 0.5 * speed),
        hop=hops * (0.35 + 0.15 * hop),
        colors=jnp.stack([body_colors, 0.65 * body_colors + 0.35], axis=1),
        backdrop=jnp.stack(
            [
                _hsv_to_rgb(floor, 0.2, 0.85 + 0.15 * shade[-1]),
                _hsv_to_rgb(floor + 0.2 * extra[1], 0.55, 0.3 + 0.2 * shade[-2]),
                _hsv_to_rgb(ridge, 0.5, 0.35 + 0.2 * shade[-3]),
                _hsv_to_rgb(sky, 0.3, 0.95),
            ]
        ),
        floor_pattern=(FLOOR_PATTERN_COUNT * extra[2]).astype(jnp.int32),
        hills=2 * jnp.pi * hills[:3],
        grain=100 * grain[:3],
    )


def to_single_ball_scene(scene: SyntheticScene) -> SyntheticScene:
    """Reduces `scene` to its sliding ball, large and bright on a dim backdrop, for tiny models."""
    ball = SyntheticScene._make([*(rows[:1] for rows in scene[:-4]), *scene[-4:]])
    return ball._replace(
        position=jnp.zeros((1, 2)),
        radius=jnp.full(1, 0.7),
        slide=ball.slide * SINGLE_BALL_SLIDE / jnp.linalg.norm(ball.slide),
        colors=0.6 + 0.4 * ball.colors,
        backdrop=ball.backdrop * jnp.array([0.2, 0.3, 0.1, 0.35])[:, None],
    )


def _hsv_to_rgb(hue: Array, saturation: float, value: Array | float) -> Array:
    """Returns RGB [..., 3] from `hue`, `saturation` and `value`, each from 0 to 1."""
    wheel = 0.5 + 0.5 * jnp.cos(2 * jnp.pi * (hue[..., None] - np.arange(3) / 3))
    return jnp.asarray(value)[..., None] * (1 - saturation * (1 - wheel))
