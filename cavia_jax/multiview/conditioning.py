"""Builds the UNet's conditions and its denoiser. Training and sampling share these functions."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, UInt8

from cavia_jax import sharding
from cavia_jax.cameras.rays import compute_plucker_rays, compute_pose_vectors
from cavia_jax.cameras.warp import WarpResult, blend_warps, get_default_depth, warp
from cavia_jax.data.clip import Batch
from cavia_jax.diffusion.parameterization import (
    Denoiser,
    GivenLatents,
    InpaintingTarget,
    append_dims,
)
from cavia_jax.diffusion.sampling import apply_classifier_free_guidance
from cavia_jax.errors import CaviaError
from cavia_jax.models.attention_processor import VideoCameras
from cavia_jax.models.codec import Params, normalize_pixels
from cavia_jax.models.config import ModelConfig
from cavia_jax.models.model import Model
from cavia_jax.models.unet import Conditions

_IMAGE_CONDITIONS = ("warp", "given")  # the entries of `Conditions.extra` that guidance drops


class GivenFrames(NamedTuple):
    """The frames of a batch that are known, before they are encoded."""

    frames: UInt8[Array, "batch view frame height width 3"]
    mask: Bool[Array, "batch view frame"]


class PosedImages(NamedTuple):
    """The images that the warp re-projects, each with its depth and camera."""

    images: UInt8[Array, "batch source height width 3"]
    depth: Float[Array, "batch source height width"]
    camera_to_world: Float[Array, "batch source 4 4"]
    intrinsics: Float[Array, "batch view source 3 3"]  # the first image has each view's own


class ConditioningInputs(NamedTuple):
    """A batch of first frames with their camera paths, before any encoder has run."""

    image: UInt8[Array, "batch height width 3"]
    camera_to_world: Float[Array, "batch view frame 4 4"]
    intrinsics: Float[Array, "batch view frame 3 3"]
    # The maps that `ModelConfig.inputs` names: [batch, view or 1, frame or 1, height, width, C].
    inputs: Mapping[str, Array] = {}
    depth: Float[Array, "batch height width"] | None = None  # the image's, in the cameras' units
    given: GivenFrames | None = None
    # In place of `image` at each view's first camera. `depth` then only says whether it is known.
    warp_sources: PosedImages | None = None

    @classmethod
    def from_batch(cls, batch: Batch, config: ModelConfig) -> "ConditioningInputs":
        """Extracts what the model of `config` is conditioned on from a training `batch`."""
        if missing := [name for name, _ in config.inputs if name not in batch]:
            raise CaviaError(f"config.inputs names {missing[0]!r}, which the batches do not hold.")
        return cls(
            image=batch["frames"][:, 0, 0],
            camera_to_world=batch["camera_to_world"],
            intrinsics=batch["intrinsics"],
            inputs={name: batch[name] for name, _ in config.inputs},
            depth=batch["depth"][:, 0, 0] if "depth" in batch else None,
        )

    def warp_image(self) -> WarpResult:
        """Re-projects the image, in [-1, 1], from each view's first camera into all its cameras."""
        if sources := self.warp_sources:
            blend_views = jax.vmap(blend_warps, (None, None, None, 0, 0, 0))
            pixels = normalize_pixels(sources.images)
            return jax.vmap(blend_views)(
                pixels, *sources[1:], self.camera_to_world, self.intrinsics
            )
        depth = self.depth
        if depth is None:
            plane = get_default_depth(*self.image.shape[1:3])
            # Without the barrier, XLA constant-folds the filters over it, which is slow.
            depth = jax.lax.optimization_barrier(jnp.broadcast_to(plane, self.image.shape[:3]))
        warp_views = jax.vmap(warp, (None, None, 0, 0, 0))
        image_intrinsics = self.intrinsics[:, :, 0]
        pixels = normalize_pixels(self.image)
        return jax.vmap(warp_views)(
            pixels, depth, image_intrinsics, self.camera_to_world, self.intrinsics
        )


def build_conditions(
    model: Model,
    params: Params,
    inputs: ConditioningInputs,
    cond_aug: Float[Array, " batch"],
    image_noise: Float[Array, "batch height width 3"],
    given: GivenLatents | None = None,
) -> Conditions:
    """Runs the frozen encoders on `inputs`, and returns all that the UNet is conditioned on.

    CLIP gets the clean image. The autoencoder gets it with `cond_aug` × `image_noise` added.
    `given` replaces `inputs.given` for a caller that has encoded those frames already.
    """
    config = model.config
    pixels = normalize_pixels(inputs.image)
    image_size = pixels.shape[1:3]
    image_latent, _ = model.encode(params, pixels + append_dims(cond_aug, pixels) * image_noise)
    ids = jnp.broadcast_arrays(config.settings.fps_id, config.settings.motion_id, cond_aug)

    extra = {}
    for name, channel_count in config.inputs:
        shape = (*inputs.camera_to_world.shape[:3], *image_size, channel_count)
        check_input_shape(name, inputs.inputs[name].shape[1:], shape[1:])
        maps = jnp.broadcast_to(inputs.inputs[name].astype(jnp.float32), shape)
        extra[name] = model.pixel_unshuffle(maps)

    inpainting_target = None
    if config.switches.warp:
        frames, visibility_mask = sharding.constrain_batch(inputs.warp_image())
        warp_latents = model.encode_video(params, frames)
        visibility_mask = model.pixel_unshuffle(visibility_mask[..., None])
        is_default_depth = jnp.full((*visibility_mask.shape[:-1], 1), inputs.depth is None)
        channels = [warp_latents, visibility_mask, is_default_depth]
        extra["warp"] = jnp.concatenate(channels, axis=-1, dtype=jnp.float32)
        inpainting_target = InpaintingTarget(warp_latents, ~visibility_mask)

    if inputs.given:
        given_latents = model.encode_video(params, normalize_pixels(inputs.given.frames))
        given = GivenLatents(given_latents, inputs.given.mask)
    if config.switches.conditioning_frames:
        shape = (*inputs.camera_to_world.shape[:3], *image_latent.shape[1:3])
        extra["given"] = jnp.zeros((*shape, config.extra_channels["given"]))
        if given:
            channels = [given.latents, jnp.ones((*shape, 1))]
            extra["given"] = jnp.concatenate(channels, axis=-1) * given.mask[..., None, None, None]

    cameras = VideoCameras(inputs.camera_to_world, inputs.intrinsics)
    ray_features: tuple[Array, ...] = ()
    if config.switches.ray_encoder:
        ray_features = model.encode_rays(params, compute_plucker_rays(*cameras, *image_size))

    return Conditions(
        image=image_latent,
        context=model.embed_image(params, pixels),
        ids=jnp.stack(ids, axis=-1, dtype=jnp.float32),
        rays=compute_plucker_rays(*cameras, *image_latent.shape[1:3]),
        poses=compute_pose_vectors(inputs.camera_to_world, config.inverse_poses),
        extra=extra,
        inpainting_target=inpainting_target,
        ray_features=ray_features,
        cameras=cameras,
        given=given,
    )


def check_input_shape(name: str, shape: tuple[int, ...], expected: tuple[int, ...]) -> None:
    """Raises CaviaError unless `shape` is `expected` [V, F, H, W, C], where V or F may be 1."""
    leading_axes = zip(shape[:2], expected, strict=False)
    if shape[2:] != expected[2:] or any(size not in (1, full) for size, full in leading_axes):
        raise CaviaError(
            f"The input {name!r} must be [view or 1, frame or 1, height, width, channel] = "
            f"{list(expected)}, not {list(shape)}."
        )


def drop_image(conditions: Conditions, drop_mask: Bool[Array, " batch"]) -> Conditions:
    """Zeroes the image's latent, CLIP embedding, warp and given frames where `drop_mask`."""

    def drop(values: Array) -> Array:
        return jnp.where(append_dims(drop_mask, values), 0, values)

    context = None if conditions.context is None else drop(conditions.context)
    extra = {
        name: drop(x) if name in _IMAGE_CONDITIONS else x for name, x in conditions.extra.items()
    }
    return conditions._replace(image=drop(conditions.image), context=context, extra=extra)


def conditional_denoiser(model: Model, params: Params, conditions: Conditions) -> Denoiser:
    """Returns the model as a function of noisy latents and their noise level.

    Args:
        model: the networks and their parameterisation.
        params: the weights, of which those under "unet" are used.
        conditions: what the UNet is conditioned on, such as `NoisedClips.conditions`.

    Returns:
        A function of noisy latents [B, V, F, h, w, c] and σ [B], which returns its float32
        estimate of the clean latents, in the same shape.
    """

    def run_network(latents: Array, noise_level: Array) -> Array:
        return model.predict(params, latents, noise_level, conditions)

    denoiser = model.get_parameterization(conditions).make_denoiser(run_network)
    return conditions.given.wrap_denoiser(denoiser) if conditions.given else denoiser


def make_guided_denoiser(
    model: Model, params: Params, conditions: Conditions, scales: Float[Array, " frame"] | None
) -> Denoiser:
    """Returns the denoiser with each frame guided by its one of `scales`, or unguided if None."""
    if scales is None:
        return conditional_denoiser(model, params, conditions)
    batch_size = len(conditions.image)
    doubled = jax.tree.map(lambda x: jnp.concatenate([x, x]), conditions)
    paired = drop_image(doubled, jnp.arange(2 * batch_size) < batch_size)
    paired_denoiser = conditional_denoiser(model, params, paired)
    return apply_classifier_free_guidance(paired_denoiser, scales[:, None, None, None])
