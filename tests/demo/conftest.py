import numpy as np
import pytest

from cavia_jax.models.config import ModelConfig, Switches, UNetConfig, VideoSettings
from cavia_jax.weights.folder import get_tensor_shapes, write_model

TINY = UNetConfig((8,), (1,), (False,), layers_per_block=0, id_features=8, norm_groups=2)


def write_random_model(directory, config):
    rng = np.random.default_rng(0)
    tensors = (
        (name, 0.2 * rng.standard_normal(shape, np.float32))
        for name, shape in get_tensor_shapes(config).items()
    )
    return str(write_model(directory / "model", config, tensors, {}).path)


@pytest.fixture(scope="session")
def toy_model(tmp_path_factory):
    """The folder of a model with random weights that compiles in seconds."""
    config = ModelConfig(
        TINY,
        autoencoder=None,
        clip=None,
        switches=Switches(plucker=True),
        settings=VideoSettings(frames=3, size=(16, 16), steps=3, guidance=(1.0, 1.0)),
    )
    return write_random_model(tmp_path_factory.mktemp("toy"), config)
