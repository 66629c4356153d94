"""A tiny model on synthetic scenes: proves that training runs, with nothing to download.

cavia train --config=smoke
"""

from ml_collections import ConfigDict

from cavia_jax.training.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.sources = {"synthetic-dynamic": 1.0}
    config.update(steps=20, batch_size=8, log_every=5, checkpoint_every=10, remat=False)
    config.update(frames=4, size=(16, 16), patch_size=2)
    config.unet.update(widths=(16,), heads=(1,), attention=(False,), layers_per_block=0)
    config.unet.update(id_features=8, norm_groups=4)
    config.optimizer.update(learning_rate=3e-3, warmup_steps=2)
    return config
