"""The second stage of "w/o Plücker". It inherits the switches of its first.

cavia train --config=ablation_no_plucker_dynamic
"""

from ml_collections import ConfigDict

from cavia_jax.configs import dynamic


def get_config() -> ConfigDict:
    config = dynamic.get_config()
    config.init_from = "runs/ablation_no_plucker"
    return config
