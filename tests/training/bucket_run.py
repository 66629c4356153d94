"""The config of test_emulated_bucket.py: the toy model, on a real store, with shorter waits."""

import asyncio
from types import SimpleNamespace

import gcsfs.retry

from cavia_jax.data.packing import Strides
from cavia_jax.data.streams import DataConfig, open_streams
from cavia_jax.io import lock
from tests.training import toy

lock.HEARTBEAT_SECONDS = 1.0  # a killed run's lock is watched for three of these
gcsfs.retry.asyncio = SimpleNamespace(sleep=lambda seconds: asyncio.sleep(seconds / 50))


class StoredFramesExperiment(toy.Toy):
    def streams(self, split):
        config = self.config
        data = DataConfig(config.data_dir, config.sources, 2, 2, (8, 8), Strides(), config.seed)
        return open_streams(data, split)

    def prepare(self, frozen, batch, keys):
        pixels = batch["frames"].reshape(len(keys), 1, -1)[..., -toy.WIDTH :]
        return super().prepare(frozen, {"x": pixels / 64}, keys)


def get_config():
    config = toy.get_config()
    config.update(
        experiment=StoredFramesExperiment, init_from="models/start", steps=9, checkpoint_every=3
    )
    config.update(keep_checkpoints=2, loader_threads=2)
    config.sources = {"rooms": 1.0}
    return config
