"""Latents cached beside the frames, and the fingerprint that ties them to one encoder."""

import functools
import hashlib
import io
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

from cavia_jax import runtime
from cavia_jax.data.record import Record
from cavia_jax.errors import CaviaError
from cavia_jax.models.codec import normalize_pixels
from cavia_jax.models.model import Model
from cavia_jax.weights.folder import Folder, ModelFolder

ENCODER_BATCH_SIZE = 8


def compute_encoder_fingerprint(model: Folder) -> str | None:
    """Returns a hash of the encoder's weights in `model`, or None for a model of pixel patches."""
    if model.config.autoencoder is None:
        return None
    files = model.open_tensors()
    digest = hashlib.sha256()
    for name in sorted(name for name in files.shapes if name.startswith("encoder/")):
        digest.update(name.encode())
        digest.update(files.read(name).astype(np.float32).tobytes())
    return digest.hexdigest()[:16]


def check_encoder(directory: Path, size: tuple[int, int]) -> str:
    """Returns the fingerprint of the encoder in `directory`, if it can encode frames of `size`."""
    model = ModelFolder.open(directory)
    if (fingerprint := compute_encoder_fingerprint(model)) is None:
        raise CaviaError(f"{directory} works on pixel patches, so it has no latents to cache.")
    if any(side % model.config.pixels_per_latent for side in size):
        raise CaviaError(f"Latents need a size in multiples of {model.config.pixels_per_latent}.")
    return fingerprint


def encode_record(record: Record, directory: Path) -> list[bytes]:
    """Returns each frame's latent as .npy bytes, from the encoder in `directory`.

    It encodes the stored JPEG, as training would.
    """
    latents = []
    for start in range(0, len(record.frames), ENCODER_BATCH_SIZE):
        # Repeat the last frame to pad the last batch, so that only one shape is compiled.
        indices = np.minimum(start + np.arange(ENCODER_BATCH_SIZE), len(record.frames) - 1)
        mean, std = _load_encoder(directory)(np.array([record.image(index) for index in indices]))
        moments = np.stack([mean, 2 * np.log(std)], axis=1).astype(np.float16)
        if not np.isfinite(moments).all():
            raise CaviaError(f"The encoder of {directory} gives NaN or infinity for {record.name}.")
        for frame_moments in moments:
            buffer = io.BytesIO()
            np.save(buffer, frame_moments)
            latents.append(buffer.getvalue())
    return latents[: len(record.frames)]


@functools.lru_cache(maxsize=1)
def _load_encoder(directory: Path) -> Callable[[np.ndarray], tuple[jax.Array, jax.Array]]:
    """Returns a jitted function from uint8 frames [N, H, W, 3] to their latent mean and std."""
    saved_model = ModelFolder.open(directory)
    dtype = runtime.compute_dtype("auto")
    model = Model(saved_model.config, dtype)
    params = saved_model.load(dtype, networks=("encoder",))
    encode = jax.jit(lambda params, frames: model.encode(params, normalize_pixels(frames)))
    return functools.partial(encode, params)
