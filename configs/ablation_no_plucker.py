"""The row "w/o Plücker" of tables 3 and 4: MotionCtrl's pose vector, and SVD's own attention.

cavia train --config=ablation_no_plucker
"""

from ml_collections import ConfigDict

from cavia_jax.configs import static
from cavia_jax.evaluation.ablation.variants import VARIANTS


def get_config() -> ConfigDict:
    config = static.get_config()
    config.switches.update(vars(VARIANTS["no_plucker"].switches))
    return config
