"""Another loss weighting, with a config key of its own: Min-SNR (Hang et al. 2023).

cavia train --config=examples/min_snr.py --config.gamma=2
"""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array
from ml_collections import ConfigDict

from cavia_jax.configs import smoke
from cavia_jax.multiview.config import MultiViewRunConfig
from cavia_jax.multiview.experiment import MultiView
from cavia_jax.multiview.objective import NoisedClips


@dataclass(frozen=True)
class MinSnrConfig(MultiViewRunConfig):
    gamma: float = 5.0  # the most weight that a nearly clean sample can have


class MinSnr(MultiView):
    config_type = MinSnrConfig
    config: MinSnrConfig

    def loss(self, weights: dict, example: NoisedClips) -> tuple[Array, dict[str, Array]]:
        # The stock losses weigh a squared error by 1 + SNR. This weighs it by min(SNR, gamma).
        losses, snr = self.objective.losses(weights, example), example.sigma**-2
        weighted = losses * jnp.minimum(snr, self.config.gamma) / (1 + snr)
        return weighted.mean(), {"stock_loss": losses.mean()}


def get_config() -> ConfigDict:
    config = smoke.get_config()
    config.experiment = MinSnr
    return config
