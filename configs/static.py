"""The paper's first stage: from SVD, on static scenes and objects.

Each source is a folder in data/, made by `cavia data build` or `cavia render`.
The paper splits RealEstate10K as pixelSplat does:

cavia data build pixelsplat SOURCE --out data/re10k

The paper gives no weights; these favour real scenes.

cavia train --config=static
"""

from ml_collections import ConfigDict

from cavia_jax.training.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.init_from = "models/svd"
    config.sources = {
        "re10k": 0.25,
        "dl3dv": 0.15,
        "mvimgnet": 0.15,
        "co3d": 0.1,
        "wildrgbd": 0.1,
        "objaverse": 0.25,
    }
    config.update(steps=500_000, batch_size=128, views=2, frames=14, size=(256, 256))
    config.strides.update(static=(1, 8), monocular=(1, 2), dynamic=(1, 1))
    config.strides.by_source = {"re10k": (8, 8)}  # as in appendix B, where a clip is long enough
    config.optimizer.learning_rate = 1e-4
    config.validation.update(every=1000, videos_every=5000)
    return config
