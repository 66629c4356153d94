"""The compiled stages of Cavia's generation, and the memory that each needs."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from cavia_jax import sharding
from cavia_jax.diffusion.sampling import SamplerState, Schedule, run_sampler_steps
from cavia_jax.diffusion.sampling_plan import SamplingPlan
from cavia_jax.models.codec import Params, make_shape_struct, select_trainable
from cavia_jax.models.config import ModelConfig
from cavia_jax.models.model import Model
from cavia_jax.models.unet import Conditions
from cavia_jax.multiview.conditioning import (
    ConditioningInputs,
    GivenFrames,
    build_conditions,
    make_guided_denoiser,
)
from cavia_jax.sampling.denoising import DenoisedCallback, ProgressCallback, run_denoising_loop
from cavia_jax.sampling.jit_cache import get_jitted
from cavia_jax.sampling.memory_estimation import (
    SAMPLER_LATENT_COPIES,
    bound_peak_bytes,
    count_bytes,
    trace_peak_bytes,
    with_batch_size,
)
from cavia_jax.sampling.pipeline import VideoShape
from cavia_jax.weights.folder import with_dtype


def encode_conditions(model: Model, params: Params, *inputs: Any) -> Conditions:
    """Runs `build_conditions` on `inputs` as a compiled program."""
    return get_jitted(_encode_conditions)(model, params, *inputs)


def _encode_conditions(model: Model, params: Params, *inputs: Any) -> Conditions:
    return build_conditions(model, sharding.gather(params, model.dtype), *inputs)


def sample_latents(
    model: Model,
    params: Params,
    conditions: Conditions,
    noise: Array,
    plan: SamplingPlan,
    progress: ProgressCallback | None = None,
    on_denoised: DenoisedCallback | None = None,
) -> Array:
    """Denoises unit `noise` [B, V, F, h, w, c] to scaled latents, in the steps of `plan`."""
    guidance_scales = np.linspace(*plan.guidance, noise.shape[2], dtype=np.float32)
    unet_params = select_trainable(params)

    def run_steps(state: SamplerState, is_guided: bool, start: int, stop: int) -> SamplerState:
        scales = guidance_scales if is_guided else None
        return get_jitted(_denoise_latents)(
            model, unet_params, conditions, state, plan.schedule, scales, start, stop
        )

    parameterization = model.get_parameterization(conditions)
    initial_sample = parameterization.make_initial_sample(noise, float(plan.schedule.sigmas[0]))
    return run_denoising_loop(run_steps, initial_sample, plan, progress, on_denoised)


def _denoise_latents(
    model: Model,
    params: Params,
    conditions: Conditions,
    state: SamplerState,
    schedule: Schedule,
    scales: Array | None,
    start: Array,
    stop: Array,
) -> SamplerState:
    """Runs the steps range(start, stop) of `schedule`, with guidance unless `scales` is None."""
    params = sharding.gather(params, model.dtype)
    denoiser = make_guided_denoiser(model, params, conditions, scales)
    return run_sampler_steps(denoiser, state, schedule, start, stop)


def bound_activation_bytes(config: ModelConfig, video_shape: VideoShape) -> int:
    """Returns an upper bound on `estimate_activation_bytes` for all stages, without tracing."""
    pixel_count = math.prod(video_shape)
    cell_count = 2 * pixel_count // config.pixels_per_latent**2  # guidance doubles the batch
    channel_count = 4 * config.unet.widths[0] + config.latent_channels
    channel_count += sum(config.extra_channels.values())
    element_counts = [cell_count * channel_count, 16 * pixel_count]
    if config.autoencoder:  # the decoder takes one view at a time
        element_counts.append(pixel_count // video_shape[0] * max(config.autoencoder.widths[:2]))
    return bound_peak_bytes(max(element_counts))


@functools.cache
def estimate_activation_bytes(
    model: Model, video_shape: VideoShape, guided: bool
) -> dict[str, int]:
    """Returns each stage's peak bytes without its weights. Tracing SVD for it takes seconds."""
    config = model.config
    views, frames, height, width = video_shape
    params = with_dtype(model.get_param_shapes(config), model.dtype)
    inputs = ConditioningInputs(
        jax.ShapeDtypeStruct((1, height, width, 3), jnp.uint8),  # type: ignore[arg-type]
        make_shape_struct(1, views, frames, 4, 4),
        make_shape_struct(1, views, frames, 3, 3),
        {name: make_shape_struct(1, *video_shape, channels) for name, channels in config.inputs},
    )
    if config.switches.conditioning_frames:
        frames_shape: Any = jax.ShapeDtypeStruct((1, *video_shape, 3), jnp.uint8)
        mask_shape: Any = jax.ShapeDtypeStruct((1, views, frames), bool)
        inputs = inputs._replace(given=GivenFrames(frames_shape, mask_shape))
    scalar, image_noise = make_shape_struct(1), make_shape_struct(1, height, width, 3)
    condition_bytes, conditions = trace_peak_bytes(
        functools.partial(build_conditions, model), params, inputs, scalar, image_noise
    )

    latents = make_shape_struct(1, views, frames, *config.get_latent_shape((height, width)))
    unet_inputs = with_batch_size((latents, scalar, conditions), 2 if guided else 1)
    unet_bytes, _ = trace_peak_bytes(model.predict, params, *unet_inputs)
    sampler_bytes = count_bytes([conditions, unet_inputs, [latents] * SAMPLER_LATENT_COPIES])

    decoder_bytes, _ = trace_peak_bytes(model.decode, params, make_shape_struct(*latents.shape[2:]))
    return {
        "condition": condition_bytes,
        "denoise": unet_bytes + sampler_bytes,
        "decode": decoder_bytes + count_bytes(latents) + 3 * math.prod(video_shape),
    }
