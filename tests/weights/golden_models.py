"""The golden CameraCtrl and MotionCtrl as model folders, made by `cavia convert`."""

import dataclasses
import functools
import tempfile
from pathlib import Path

from cavia_jax.cli import main
from cavia_jax.models.config import AutoencoderConfig, ClipConfig, ModelConfig, UNetConfig
from cavia_jax.weights.folder import ModelFolder
from tests.training.tiny import write_random_model

CAMERACTRL, MOTIONCTRL = (
    Path(__file__).parent / "golden" / f"{name}_tiny" for name in ("cameractrl", "motionctrl")
)
# The golden cases have no autoencoder or CLIP, so those are random. The UNet has MotionCtrl's
# sizes.
BASE_CONFIG = ModelConfig(
    UNetConfig((32, 64), (2, 4), (True, False), layers_per_block=1, id_features=8),
    autoencoder=AutoencoderConfig((32,) * 4, layers_per_block=1),
    clip=ClipConfig(16, 16, layers=1, heads=1, image_size=8, patch_size=4, projection_width=20),
)
_TEMPORARY_DIRECTORY = tempfile.TemporaryDirectory()


def convert_checkpoint(name, source, *flags):
    output_directory = Path(_TEMPORARY_DIRECTORY.name, name)
    main(["convert", str(source), *map(str, flags), f"--out={output_directory}"])
    return ModelFolder.open(output_directory)


@functools.cache
def get_base_model(**changes):
    return write_random_model(
        Path(tempfile.mkdtemp(dir=_TEMPORARY_DIRECTORY.name)),
        dataclasses.replace(BASE_CONFIG, **changes),
    )


@functools.cache
def get_cameractrl_base():
    return convert_checkpoint("svd", CAMERACTRL / "unet", "--base", get_base_model().path)


@functools.cache
def get_cameractrl():
    return convert_checkpoint(
        "camera", CAMERACTRL / "cameractrl.ckpt", "--base", get_cameractrl_base().path
    )


@functools.cache
def get_motionctrl():
    return convert_checkpoint(
        "motion", MOTIONCTRL / "motionctrl.ckpt", "--base", get_base_model().path
    )
