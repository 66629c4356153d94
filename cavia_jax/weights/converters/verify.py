"""Runs a converted model and diffusers on the same inputs, one network at a time."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from cavia_jax.models.model import Model
from cavia_jax.models.unet import Conditions
from cavia_jax.weights.converters import reference
from cavia_jax.weights.converters.svd_names import Layout, get_tensor_source
from cavia_jax.weights.converters.svd_sources import SvdCheckpoint
from cavia_jax.weights.folder import ModelFolder, get_tensor_shapes

TOLERANCE = 1e-4
FRAME_COUNT = 3


def compute_relative_error(actual: Any, expected: Any) -> float:
    """Returns ‖actual − expected‖ / ‖expected‖, computed in float64."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def compare_with_diffusers(
    checkpoint: SvdCheckpoint, model_folder: ModelFolder
) -> Iterator[tuple[str, float]]:
    """Yields each network's name and the relative L2 error of its output, in float32.

    The converted `model_folder` is compared with diffusers' networks, loaded from `checkpoint`.
    """
    config = model_folder.config
    model = Model(config)
    assert config.clip
    rng = np.random.default_rng(0)
    latent_size = 2 ** len(config.unet.widths)
    image_size = latent_size * config.pixels_per_latent

    def sample_normal(*shape: int) -> Any:
        return rng.standard_normal(shape, np.float32)

    latents = sample_normal(1, 1, FRAME_COUNT, latent_size, latent_size, config.latent_channels)
    pixels = np.tanh(sample_normal(1, image_size, image_size, 3))
    conditions = Conditions(
        image=sample_normal(1, *latents.shape[3:]),
        context=sample_normal(1, config.clip.projection_width),
        ids=jnp.array([[6, 127, 0.02]]),
        rays=sample_normal(*latents.shape[:-1], 6),
        poses=sample_normal(1, 1, FRAME_COUNT, 12),
    )

    def encode(*inputs: Any) -> jax.Array:
        """Returns the autoencoder's latent mean and deviation, joined on the last axis."""
        return jnp.concatenate(model.encode(*inputs), axis=-1)

    checks: dict[str, tuple[str, Callable[..., Any], Callable[..., Any], tuple[Any, ...]]] = {
        "unet": (
            "unet",
            model.predict,
            reference.predict_raw_output,
            (latents, sample_normal(1), conditions),
        ),
        "encoder": ("vae", encode, reference.encode_pixels, (pixels,)),
        "decoder": (
            "vae",
            model.decode,
            reference.decode_latents,
            (latents[0] * model.latent_scale,),
        ),
        "clip": ("image_encoder", model.embed_image, reference.embed_image, (pixels,)),
    }
    for network, (part, jax_function, torch_function, inputs) in checks.items():
        with torch.no_grad():
            expected = torch_function(
                load_reference(part, checkpoint),
                *jax.tree.map(lambda x: torch.tensor(np.array(x)), inputs),
            )
        with jax.default_matmul_precision("highest"):
            actual = jax.jit(jax_function)(
                model_folder.load(np.float32, networks=[network]), *inputs
            )
        yield network, compute_relative_error(actual, expected)


def load_reference(part: str, checkpoint: SvdCheckpoint) -> Any:
    """Returns diffusers' network `part`, with weights read directly from `checkpoint`."""
    module = reference.build_network(part, checkpoint.config).eval().requires_grad_(False)
    state = module.state_dict()
    for name, value in _read_diffusers_tensors(part, checkpoint):
        if not name.endswith("position_ids"):
            state[name].copy_(torch.from_numpy(value.astype(np.float32)).reshape(state[name].shape))
    if part == "unet":
        reference.use_original_epsilons(module)
    return module


def _read_diffusers_tensors(
    part: str, checkpoint: SvdCheckpoint
) -> Iterator[tuple[str, np.ndarray]]:
    """Yields the tensors of the network `part` in `checkpoint`, under diffusers' names."""
    prefix = f"{part}."
    if checkpoint.layout == Layout.DIFFUSERS:
        files = checkpoint.files[prefix]
        yield from ((name, files.read(name)) for name in files.shapes)
        return
    # diffusers cannot read the single-file layout. The unused tensors stay random, since they do
    # not affect the output.
    for flax_name in get_tensor_shapes(checkpoint.config):
        original, diffusers = (
            get_tensor_source(flax_name, checkpoint.config, layout) for layout in Layout
        )
        if original and diffusers and diffusers.part == 0 and diffusers.name.startswith(prefix):
            value = checkpoint.read(original.name)
            if "in_proj" in original.name:
                value = np.split(value, original.parts)[original.part]
            yield (
                diffusers.name.removeprefix(prefix),
                value.T if original.name.endswith(".proj") else value,
            )
