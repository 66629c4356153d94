import pytest

from cavia_jax.models.config import AutoencoderConfig, ModelConfig, Switches, VideoSettings
from tests.demo.conftest import TINY, write_random_model
from tests.demo.conftest import toy_model as toy_model


@pytest.fixture(scope="session")
def latent_model(tmp_path_factory):
    """A model with an autoencoder and the warp, whose results have the shape of their photo."""
    config = ModelConfig(
        TINY,
        autoencoder=AutoencoderConfig((32, 32), layers_per_block=1),
        clip=None,
        switches=Switches(plucker=True, warp=True),
        settings=VideoSettings(frames=2, size=(16, 16), steps=3, longer_side=16),
    )
    return write_random_model(tmp_path_factory.mktemp("latent"), config)
