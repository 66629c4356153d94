"""Your own footage on a laptop: teaches the photo model what lies beyond the edges of your shots.

cavia curate holiday.mp4 --out data/footage
cavia train --config=footage
cavia evaluate --model runs/footage --data data/footage --out out/footage.json
"""

from ml_collections import ConfigDict

from cavia_jax.training.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.init_from = "photo"
    config.sources = {"footage": 1.0}
    config.update(steps=200, batch_size=2, views=1, size=(96, 96), remat=False)
    config.update(log_every=10, checkpoint_every=50)
    config.optimizer.update(learning_rate=2e-4, warmup_steps=20, decay_share=0.5, ema_decay=0.0)
    config.noise.sigma.update(mean=0.7, std=1.8)
    config.noise.image_dropout = 0.0
    return config
