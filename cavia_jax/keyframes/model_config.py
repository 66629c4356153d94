"""The architecture and settings of a keyframe model. The defaults are the full size."""

from dataclasses import dataclass

from cavia_jax.diffusion.timesteps import Timesteps
from cavia_jax.errors import CaviaError
from cavia_jax.models.config import CodecConfig

KEYFRAME_SPACING = 16  # frames from one keyframe to the next
MAX_KEYFRAMES = 5
PATCH_SIZE = 2  # latent cells along a token's side


def count_frames(keyframes: int) -> int:
    """Returns the length of a video through `keyframes` photos, those included."""
    return KEYFRAME_SPACING * (keyframes - 1) + 1


@dataclass(frozen=True)
class TransformerConfig:
    """The sizes of the diffusion transformer.

    Args:
        width: the channels of a token.
        depth: the number of blocks.
        heads: the attention heads in each block.
        feed_width: the channels of the feed-forward layer.
    """

    width: int = 1152
    depth: int = 28
    heads: int = 9
    feed_width: int = 3072

    def __post_init__(self) -> None:
        if not all(1 <= size <= 2**16 for size in vars(self).values()):
            raise CaviaError(f"The transformer's sizes must be from 1 to {2**16}, unlike {self}.")
        if self.width % (8 * self.heads):
            raise CaviaError(
                f"transformer.width {self.width} must be a multiple of 8 × {self.heads} heads."
            )


@dataclass(frozen=True)
class KeyframeSettings:
    """The settings that the model was trained with, which are its sampling defaults."""

    size: tuple[int, int] = (512, 512)  # height, width
    keyframes: int = MAX_KEYFRAMES  # the maximum in one training sample
    steps: int = 50
    guidance: float = 1.5
    fps: int = 15


@dataclass(frozen=True)
class KeyframeConfig(CodecConfig):
    """A keyframe model, as its model.json describes it."""

    transformer: TransformerConfig = TransformerConfig()
    timesteps: Timesteps = Timesteps()
    settings: KeyframeSettings = KeyframeSettings()

    def __post_init__(self) -> None:
        if any(side < 1 or side % self.pixels_per_token for side in self.settings.size):
            height, width = self.settings.size
            raise CaviaError(
                f"Size {height}×{width} does not fit this model: height and width must be "
                f"multiples of {self.pixels_per_token}."
            )

    @property
    def pixels_per_token(self) -> int:
        return PATCH_SIZE * self.pixels_per_latent

    @property
    def patches_shape(self) -> tuple[int, int, int]:
        """A frame's rows and columns of tokens, and the values in each."""
        rows, columns = (side // self.pixels_per_token for side in self.settings.size)
        return rows, columns, PATCH_SIZE**2 * self.latent_channels
