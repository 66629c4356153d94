"""The paper's second stage: from the first, with moving objects and monocular videos.

30% of the steps are monocular, as in the paper. Static and moving scenes share the rest equally.

cavia train --config=dynamic
"""

from ml_collections import ConfigDict

from cavia_jax.configs import static


def get_config() -> ConfigDict:
    config = static.get_config()
    config.update(init_from="runs/static", steps=300_000)
    static_sources = {name: round(0.35 * weight, 6) for name, weight in config.sources.items()}
    config.sources = {**static_sources, "objaverse-dynamic": 0.35, "monocular": 0.3}
    return config
