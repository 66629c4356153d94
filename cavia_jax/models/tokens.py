"""Merges the axes of a video into tokens.

Where the mesh shards the width, `w` leads the merged axis, so that each device's tokens are
contiguous and no activation has to move.
"""

from einops import rearrange
from jaxtyping import Array

from cavia_jax import sharding

# Which tokens attend to each other: those inside the brackets.
WITHIN_FRAME = "b v f (h w) c"
CROSS_VIEW = "b f (v h w) c"
WITHIN_PIXEL = "b v h w (f) c"
CROSS_FRAME = "b v (f h w) c"

# Each grouping's pattern under a sharded width, and the index of the axis that holds the width.
_SHARDED_GROUPINGS = {
    WITHIN_FRAME: ("b v f (w h) c", 3),
    CROSS_VIEW: ("b f (w v h) c", 2),
    WITHIN_PIXEL: (WITHIN_PIXEL, 3),
    CROSS_FRAME: ("b v (w f h) c", 2),
}


def resolve_grouping(grouping: str, video: Array) -> tuple[str, int | None]:
    """Returns the pattern of `grouping` for `video`, and its sharded width axis or None."""
    return _SHARDED_GROUPINGS[grouping] if sharding.is_width_sharded(video) else (grouping, None)


def flatten_pixels(images: Array) -> Array:
    """Merges the height and width of `images`. A clip becomes one image with a row per frame."""
    order = "w h" if sharding.is_width_sharded(images) else "h w"
    return rearrange(images, f"... h w c -> ... ({order}) c")


def unflatten_pixels(rows: Array, like: Array) -> Array:
    """Inverts `flatten_pixels`, for `rows` that came from images in the shape of `like`."""
    order = "w h" if sharding.is_width_sharded(like) else "h w"
    return rearrange(rows, f"... ({order}) c -> ... h w c", w=like.shape[-2])
