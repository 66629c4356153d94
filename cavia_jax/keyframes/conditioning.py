"""Builds the transformer's conditions. Training and sampling share these functions."""

import jax.numpy as jnp
import numpy as np
from einops import reduce
from jaxtyping import Array, Bool, Float, Int

from cavia_jax.diffusion.parameterization import append_dims
from cavia_jax.diffusion.timesteps import LAST_TIMESTEP
from cavia_jax.keyframes.model import Images
from cavia_jax.keyframes.transformer import Conditions, Patches, PatchFlags

Masks = Bool[Array, "batch frame height width"]  # true at valid pixels


def apply_masks(images: Images, masks: Masks | None) -> Images:
    """Makes `images` grey outside `masks`, or the encoder and CLIP would spread those pixels."""
    return images if masks is None else jnp.where(masks[..., None], images, 0)


def get_valid_patch_mask(masks: Masks | np.ndarray, patch_size: int) -> PatchFlags:
    """Returns whether every pixel of `masks` is valid in each square of `patch_size` pixels."""
    return reduce(
        jnp.asarray(masks), "b f (r p) (c q) -> b f r c", "all", p=patch_size, q=patch_size
    )


def build_conditions(
    photo_patches: Patches,
    indices: Int[Array, "batch all_frames"],
    lighting: Float[Array, "batch _frames features"],
    present: PatchFlags | None = None,
) -> Conditions:
    """Returns the conditions for a sequence of the photos followed by the frames to generate.

    Args:
        photo_patches: the clean patches of the photos.
        indices: the index in the video of every frame in the sequence.
        lighting: one vector for each frame, or one for all.
        present: the patches that attention may read. It may cover only the photos.
    """
    batch_size, frame_count = indices.shape

    def pad_frames(values: Array, fill_value: bool) -> Array:
        padding = jnp.full(
            (batch_size, frame_count - values.shape[1], *values.shape[2:]), fill_value, values.dtype
        )
        return jnp.concatenate([values, padding], axis=1)

    return Conditions(
        patches=pad_frames(photo_patches, False),
        given=pad_frames(jnp.ones(photo_patches.shape[:-1], bool), False),
        timestep=jnp.zeros(batch_size),
        indices=indices,
        lighting=jnp.broadcast_to(lighting, (batch_size, frame_count, lighting.shape[-1])),
        present=None if present is None else pad_frames(present, True),
    )


def drop_conditions(
    conditions: Conditions, drop_mask: Bool[Array, " batch"], noise: Patches
) -> Conditions:
    """Makes the samples in `drop_mask` unconditional: their given patches become `noise`.

    Those patches get the last timestep, and the photos lose their lighting vectors and masks. The
    other frames keep their lighting, so guidance acts on the patches alone.
    """
    is_dropped_photo = drop_mask[:, None] & conditions.given.all(axis=(-2, -1))
    present = conditions.present
    return conditions._replace(
        patches=jnp.where(append_dims(drop_mask, noise), noise, conditions.patches),
        timestep=jnp.where(drop_mask, LAST_TIMESTEP, conditions.timestep),
        lighting=jnp.where(is_dropped_photo[..., None], 0, conditions.lighting),
        present=None if present is None else present | is_dropped_photo[..., None, None],
    )
