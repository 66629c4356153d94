"""A small SVD with random, non-zero weights, made by diffusers and passed through the converter."""

import functools
import tempfile
from pathlib import Path

import jax
import numpy as np
import torch

from cavia_jax.models.config import (
    AutoencoderConfig,
    ClipConfig,
    ModelConfig,
    UNetConfig,
    VideoSettings,
)
from cavia_jax.models.unet import Conditions
from cavia_jax.weights.converters import reference
from cavia_jax.weights.converters.conversion import convert_svd
from cavia_jax.weights.converters.svd_sources import SUBFOLDERS, open_svd

CONFIG = ModelConfig(
    unet=UNetConfig((32, 64), (2, 4), (True, False), layers_per_block=1, id_features=8),
    autoencoder=AutoencoderConfig(widths=(32, 64)),
    clip=ClipConfig(32, 48, layers=2, heads=2, image_size=8, patch_size=4, projection_width=24),
    settings=VideoSettings(frames=3),
)
_TEMPORARY_DIRECTORY = tempfile.TemporaryDirectory()


def make_random_network(part, config=CONFIG):
    """Returns diffusers' network `part`, with random norms, biases and blend factors too."""
    torch.manual_seed(0)
    network = reference.build_network(part, config).eval()
    with torch.no_grad():
        for weight in network.parameters():
            if weight.ndim == 1:
                weight += 0.3 * torch.randn_like(weight)
    if part == "unet":
        reference.use_original_epsilons(network)
    return network


def save_diffusers(directory, config=CONFIG, dtype=torch.float32, **options):
    for part in SUBFOLDERS:
        make_random_network(part, config).to(dtype).save_pretrained(directory / part, **options)
    return directory


@functools.cache
def get_diffusers_directory():
    return save_diffusers(Path(_TEMPORARY_DIRECTORY.name) / "diffusers")


@functools.cache
def get_converted_model():
    return convert_svd(
        open_svd(str(get_diffusers_directory())), Path(_TEMPORARY_DIRECTORY.name) / "converted"
    )


def sample_normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def make_unet_inputs(batch=2, views=2, frames=3, height=4, width=6, context=24):
    """Returns latents, σ and conditions that differ from sample to sample."""
    conditions = Conditions(
        image=sample_normal(batch, height, width, 4),
        context=sample_normal(batch, context),
        ids=np.array([[6, 127, 0.02], [12, 40, 0.3]], np.float32)[:batch],
        rays=sample_normal(batch, views, frames, height, width, 6),
        poses=sample_normal(batch, views, frames, 12),
    )
    sigma = np.array([0.8, 9.0], np.float32)[:batch]
    return sample_normal(batch, views, frames, height, width, 4), sigma, conditions


def to_torch(*arrays):
    return jax.tree.map(torch.tensor, arrays)
