"""A short last stage at SVD's own 576×1024, with a quarter of the steps in portrait.

A set holds frames of one size, so each orientation has its own:

cavia data build FORMAT SOURCE --size 576x1024 --out data/landscape
cavia data build FORMAT SOURCE --size 1024x576 --out data/portrait
cavia train --config=high_resolution

Without portrait clips, add --config.shapes.portrait.weight=0.
"""

from ml_collections import ConfigDict

from cavia_jax.configs import static


def get_config() -> ConfigDict:
    config = static.get_config()
    config.update(init_from="runs/dynamic", steps=10_000, batch_size=32, size=(576, 1024))
    config.sources = {"landscape": 1.0, "portrait": 1.0}
    config.shapes = {
        "landscape": {"weight": 0.75, "sources": ("landscape",)},
        "portrait": {"weight": 0.25, "size": (1024, 576), "sources": ("portrait",)},
    }
    config.strides.by_source = {}
    config.noise.sigma.mean = 1.0  # larger frames need more noise to hide their content
    config.optimizer.update(learning_rate=3e-5, warmup_steps=200)
    return config
