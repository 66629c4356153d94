"""The model that ships with the package: 64×64, from scratch, on synthetic scenes.

cavia train --config=demo
"""

from ml_collections import ConfigDict

from cavia_jax.training.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.sources = {"synthetic-dynamic": 1.0}
    config.update(steps=12_000, batch_size=16, log_every=100, checkpoint_every=2000, remat=False)
    config.update(size=(64, 64), patch_size=4)
    config.unet.update(widths=(88, 128), heads=(2, 2), attention=(False, True))
    config.unet.update(layers_per_block=1, id_features=8, norm_groups=8)
    config.optimizer.update(name="muon", learning_rate=2e-3, warmup_steps=100, decay_share=0.5)
    config.optimizer.update(beta2=0.99, ema_decay=0.995)
    # Pixels are more redundant than latents, so a scene's layout is settled at higher noise.
    config.noise.sigma.update(mean=1.5, std=1.8)
    config.noise.cond_aug.update(mean=-4.0)
    config.noise.image_dropout = 0.03
    config.sampling.guidance = (1.0, 1.0)
    return config
