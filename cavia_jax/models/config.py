"""The dataclasses that describe a model. The defaults are Stable Video Diffusion's."""

from dataclasses import dataclass, field
from typing import Literal

from cavia_jax.cameras.path import Unit
from cavia_jax.diffusion.sampling import NOISE_RANGE
from cavia_jax.errors import CaviaError

# What the gradient recomputes: whole blocks (True), or nothing (False). "attention" keeps
# attention's output, and "matmuls" also keeps those of matmuls and convolutions.
Remat = bool | Literal["matmuls", "attention"]
REMAT_POLICIES: tuple[Remat, ...] = (False, "matmuls", "attention", True)  # by rising recomputation


@dataclass(frozen=True)
class UNetConfig:
    """The UNet's sizes. Each tuple has one entry per resolution level.

    Args:
        widths: the channels of each level.
        heads: the attention heads of each level.
        attention: whether each level has attention. The middle block always has it.
        layers_per_block: the ResNet layers in each down block.
        transformer_depth: the blocks in each transformer.
        norm_groups: the groups of each group norm.
    """

    widths: tuple[int, ...] = (320, 640, 1280, 1280)
    heads: tuple[int, ...] = (5, 10, 20, 20)
    attention: tuple[bool, ...] = (True, True, True, False)  # the middle always has it
    layers_per_block: int = 2
    transformer_depth: int = 1
    id_features: int = 256  # sinusoids for each of fps, motion and cond_aug
    norm_groups: int = 32
    diffusers_epsilons: bool = False  # most ResNets have 1e-6, and not the original's 1e-5

    def __post_init__(self) -> None:
        if not 0 < len(self.widths) == len(self.heads) == len(self.attention):
            raise CaviaError("unet.widths, heads and attention need one entry per level each.")
        for width, heads in zip(self.widths, self.heads, strict=True):
            if min(width, heads, self.norm_groups) < 1 or width % heads or width % self.norm_groups:
                raise CaviaError(
                    f"Width {width} must be a multiple of its {heads} heads "
                    f"and of the {self.norm_groups} norm groups."
                )


@dataclass(frozen=True)
class AutoencoderConfig:
    """The autoencoder's sizes. Each level after the first halves the resolution."""

    widths: tuple[int, ...] = (128, 256, 512, 512)
    layers_per_block: int = 2
    latent_channels: int = 4
    scaling_factor: float = 0.18215


@dataclass(frozen=True)
class ClipConfig:
    """The sizes of CLIP's vision transformer."""

    width: int = 1280
    mlp_width: int = 5120
    layers: int = 32
    heads: int = 16
    image_size: int = 224
    patch_size: int = 14
    projection_width: int = 1024
    quick_gelu: bool = False  # OpenAI's CLIP models; SVD's uses the exact GELU


@dataclass(frozen=True)
class Switches:
    """Cavia's changes to SVD. With all off, the network is SVD."""

    plucker: bool = False
    cross_frame: bool = False
    cross_view: bool = False
    warp: bool = False  # not in the paper: the image, re-projected into each camera
    pose_vector: bool = False  # MotionCtrl's conditioning, for the ablation without Plücker rays
    ray_encoder: bool = False  # CameraCtrl's conditioning, whose encoder stays frozen
    conditioning_frames: bool = False  # not in the paper: any frame of any view may be given

    @property
    def takes_cameras(self) -> bool:
        return self.plucker or self.warp or self.pose_vector or self.ray_encoder


@dataclass(frozen=True)
class VideoSettings:
    """The conditions that the model was trained with, which are its defaults for sampling."""

    frames: int = 14
    size: tuple[int, int] = (576, 1024)  # height, width
    fps_id: int = 6
    motion_id: int = 127
    cond_aug: float = 0.02
    steps: int = 25
    guidance: tuple[float, float] = (1.0, 2.5)  # at the first and the last frame
    noise_range: tuple[float, float] = NOISE_RANGE  # the highest and the lowest σ of sampling
    longer_side: int = 0  # if set, replaces `size` by the image's aspect ratio at this length
    sampler: str = "default"  # a key of `diffusion.sampling.SAMPLERS`
    # The only noise levels that a distilled model was trained on. Its weights include `guidance`.
    student_sigmas: tuple[float, ...] = ()

    @property
    def fps(self) -> int:
        """The frame rate. SVD was conditioned on that minus one."""
        return self.fps_id + 1


@dataclass(frozen=True, kw_only=True)
class CodecConfig:
    """The sizes of the frozen networks around a denoiser. None omits a network."""

    autoencoder: AutoencoderConfig | None = AutoencoderConfig()
    patch_size: int = 4  # pixel patches are the latents of a model without an autoencoder
    clip: ClipConfig | None = ClipConfig()

    @property
    def latent_channels(self) -> int:
        return self.autoencoder.latent_channels if self.autoencoder else 3 * self.patch_size**2

    @property
    def pixels_per_latent(self) -> int:
        """The pixels along one side of a latent cell."""
        return 2 ** (len(self.autoencoder.widths) - 1) if self.autoencoder else self.patch_size


@dataclass(frozen=True)
class ModelConfig(CodecConfig):
    """The description of an SVD or Cavia model, as model.json stores it."""

    unet: UNetConfig = UNetConfig()
    switches: Switches = Switches()
    settings: VideoSettings = VideoSettings()
    # Extra per-frame conditions, as (name, channels per pixel).
    inputs: tuple[tuple[str, int], ...] = ()
    inpaints: bool = False  # keeps the warp's visible pixels, and generates only the rest
    predicts_clean: bool = False  # outputs the clean sample, in place of EDM's mixture with noise
    inverse_poses: bool = False  # the pose vector is world-to-camera, as MotionCtrl's is
    max_frames: int = 0  # the length of the ray encoder's position embeddings
    # It scales the cameras and not the network, so a model saved without one still compares equal.
    unit: Unit = field(default=Unit(), compare=False)

    def __post_init__(self) -> None:
        if self.switches.ray_encoder and not self.max_frames:
            raise CaviaError("Only a model that was converted from CameraCtrl has a ray encoder.")
        self.check_frames(self.settings.frames)
        if self.inpaints and (self.autoencoder or not self.switches.warp):
            raise CaviaError("A model that inpaints needs the warp switch on, and no autoencoder.")

    @property
    def extra_channels(self) -> dict[str, int]:
        """The channels per latent cell of each entry of `Conditions.extra`."""
        pixels_per_cell = self.pixels_per_latent**2
        channels = {name: count * pixels_per_cell for name, count in self.inputs}
        if self.switches.warp:
            # Its latent, its visibility mask, and a flag that is set if no depth was given.
            channels["warp"] = self.latent_channels + pixels_per_cell + 1
        if self.switches.conditioning_frames:
            channels["given"] = self.latent_channels + 1  # their latents, and their mask
        return channels

    @property
    def size_multiple(self) -> int:
        """The number that a frame's height and width in pixels must be multiples of."""
        return self.pixels_per_latent * 2 ** (len(self.unet.widths) - 1)

    def check_frames(self, frames: int) -> None:
        """Raises CaviaError if `frames` exceeds the ray encoder's `max_frames`."""
        if self.switches.ray_encoder and frames > self.max_frames:
            raise CaviaError(f"This model makes at most {self.max_frames} frames, not {frames}.")

    def size_for(self, image_size: tuple[int, int]) -> tuple[int, int]:
        """Returns the default (height, width) of the videos from an image of `image_size`."""
        longer_side, multiple = self.settings.longer_side, self.size_multiple
        if not longer_side:
            return self.settings.size
        exact_sides = (side / max(image_size) * longer_side for side in image_size)
        height, width = (multiple * max(round(side / multiple), 1) for side in exact_sides)
        return height, width

    def get_latent_shape(self, size: tuple[int, int]) -> tuple[int, int, int]:
        """Returns the latent (h, w, c). Raises CaviaError if `size` does not fit the UNet."""
        multiple = self.size_multiple
        if any(side < multiple or side % multiple for side in size):
            below = [max(side // multiple, 1) * multiple for side in size]
            above = [max(-(-side // multiple), 1) * multiple for side in size]
            nearest = " or ".join(dict.fromkeys(f"{h}×{w}" for h, w in (below, above)))
            raise CaviaError(
                f"Size {size[0]}×{size[1]} does not fit this model: height and width must be "
                f"multiples of {multiple}. Nearest: {nearest}."
            )
        height, width = (side // self.pixels_per_latent for side in size)
        return height, width, self.latent_channels
