"""Small keyframe models with no layer at zero, and batches for them."""

import functools

import jax
import numpy as np
from flax.traverse_util import unflatten_dict

from cavia_jax.keyframes.model import KeyframeFolder, KeyframeModel
from cavia_jax.keyframes.objective import Objective
from cavia_jax.models.config import AutoencoderConfig, ClipConfig, ModelConfig, UNetConfig
from cavia_jax.training.config import read_config

SIDE = 16
# Like SVD, it has an autoencoder and CLIP, which spread each pixel over the whole image.
SVD = ModelConfig(
    UNetConfig((32,), (1,), (False,), layers_per_block=0, id_features=8),
    autoencoder=AutoencoderConfig(widths=(32, 32), layers_per_block=1),
    clip=ClipConfig(16, 16, layers=1, heads=2, image_size=8, patch_size=4, projection_width=12),
)


def make_config(overrides=None, **keys):
    return read_config("keyframes_smoke", {"loader_threads": 1} | (overrides or {}) | keys)


def make_tensors(config):
    rng = np.random.default_rng(0)
    for name, shape in KeyframeFolder.get_tensor_shapes(config).items():
        fan_in = shape[0] if len(shape) == 2 else np.prod(shape[1:])
        spread = 0.1 if len(shape) == 1 else 0.7 * fan_in**-0.5
        yield name, np.float32(name.endswith("scale") + spread * rng.standard_normal(shape))


@functools.cache
def make_params(config):
    return jax.device_put(unflatten_dict(dict(make_tensors(config)), "/"))


def make_objective(start=None, **overrides):
    config = make_config(overrides)
    return Objective(KeyframeModel(config.model(start)), config)


def write_model(path, start=None, **overrides):
    config = make_config(overrides).model(start)
    return KeyframeFolder.write(path, config, make_tensors(config), {}).path


def sample_pixels(*shape, seed=0):
    return np.random.default_rng(seed).integers(256, size=(*shape, SIDE, SIDE, 3), dtype=np.uint8)


def make_photo_batch(samples=2):
    """Returns photos whose masks are not aligned with the patches of 4×4 pixels."""
    masks = np.ones((samples, 1, 3, SIDE, SIDE), bool)
    masks[:, :, 0, :5, :3] = masks[:, :, 1, 9, 9] = masks[:, :, 2, 10:, 6:] = False
    return {"photos": sample_pixels(samples, 1, 3), "masks": masks}


def make_video_batch(samples=2):
    return {
        "keyframes": sample_pixels(samples, 1, 2),
        "between": sample_pixels(samples, 1, 3, seed=1),
        "indices": np.tile(np.int32([0, 16, 3, 8, 12]), (samples, 1, 1)),
    }
