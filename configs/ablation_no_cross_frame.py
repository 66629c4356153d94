"""The row "w/o Cross-frame" of tables 3 and 4: Plücker rays, and SVD's own attention.

cavia train --config=ablation_no_cross_frame
"""

from ml_collections import ConfigDict

from cavia_jax.configs import static
from cavia_jax.evaluation.ablation.variants import VARIANTS


def get_config() -> ConfigDict:
    config = static.get_config()
    config.switches.update(vars(VARIANTS["no_cross_frame"].switches))
    return config
