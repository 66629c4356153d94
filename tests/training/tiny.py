"""The one UNet that the trainer's tests share, so that they share its compiled programs too."""

import json
import struct

import numpy as np
from tensorboardX.proto.event_pb2 import Event

from cavia_jax.training.config import default_config, read_config
from cavia_jax.weights.folder import get_tensor_shapes, write_model


def get_config():
    config = default_config()
    config.sources = {"synthetic-dynamic": 1.0}
    config.update(steps=4, batch_size=8, log_every=1, checkpoint_every=2, remat=False)
    config.update(frames=2, size=(8, 8), patch_size=2, loader_threads=1, check_gradients=False)
    config.unet.update(widths=(64,), heads=(2,), attention=(False,), layers_per_block=0)
    config.unet.update(id_features=8, norm_groups=4)
    config.optimizer.update(learning_rate=1e-3, warmup_steps=2)
    config.sampling.update(steps=2, guidance=(1.0, 1.0))
    return config


def make_config(overrides=None, **keys):
    return read_config(__file__, (overrides or {}) | keys)


def write_random_model(directory, model_config, seed=0, model_class=None):
    """Writes a model in which no weight is zero, unlike the output layers before training."""
    rng = np.random.default_rng(seed)

    def sample_tensor(name, shape):
        std = 0.1 if len(shape) < 2 else 0.5 * (np.prod(shape) / shape[0]) ** -0.5
        return (name.endswith("scale") + std * rng.standard_normal(shape)).astype(np.float32)

    tensors = (
        (name, sample_tensor(name, shape))
        for name, shape in get_tensor_shapes(model_config, model_class).items()
    )
    return write_model(directory, model_config, tensors, {}, model_class)


def read_tensors(model):
    files = model.open_tensors()
    return {name: files.read(name) for name in files.shapes}


def read_metrics(workdir):
    return [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]


def read_events(file):
    data, start = file.read_bytes(), 0
    while start < len(data):  # TFRecord: length, checksum, event, checksum
        (length,) = struct.unpack_from("<Q", data, start)
        yield Event.FromString(data[start + 12 : start + 12 + length])
        start += length + 16


def read_losses(workdir):
    return [row["loss"] for row in read_metrics(workdir) if row["step"]]
