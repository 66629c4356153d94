"""A student of the demo model, which a CPU can train.

cavia train --config=distill_demo
"""

from ml_collections import ConfigDict

from cavia_jax.configs import demo
from cavia_jax.multiview.distill import Distill


def get_config() -> ConfigDict:
    config = demo.get_config()
    config.update(experiment=Distill, init_from="demo", loader_threads=1)
    config.update(steps=500, batch_size=2, log_every=10, checkpoint_every=50)
    config.optimizer.update(learning_rate=3e-4, warmup_steps=10, decay_share=0.7, ema_decay=0.0)
    config.noise.image_dropout = 0.0
    config.sampling.guidance = None
    return config
