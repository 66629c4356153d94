"""The third stage: from the second, a student that makes its guided samples in four passes.

cavia train --config=distill
cavia train --config=distill --config.init_from=NAME --config.lora.rank=64
"""

from ml_collections import ConfigDict

from cavia_jax.configs import dynamic
from cavia_jax.multiview.distill import Distill


def get_config() -> ConfigDict:
    config = dynamic.get_config()
    config.update(experiment=Distill, init_from="runs/dynamic", steps=20_000)
    config.optimizer.update(learning_rate=2e-5, decay_share=0.5, ema_decay=0.999)
    config.noise.image_dropout = 0.0
    config.validation.sigmas = Distill.config_type.student.sigmas
    return config
