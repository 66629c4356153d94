"""The settings of a run that trains Cavia. The defaults are the paper's."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

from cavia_jax.cameras.path import Unit
from cavia_jax.data.clip import LiveSource
from cavia_jax.data.packing import Strides
from cavia_jax.data.shapes import SampleShape
from cavia_jax.data.streams import DataConfig
from cavia_jax.diffusion.parameterization import LogNormal
from cavia_jax.diffusion.sampling import MAX_STEPS, SAMPLERS
from cavia_jax.diffusion.sampling_plan import resolve_sampling
from cavia_jax.errors import CaviaError
from cavia_jax.models.config import ModelConfig, Switches, UNetConfig, VideoSettings
from cavia_jax.multiview.frame_masks import FrameMaskConfig
from cavia_jax.training.config import RunConfig, check_range

CAVIA = Switches(plucker=True, cross_frame=True, cross_view=True)
_SHAPE_KEYS = ("views", "frames", "size")
_RESERVED_INPUT_NAMES = ("in", "out", "rays", "warp", "given")  # the UNet has a conv_NAME for each


def get_overrides(group: object) -> dict[str, Any]:
    """Returns the fields of the dataclass `group` that are not None."""
    return {key: value for key, value in vars(group).items() if value is not None}


@dataclass(frozen=True)
class SwitchOverrides:
    """The keys under `config.switches`. One that is None is inherited from `init_from`.

    Args:
        plucker: six channels of Plücker rays join the input convolution.
        cross_frame: temporal attention covers all frames and pixels of a view.
        cross_view: spatial attention covers all views at one time.
        warp: the UNet gets the image as each camera would see it.
        pose_vector: MotionCtrl's camera input.
        ray_encoder: CameraCtrl's camera input, for models converted from it.
        conditioning_frames: the UNet gets any given frames, and their mask.
    """

    plucker: bool | None = None
    cross_frame: bool | None = None
    cross_view: bool | None = None
    warp: bool | None = None
    pose_vector: bool | None = None
    ray_encoder: bool | None = None
    conditioning_frames: bool | None = None


@dataclass(frozen=True)
class SamplingConfig:
    """The trained model's `VideoSettings`. A key that is None is inherited from `init_from`.

    Args:
        sampler: "default" or "fast".
        steps: the number of sampling steps.
        guidance: one scale, or those of the first and the last frame.
        cond_aug: the standard deviation of the noise added to the image.
        noise_range: the highest and the lowest σ of sampling.
        longer_side: if not 0, results have the image's aspect ratio and this longer side.
    """

    sampler: str | None = None
    steps: int | None = None
    frames: int | None = None  # if None, as many as in training's most frequent shape
    guidance: float | tuple[float, float] | None = None
    cond_aug: float | None = None
    noise_range: tuple[float, float] | None = None
    longer_side: int | None = None

    def __post_init__(self) -> None:
        if isinstance(self.guidance, int | float):
            object.__setattr__(self, "guidance", (float(self.guidance),) * 2)
        ranges = {
            "steps": (1, MAX_STEPS),
            "frames": (1, 256),
            "longer_side": (0, 4096),
            "guidance": (0, 100),
            "cond_aug": (0, 100),
        }
        for key, limits in ranges.items():
            if getattr(self, key) is not None:
                check_range(self, "sampling.", key, *limits)
        if self.sampler not in (None, *SAMPLERS):
            raise CaviaError(f"config.sampling.sampler must be {' or '.join(SAMPLERS)}.")
        if self.noise_range and not 0 < self.noise_range[1] < self.noise_range[0] <= 10_000:
            raise CaviaError("config.sampling.noise_range is the highest σ, then the lowest.")


@dataclass(frozen=True)
class NoiseConfig:
    """The distributions of training's noise level, image noise and image dropout.

    Args:
        sigma: a sample's noise level.
        cond_aug: the noise added to the image.
        image_dropout: the probability that the image's latent and embedding are both dropped.
    """

    sigma: LogNormal = LogNormal(0.7, 1.6)
    cond_aug: LogNormal = LogNormal(-3.0, 0.5)
    image_dropout: float = 0.1

    def __post_init__(self) -> None:
        check_range(self, "noise.", "image_dropout", 0, 1)
        for key in ("sigma", "cond_aug"):
            check_range(getattr(self, key), f"noise.{key}.", "mean", -20, 20)
            check_range(getattr(self, key), f"noise.{key}.", "std", 0, 5)


@dataclass(frozen=True)
class MultiViewRunConfig(RunConfig):
    """The keys of a `MultiView` run, besides `RunConfig`'s. Subclass it to add your own.

    Args:
        live_sources: sources that generate their samples on demand, by their names in `sources`.
        views: the number of views in a sample.
        frames: the number of frames in a view.
        size: (height, width) in pixels.
        shapes: by name, several variants of those three keys, among which the steps are divided.
        strides: the range of steps between the frames that are taken from a clip.
        scene_scale: False normalises stored clips even for a model whose unit is tied to the scene,
            unless it has the warp and they are in scene units. None keeps a resumed run's value,
            which is False for runs begun with release 0.3.0 or earlier.
        fps_id: SVD's frame-rate condition, which is the frames per second minus one.
        motion_id: SVD's motion bucket.
        switches: Cavia's changes to SVD.
        inputs: the channel count of each extra per-frame condition. 0 drops an inherited one.
        inpaints: with the warp, keep its pixels and generate only the rest.
        unet: the UNet's sizes, when training from scratch.
        patch_size: the pixels along a latent cell's side, when training from scratch.
        predicts_clean: the UNet outputs the clean sample without EDM's skip connection, when
            training from scratch. A very narrow UNet then leaves less grain.
        noise: the distributions of the noise.
        frame_masks: which frames are given, with the `conditioning_frames` switch.
        sampling: the trained model's defaults for generation.

    Raises:
        CaviaError: if a value is out of range.
    """

    live_sources: dict[str, LiveSource] = field(default_factory=dict)
    views: int = 2
    frames: int = 14
    size: tuple[int, int] = (256, 256)
    shapes: dict[str, SampleShape] = field(default_factory=dict)
    strides: Strides = Strides()
    scene_scale: bool | None = field(default=None, metadata={"earlier_value": False})
    fps_id: int = VideoSettings.fps_id
    motion_id: int = VideoSettings.motion_id

    switches: SwitchOverrides | Switches = SwitchOverrides()
    inputs: dict[str, int] = field(default_factory=dict)
    inpaints: bool | None = None
    unet: UNetConfig = UNetConfig()
    patch_size: int = 4
    predicts_clean: bool = False
    noise: NoiseConfig = NoiseConfig()
    frame_masks: FrameMaskConfig = FrameMaskConfig()
    sampling: SamplingConfig = SamplingConfig()

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self, "", "views frames size patch_size", 1, 4096)
        check_range(self, "", "fps_id motion_id", 0, 1000)
        check_range(self.unet, "unet.", "layers_per_block", 0, 64)
        check_range(self.unet, "unet.", "transformer_depth", 1, 64)
        check_range(self.unet, "unet.", "id_features widths", 2, 2**16)
        check_range(self, "", "inputs", 0, 4096)
        for name in self.inputs:
            if name in _RESERVED_INPUT_NAMES or not name.isidentifier():
                raise CaviaError(f"config.inputs cannot have the name {name!r}.")
        if any(size % 2 for size in (self.unet.id_features, *self.unet.widths)):
            raise CaviaError("config.unet.widths and id_features must be even.")
        if self.shapes:
            self._check_shapes()

    def _check_shapes(self) -> None:
        """Raises CaviaError for a shape that is out of range, or that does not match `sources`."""
        used_sources = {name for name, weight in self.sources.items() if weight}
        for name, shape in self.shapes.items():
            keys = " ".join(key for key in _SHAPE_KEYS if getattr(shape, key) is not None)
            check_range(shape, f"shapes.{name}.", keys, 1, 4096)
            check_range(shape, f"shapes.{name}.", "weight", 0)
            if shape.weight and shape.sources is not None:
                is_known = self.sources.keys() >= set(shape.sources)
                if not is_known or used_sources.isdisjoint(shape.sources):
                    raise CaviaError(
                        f"config.shapes.{name}.sources must name some of the sources "
                        f"({', '.join(sorted(used_sources))}), unlike {shape.sources}."
                    )
        if not any(shape.weight for shape in self.shapes.values()):
            raise CaviaError("config.shapes needs a shape with a positive weight.")
        for name in sorted(used_sources):
            if not any(shape.reads(name) for shape in self.shapes.values()):
                raise CaviaError(f"config.sources has {name}, which none of config.shapes reads.")

    @property
    def data(self) -> DataConfig:
        """The keys that decide the training data, before `shapes` varies them."""
        names = [entry.name for entry in dataclasses.fields(DataConfig)]
        return DataConfig(**{name: getattr(self, name) for name in names})

    @property
    def data_by_shape(self) -> dict[str, DataConfig]:
        """Each shape's data, by descending weight and then by name. Without `shapes`, `data`."""
        shapes = sorted(self.shapes.items(), key=lambda item: (-item[1].weight, item[0]))
        return {
            name: shape.make_data_config(name, self.data) for name, shape in shapes if shape.weight
        } or {"": self.data}

    def map_sizes(self, resize: Callable[[tuple[int, int]], tuple[int, int]]) -> Self:
        """Returns this config with `resize` applied to `size`, and to each shape's own."""
        shapes = {
            name: dataclasses.replace(shape, size=shape.size and resize(shape.size))
            for name, shape in self.shapes.items()
        }
        return dataclasses.replace(self, size=resize(self.size), shapes=shapes)

    def resolve_inherited_defaults(self, pretrained_config: ModelConfig | None) -> Self:
        defaults = _get_inherited_config(pretrained_config)
        switches = dataclasses.replace(defaults.switches, **get_overrides(self.switches))
        inpaints = self.inpaints
        if inpaints is None:
            inpaints = defaults.inpaints and switches.warp
        inputs = dict(defaults.inputs) | self.inputs
        return dataclasses.replace(self, switches=switches, inputs=inputs, inpaints=inpaints)

    def model(self, start: ModelConfig | None) -> ModelConfig:
        """Returns the model to train: the networks of `start`, if any, with these conditions."""
        if start and resolve_sampling(start).is_distilled:
            raise CaviaError(
                f"{self.init_from} is a distilled student. Train its teacher, and distil that."
            )
        resolved = self.resolve_inherited_defaults(start)
        networks = start or ModelConfig(
            self.unet,
            autoencoder=None,
            patch_size=self.patch_size,
            clip=None,
            predicts_clean=self.predicts_clean,
        )
        shapes = list(self.data_by_shape.values())
        for shape in shapes:
            networks.get_latent_shape(shape.size)  # raises if the size does not fit

        overrides: dict[str, Any] = {"frames": shapes[0].frames, "size": shapes[0].size}
        overrides |= {"fps_id": self.fps_id, "motion_id": self.motion_id}
        inherited = _get_inherited_config(start).settings
        inherited_networks = dataclasses.replace(networks, settings=inherited)
        overrides["steps"] = resolve_sampling(inherited_networks, self.sampling.sampler).steps
        overrides |= get_overrides(self.sampling)
        switches = Switches(**vars(resolved.switches))
        model_config = dataclasses.replace(
            networks,
            switches=switches,
            settings=dataclasses.replace(inherited, **overrides),
            inputs=tuple(sorted((name, count) for name, count in resolved.inputs.items() if count)),
            inpaints=bool(resolved.inpaints),
            unit=self._get_unit(switches),
        )
        model_config.check_frames(max(shape.frames for shape in shapes))
        return model_config

    def _get_unit(self, switches: Switches) -> Unit:
        """Returns a normalised unit if most samples are stored clips and the warp is off.

        That is the paper's setting. Live scenes and the warp tie travel to the scene's depth.
        """
        sources = [item for data in self.data_by_shape.values() for item in data.sources.items()]
        live_weight = sum(weight for name, weight in sources if name in self.data.live)
        is_mostly_stored = 2 * live_weight < sum(weight for _, weight in sources)
        return Unit(normalized=is_mostly_stored and not switches.warp)

    def without_dropout(self) -> Self:
        return dataclasses.replace(self, noise=dataclasses.replace(self.noise, image_dropout=0.0))


def _get_inherited_config(pretrained_config: ModelConfig | None) -> ModelConfig:
    """Returns `pretrained_config` if that model follows cameras, and otherwise the paper's."""
    if pretrained_config and pretrained_config.switches.takes_cameras:
        return pretrained_config
    return ModelConfig(switches=CAVIA)
