"""The compiled stages of interpolation, and the memory that each needs."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, UInt8

from cavia_jax import sharding
from cavia_jax.diffusion.sampling import (
    SamplerState,
    Schedule,
    apply_classifier_free_guidance,
    run_sampler_steps,
)
from cavia_jax.diffusion.sampling_plan import SamplingPlan
from cavia_jax.keyframes.conditioning import (
    Masks,
    apply_masks,
    build_conditions,
    drop_conditions,
    get_valid_patch_mask,
)
from cavia_jax.keyframes.model import KeyframeModel
from cavia_jax.keyframes.model_config import KEYFRAME_SPACING, KeyframeConfig, count_frames
from cavia_jax.keyframes.transformer import Conditions, Patches
from cavia_jax.models.codec import Params, make_shape_struct, normalize_pixels, select_trainable
from cavia_jax.sampling.denoising import DenoisedCallback, ProgressCallback, run_denoising_loop
from cavia_jax.sampling.jit_cache import get_jitted
from cavia_jax.sampling.memory_estimation import (
    SAMPLER_LATENT_COPIES,
    bound_peak_bytes,
    count_bytes,
    trace_peak_bytes,
    with_batch_size,
)
from cavia_jax.weights.folder import with_dtype


def encode_conditions(model: KeyframeModel, params: Params, *inputs: Any) -> Conditions:
    """Runs `build_photo_conditions` on `inputs` as a compiled program."""
    return get_jitted(build_photo_conditions)(model, params, *inputs)


def build_photo_conditions(
    model: KeyframeModel,
    params: Params,
    photos: UInt8[Array, "batch photo height width 3"],
    lighting: UInt8[Array, "batch height width 3"],
    masks: Masks | None,
) -> Conditions:
    """Returns the conditions for a video through `photos`, lit like the image `lighting`.

    The token sequence has the photos first, and then the frames between them.
    """
    params = sharding.gather(params, model.dtype)
    batch_size, photo_count = photos.shape[:2]
    is_generated = np.arange(count_frames(photo_count)) % KEYFRAME_SPACING > 0
    frame_indices = np.argsort(is_generated, kind="stable")
    return build_conditions(
        model.to_patches(params, apply_masks(normalize_pixels(photos), masks)),
        jnp.broadcast_to(frame_indices, (batch_size, len(frame_indices))),
        model.embed_lighting(params, normalize_pixels(lighting)[:, None]),
        None if masks is None else get_valid_patch_mask(masks, model.config.pixels_per_token),
    )


def sample_patches(
    model: KeyframeModel,
    params: Params,
    conditions: Conditions,
    noise: Patches,
    plan: SamplingPlan,
    progress: ProgressCallback | None = None,
    on_denoised: DenoisedCallback | None = None,
) -> Patches:
    """Denoises unit `noise` in the steps of `plan`.

    The noise at the given patches replaces them in the unconditional pass of guidance.
    """
    network_params = select_trainable(params)

    def run_steps(state: SamplerState, is_guided: bool, start: int, stop: int) -> SamplerState:
        scale = np.float32(plan.guidance[0]) if is_guided else None
        return get_jitted(_denoise_patches)(
            model, network_params, conditions, noise, state, plan.schedule, scale, start, stop
        )

    parameterization = model.get_parameterization(conditions)
    initial_sample = parameterization.make_initial_sample(noise, float(plan.schedule.sigmas[0]))
    return run_denoising_loop(run_steps, initial_sample, plan, progress, on_denoised)


def _denoise_patches(
    model: KeyframeModel,
    params: Params,
    conditions: Conditions,
    noise: Patches,
    state: SamplerState,
    schedule: Schedule,
    scale: Array | None,
    start: Array,
    stop: Array,
) -> SamplerState:
    """Runs the steps range(start, stop) of `schedule`, with guidance unless `scale` is None."""
    params = sharding.gather(params, model.dtype)
    if scale is None:
        denoiser = model.make_denoiser(params, conditions)
    else:
        batch_size = len(noise)
        doubled, noise = jax.tree.map(lambda x: jnp.concatenate([x, x]), (conditions, noise))
        paired = drop_conditions(doubled, jnp.arange(2 * batch_size) < batch_size, noise)
        denoiser = apply_classifier_free_guidance(model.make_denoiser(params, paired), scale)
    return run_sampler_steps(denoiser, state, schedule, start, stop)


def bound_activation_bytes(config: KeyframeConfig, frame_count: int) -> int:
    """Returns an upper bound on `estimate_activation_bytes` for all stages, without tracing."""
    rows, columns, patch_values = config.patches_shape
    token_count = 2 * frame_count * rows * columns  # guidance doubles the batch
    token_width = 2 * max(config.transformer.width, config.transformer.feed_width) + patch_values
    frame_pixels = math.prod(config.settings.size)
    element_counts = [token_count * token_width, 16 * frame_count * frame_pixels]
    if config.autoencoder:  # the decoder takes the frames between two photos at a time
        element_counts.append(KEYFRAME_SPACING * frame_pixels * max(config.autoencoder.widths[:2]))
    return bound_peak_bytes(max(element_counts))


@functools.cache
def estimate_activation_bytes(
    model: KeyframeModel, frame_count: int, guided: bool
) -> dict[str, int]:
    """Returns each stage's peak bytes without its weights, by tracing it."""
    config = model.config
    params = with_dtype(model.get_param_shapes(config), model.dtype)
    photo_count = frame_count // KEYFRAME_SPACING + 1
    image_shape = (*config.settings.size, 3)
    photos = jax.ShapeDtypeStruct((1, photo_count, *image_shape), jnp.uint8)
    lighting = jax.ShapeDtypeStruct((1, *image_shape), jnp.uint8)
    condition_bytes, conditions = trace_peak_bytes(
        functools.partial(build_photo_conditions, model), params, photos, lighting, None
    )

    def denoise(params: Params, conditions: Conditions, sigma: Array) -> Array:
        return model.make_denoiser(params, conditions)(conditions.patches, sigma)

    patches = conditions.patches
    network_inputs = with_batch_size((conditions, make_shape_struct(1)), 2 if guided else 1)
    network_bytes, _ = trace_peak_bytes(denoise, params, *network_inputs)
    sampler_bytes = count_bytes([conditions, network_inputs, [patches] * SAMPLER_LATENT_COPIES])

    latent_size = (side // config.pixels_per_latent for side in config.settings.size)
    gap_latents = make_shape_struct(KEYFRAME_SPACING - 1, *latent_size, config.latent_channels)
    decoder_bytes, _ = trace_peak_bytes(model.decode, params, gap_latents)
    return {
        "condition": condition_bytes,
        "denoise": network_bytes + sampler_bytes,
        "decode": decoder_bytes + count_bytes(patches) + frame_count * math.prod(image_shape),
    }
