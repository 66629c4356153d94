"""Unbounded procedural textures: overlapping patches at all scales, fractal noise, and seams.

Like photos, they have similar contrast at each scale, and mostly muted colours. Detail smaller than
a pixel fades, so they do not alias.
"""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from cavia_jax.data.synthetic.vectors import Vec

OCTAVE_COUNT = 7
MAX_PATCH_SPACING = 3.0  # the coarsest patches' spacing, in the cameras' units


def hash_integers(*words: Array | int) -> Array:
    """Returns a uint32 hash of `words`, which are cast to integers and broadcast."""
    state = jnp.uint32(0x9E3779B9)
    for word in words:
        bits = jnp.asarray(word).astype(jnp.int32).astype(jnp.uint32)
        state = (state ^ bits) * np.uint32(0x85EBCA6B)
        state = (state ^ (state >> 15)) * np.uint32(0xC2B2AE35)
        state ^= state >> 13
    return state


def iterate_uniforms(seed: Array) -> Iterator[Array]:
    """Yields pseudo-random values from 0 to 1, each from one byte of a hash of `seed`."""
    while True:
        seed = hash_integers(seed, 1)
        yield from (((seed >> shift) & 255) / 255 for shift in (0, 8, 16, 24))


def compute_texture(material: Array, palette: Array, u: Array, v: Array, pixel_size: Array) -> Vec:
    """Returns the RGB colour at surface coordinates (`u`, `v`), filtered to `pixel_size`.

    `material` seeds one surface, and `palette` what the surfaces of a scene have in common.
    """
    material_draws = iterate_uniforms(material)
    palette_draws = iterate_uniforms(palette)
    saturation = 0.08 + 0.5 * next(palette_draws) ** 2
    exposure = 0.3 + 0.35 * next(palette_draws)
    color = _sample_tint(palette_draws, exposure, 0.15) + _sample_tint(
        material_draws, 0.55 * (next(material_draws) - 0.5), saturation
    )
    contrast, density, angular, alignment = (next(material_draws) for _ in range(4))
    contrast = 0.9 * contrast**1.5
    roughness = 0.22 * next(material_draws) ** 2
    spacing = MAX_PATCH_SPACING * 2 ** (next(material_draws) - 0.5)
    stretch = 3 ** (next(material_draws) - 0.5)
    is_axis_aligned = alignment < 0.55
    decay = 0.27 * next(material_draws) - 0.22
    # Skies, bare walls and whatever is out of focus: a model must learn to leave those smooth.
    pixel_size = jnp.where(
        next(material_draws) < 0.3, 0.1 * 10 ** next(material_draws) + 6 * pixel_size, pixel_size
    )

    def add_octave(octave: Array, color: Vec) -> Vec:
        cell = spacing * 0.5**octave
        seed = hash_integers(material, octave)
        octave_draws = iterate_uniforms(seed)
        sin = jnp.where(is_axis_aligned, 0, 1.9 * next(octave_draws) - 0.95)
        cos = jnp.sqrt(1 - sin * sin)
        x = (u * cos + v * sin) / cell * stretch + next(octave_draws)
        y = (v * cos - u * sin) / cell / stretch + next(octave_draws)
        blur = pixel_size / cell
        strength = jnp.exp(decay * octave) * jnp.clip(1.5 - 3 * blur, 0, 1)

        patch_draws = iterate_uniforms(hash_integers(seed, jnp.floor(x), jnp.floor(y)))
        radii = [0.1 + 0.38 * next(patch_draws) for _ in range(2)]
        dx, dy = (
            jnp.abs(_fract(t) - r - (1 - 2 * r) * next(patch_draws)) / r
            for t, r in zip((x, y), radii, strict=True)
        )
        patch_distance = jnp.where(
            next(patch_draws) < 2 * angular - 0.4, jnp.maximum(dx, dy), jnp.sqrt(dx * dx + dy * dy)
        )
        coverage = jnp.clip(0.5 + (1 - patch_distance) * jnp.minimum(*radii) / blur, 0, 1)
        coverage *= next(patch_draws) < 0.8 * density
        color += _sample_tint(patch_draws, next(patch_draws) - 0.5, saturation) * (
            contrast * strength * coverage
        )
        return color * (
            1 + 2 * roughness * strength * (_compute_value_noise(seed, 2 * x, 2 * y) - 0.5)
        )

    # Loops, here and in the tracer: unrolled, XLA repeats all earlier work inside each kernel.
    color = jax.lax.fori_loop(0, OCTAVE_COUNT, add_octave, color)

    # Tiles, boards and shelves.
    gap = 0.1 * 12 ** next(material_draws)
    thickness = 0.04 + 0.2 * next(material_draws)
    shade = next(material_draws) - 0.7
    for coordinate in (u * stretch**2, v):
        seam = jnp.clip(
            0.5 + (thickness / 2 - jnp.abs(_fract(coordinate / gap) - 0.5)) * gap / pixel_size, 0, 1
        )
        fade = jnp.clip(1.5 - 4 * pixel_size / gap, 0, 1)
        color *= 1 + shade * seam * fade * (next(material_draws) < 0.35)
    return color


def _sample_tint(uniforms: Iterator[Array], gray: Array, saturation: Array | float) -> Vec:
    """Returns the level `gray` as RGB, with a random tint of `saturation` from two `uniforms`."""
    warm = saturation * (next(uniforms) - 0.45)
    green = 0.45 * saturation * (next(uniforms) - 0.5)
    return Vec(gray + warm - green, gray + green, gray - warm - green)


def _compute_value_noise(seed: Array, x: Array, y: Array) -> Array:
    """Returns value noise from 0 to 1: hashes of the integer lattice, interpolated at (x, y)."""
    sides = [((jnp.floor(t), 1 - _fract(t)), (jnp.floor(t) + 1, _fract(t))) for t in (x, y)]
    corners = (a * b * (hash_integers(seed, i, j) >> 8) for i, a in sides[0] for j, b in sides[1])
    return jnp.asarray(sum(corners)) / 2**24


def _fract(x: Array) -> Array:
    return x - jnp.floor(x)  # x % 1 is not vectorised on a CPU
