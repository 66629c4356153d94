"""The row "Ours (w/o Mono)" of table 3: the second stage without monocular videos.

cavia train --config=ablation_no_mono
"""

from ml_collections import ConfigDict

from cavia_jax.configs import dynamic


def get_config() -> ConfigDict:
    config = dynamic.get_config()
    del config.sources["monocular"]
    return config
