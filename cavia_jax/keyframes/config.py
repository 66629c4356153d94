"""The settings of a run that trains a keyframe model. The defaults are the paper's."""

from dataclasses import dataclass, fields, replace
from typing import Literal, Self

from cavia_jax.diffusion.sampling import MAX_STEPS
from cavia_jax.diffusion.timesteps import Timesteps
from cavia_jax.errors import CaviaError
from cavia_jax.keyframes.jitter import Jitter
from cavia_jax.keyframes.model_config import (
    KEYFRAME_SPACING,
    MAX_KEYFRAMES,
    KeyframeConfig,
    KeyframeSettings,
    TransformerConfig,
)
from cavia_jax.models.config import CodecConfig
from cavia_jax.training.config import RunConfig, check_range


@dataclass(frozen=True)
class InterpolationConfig:
    """The keys under `config.interpolation`, for the objective on videos.

    Args:
        keyframes: the minimum and maximum count. Each count gets equal steps, less for the clips
            that are too short for it.
        patch_dropout: a sample drops a fraction of its keyframes' patches, drawn uniformly from 0
            to this.
        lighting: "own" gives each frame its lighting vector, and "first" the first keyframe's.
        thinned_share: the fraction of steps that take only some of each gap's 15 frames, which
            is cheaper.
        thinned_frames: the frames that those steps take from each gap.
    """

    keyframes: tuple[int, int] = (2, MAX_KEYFRAMES)  # the minimum and maximum count
    strides: tuple[int, int] = (1, 1)  # the minimum and maximum step between a clip's frames
    jitter: Jitter = Jitter()
    patch_dropout: float = 0.2  # the maximum fraction of keyframe patches that a sample drops
    lighting: Literal["own", "first"] = "own"  # each frame's vector, or the first keyframe's
    thinned_share: float = 0.0  # of the steps, which train on a few of the frames between
    thinned_frames: int = 3  # for each pair of keyframes

    def __post_init__(self) -> None:
        prefix = "interpolation."
        check_range(self, prefix, "keyframes", 2, MAX_KEYFRAMES)
        check_range(self, prefix, "strides", 1, 1000)
        check_range(self, prefix, "patch_dropout thinned_share", 0, 1)
        check_range(self, prefix, "thinned_frames", 1, KEYFRAME_SPACING - 2)
        check_range(self.jitter, f"{prefix}jitter.", "brightness contrast saturation share", 0, 1)
        check_range(self.jitter, f"{prefix}jitter.", "hue", 0, 0.5)
        for key in ("keyframes", "strides"):
            minimum, maximum = getattr(self, key)
            if minimum > maximum:
                raise CaviaError(
                    f"config.{prefix}{key} must be (minimum, maximum), not ({minimum}, {maximum})."
                )


@dataclass(frozen=True)
class InpaintingConfig:
    """The keys under `config.inpainting`, for the objective on photos.

    Args:
        noised_share: the fraction of the target's patches that is noised.
    """

    conditions: int = 2  # photos besides the target
    noised_share: float = 0.8  # of the target's patches

    def __post_init__(self) -> None:
        check_range(self, "inpainting.", "conditions", 1, 16)
        check_range(self, "inpainting.", "noised_share", 0.01, 1)


@dataclass(frozen=True)
class SamplingConfig:
    """The keys under `config.sampling`: the trained model's defaults.

    Args:
        steps: the number of DDIM steps.
        guidance: the guidance scale; 1 is no guidance.
        fps: the frame rate of the video.
    """

    steps: int = KeyframeSettings.steps
    guidance: float = KeyframeSettings.guidance
    fps: int = KeyframeSettings.fps

    def __post_init__(self) -> None:
        check_range(self, "sampling.", "steps", 1, MAX_STEPS)
        check_range(self, "sampling.", "guidance", 0, 100)
        check_range(self, "sampling.", "fps", 1, 50)


@dataclass(frozen=True)
class KeyframeRunConfig(RunConfig):
    """The keys of a keyframe run. Photo sources train inpainting, and videos interpolation.

    Args:
        size: (height, width), in multiples of 16 with SVD's autoencoder, or of 2 × `patch_size`.
        condition_dropout: the fraction of samples that train the unconditional branch.
        transformer: the transformer's sizes, unless `init_from` is a keyframe model.
        timesteps: the noise schedule, unless `init_from` is a keyframe model.
        patch_size: the side of the pixel patches that are the latents without `init_from`.
    """

    size: tuple[int, int] = KeyframeSettings.size
    interpolation: InterpolationConfig = InterpolationConfig()
    inpainting: InpaintingConfig = InpaintingConfig()
    condition_dropout: float = 0.1

    transformer: TransformerConfig = TransformerConfig()  # unless init_from has one
    timesteps: Timesteps = Timesteps()  # likewise
    patch_size: int = 4  # from scratch only
    sampling: SamplingConfig = SamplingConfig()

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self, "", "size patch_size", 1, 4096)
        check_range(self, "", "condition_dropout", 0, 1)
        if self.mesh.view > 1:
            raise CaviaError("A keyframe model's samples have no views: mesh.view must be 1.")
        if self.mesh.spatial > 1:
            raise CaviaError("A keyframe model's frames are not sharded: mesh.spatial must be 1.")

    def model(self, start: CodecConfig | None) -> KeyframeConfig:
        """Returns the model to train. From Cavia or SVD, `start` gives only the encoders."""
        settings = KeyframeSettings(
            self.size, self.interpolation.keyframes[1], **vars(self.sampling)
        )
        architecture = start if isinstance(start, KeyframeConfig) else self
        codec = start or CodecConfig(autoencoder=None, patch_size=self.patch_size, clip=None)
        frozen = {key.name: getattr(codec, key.name) for key in fields(CodecConfig)}
        return KeyframeConfig(architecture.transformer, architecture.timesteps, settings, **frozen)

    def without_dropout(self) -> Self:
        return replace(self, condition_dropout=0.0)
