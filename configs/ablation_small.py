"""What `cavia ablate` trains five times, sized for a CPU. With a GPU, give it `--config=demo`.

cavia ablate --out runs/ablation
"""

from ml_collections import ConfigDict

from cavia_jax.configs import demo


def get_config() -> ConfigDict:
    config = demo.get_config()
    config.sources = {"synthetic-ball": 1.0}
    config.update(steps=2500, batch_size=8, checkpoint_every=500, loader_threads=1)
    config.update(frames=3, size=(16, 16), predicts_clean=True)
    config.unet.update(widths=(64,), heads=(2,), attention=(True,), layers_per_block=0)
    config.optimizer.update(learning_rate=4e-3, warmup_steps=50, ema_decay=0.99)
    config.noise.sigma.update(mean=1.8, std=1.2)  # where the ball's motion is settled
    return config
