"""A third stage, not in the paper: learns to take any frames as given, and so to make long videos.

cavia train --config=extended
"""

from ml_collections import ConfigDict

from cavia_jax.configs import dynamic


def get_config() -> ConfigDict:
    config = dynamic.get_config()
    config.update(init_from="runs/dynamic", steps=100_000)
    config.switches.conditioning_frames = True
    return config
