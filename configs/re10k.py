"""The paper's static stage on RealEstate10K alone.

cavia convert svd.safetensors
cavia data build pixelsplat SOURCE --out data/re10k  # the paper's split; or the format re10k
cavia train --config=re10k
"""

from ml_collections import ConfigDict

from cavia_jax.configs import static


def get_config() -> ConfigDict:
    config = static.get_config()
    config.sources = {"re10k": 1.0}
    return config
