"""Draws which frames of a training sample are given, for the `conditioning_frames` switch."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from cavia_jax.errors import CaviaError
from cavia_jax.training.config import check_range

MASK_KINDS = ("none", "prefix", "ends", "scattered", "view")
SCATTERED_PROBABILITY = 0.2  # of each frame


@dataclass(frozen=True)
class FrameMaskConfig:
    """The relative weight of each kind of mask, and the probability of a later window.

    Args:
        none: no frame is given.
        prefix: the first frames of every view, up to half of them.
        ends: the last frame of one or more views.
        scattered: each frame with probability 0.2.
        view: all frames of one or more views, but never of all.
        shifted: the probability that a sample starts after its views' shared first frame, where
            its source is long enough. It then has a prefix, whatever else it has.
    """

    none: float = 0.3
    prefix: float = 0.2
    ends: float = 0.15
    scattered: float = 0.1
    view: float = 0.25
    shifted: float = 0.2

    def __post_init__(self) -> None:
        check_range(self, "frame_masks.", " ".join((*MASK_KINDS, "shifted")), 0, 1)
        if not any(getattr(self, kind) for kind in MASK_KINDS):
            raise CaviaError(
                f"config.frame_masks needs a weight on one of {', '.join(MASK_KINDS)}."
            )

    def sample(
        self, key: Array, camera_to_world: Float[Array, "view frame 4 4"]
    ) -> Bool[Array, "view frame"]:
        """Draws one sample's mask. If any frame is given, so is every view's first."""
        views, frames = camera_to_world.shape[:2]
        kind_key, length_key, view_key, count_key, frame_key = jax.random.split(key, 5)
        frame_indices = jnp.arange(frames)
        view_ranks = jax.random.permutation(view_key, views)[:, None]
        view_fraction = jax.random.uniform(count_key)
        prefix = frame_indices < jax.random.randint(length_key, (), 1, max(frames // 2, 1) + 1)
        masks = jnp.broadcast_arrays(
            jnp.zeros((views, frames), bool),
            prefix,
            (frame_indices == frames - 1) & (view_ranks < view_fraction * views),
            jax.random.bernoulli(frame_key, SCATTERED_PROBABILITY, (views, frames)),
            view_ranks < view_fraction * (views - 1),
        )
        weights = jnp.array([getattr(self, kind) for kind in MASK_KINDS])
        mask = jnp.stack(masks)[jax.random.categorical(kind_key, jnp.log(weights))]
        is_shifted = jnp.abs(camera_to_world[:, 0] - camera_to_world[0, 0]).max() > 1e-4
        mask |= is_shifted & prefix
        return mask | (mask.any() & (frame_indices == 0))
