"""The paper's first stage, with the model also shown the image as each camera would see it.

Built data sets hold no depth, so their clips are warped through the default surface. A tenth of
the steps are synthetic rooms, which teach the model to trust a warp through true depth.

cavia train --config=static_warp
"""

from ml_collections import ConfigDict

from cavia_jax.configs import static


def get_config() -> ConfigDict:
    config = static.get_config()
    config.switches.warp = True
    stored_sources = {name: round(0.9 * weight, 6) for name, weight in config.sources.items()}
    config.sources = {**stored_sources, "synthetic-rooms": 0.1}
    return config
