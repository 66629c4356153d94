"""Your own footage on one 16 GB GPU: LoRA on the attention, and the whole input convolution.

Build your clips into data/footage with `cavia data build` or `cavia curate`, then:

cavia train --config=one_gpu
"""

from ml_collections import ConfigDict

from cavia_jax.training.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.init_from = "models/svd"
    config.sources = {"footage": 1.0}
    config.update(steps=5000, batch_size=4, accumulation=4, log_every=10, checkpoint_every=250)
    config.lora.rank = 64
    config.optimizer.update(learning_rate=2e-4, warmup_steps=100, decay_share=0.3, ema_decay=0.999)
    return config
