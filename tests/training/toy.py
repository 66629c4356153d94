"""A second experiment, a linear denoiser, for the tests that are not about the UNet."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from cavia_jax import Result
from cavia_jax.data.mixture import Stream
from cavia_jax.models.codec import LatentModel
from cavia_jax.models.config import CodecConfig
from cavia_jax.training.config import OptimizerConfig, RunConfig
from cavia_jax.training.experiment import Experiment
from cavia_jax.training.loop import run_experiment
from cavia_jax.weights.folder import Folder

WIDTH, BATCH_SIZE = 256, 8
CONFIG = RunConfig(
    sources={"toy": 1.0},
    steps=6,
    batch_size=BATCH_SIZE,
    log_every=1,
    checkpoint_every=2,
    loader_threads=0,
    optimizer=OptimizerConfig(learning_rate=1e-2, warmup_steps=1),
)


@dataclass(frozen=True)
class Size(CodecConfig):
    width: int = WIDTH


class Linear(LatentModel):
    network = "net"

    def init(self, key):
        return {"net": {"kernel": jnp.eye(WIDTH)}}

    def init_frozen(self, key):
        return {}


class LinearFolder(Folder):
    kind, config_type, model_type = "toy", Size, Linear
    shipped = Path(__file__).parent


class Noised(NamedTuple):
    clean: jax.Array
    noise: jax.Array
    sigma: jax.Array


@dataclass(frozen=True)
class Toy(Experiment):
    scale: Callable[[int], float] = lambda step: 1.0  # called as each step's batch is read

    config_type, folder_type, model = RunConfig, LinearFolder, Linear(Size())

    def prepare(self, frozen, batch, keys):
        noise = jax.vmap(lambda key: jax.random.normal(key, (1, WIDTH)))(keys)
        return Noised(batch["x"], noise, jnp.ones(len(keys)))

    def loss(self, weights, example):
        clean, noise, sigma = example
        estimate = (clean + sigma[:, None, None] * noise) @ weights["net"]["kernel"]
        return jnp.mean((estimate - clean) ** 2), {}

    def planned_batches(self, samples):
        return [(1.0, {"x": jax.ShapeDtypeStruct((samples, 1, WIDTH), jnp.float32)})], ""

    def narrow(self):
        return Toy(self.config)

    def attention_shapes(self):
        return {(128, 64)}

    def streams(self, split):
        def get_batch(sample_indices):
            draws = [
                np.random.default_rng(n).standard_normal((1, WIDTH), "f4") for n in sample_indices
            ]
            return {
                "x": np.stack(draws) * np.float32(self.scale(sample_indices[0] // BATCH_SIZE + 1))
            }

        return [Stream(1.0, 1, get_batch)]

    def preview(self, weights, batch, mesh):
        values = np.abs(batch["x"] @ weights["net"]["kernel"])[0, 0, :24]
        frames = np.uint8(50 * values).reshape(1, 2, 2, 2, 3)
        return [(Result(frames, [], keyframes=[0]), frames)]


def get_config():
    return ConfigDict(dataclasses.asdict(CONFIG) | {"experiment": Toy})


def train(workdir, scale=lambda step: 1.0, devices=1, **keys):
    """Trains the toy with `keys` changed in its config, and returns the exported kernel."""
    experiment = Toy(dataclasses.replace(CONFIG, **keys), scale=scale)
    return read_kernel(run_experiment(experiment, workdir, devices=jax.devices()[:devices]))


def read_kernel(model):
    return LinearFolder.open(model).open_tensors().read("net/kernel")
