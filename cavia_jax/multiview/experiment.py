"""The experiment that trains Cavia's UNet."""

import itertools
import math
from collections import defaultdict
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from cavia_jax.cameras import Cameras
from cavia_jax.cameras.path import Unit
from cavia_jax.data.clip import Batch
from cavia_jax.data.latents import compute_encoder_fingerprint
from cavia_jax.data.mixture import Stream, compute_kind_fractions
from cavia_jax.data.shapes import open_shape_streams
from cavia_jax.data.streams import open_streams
from cavia_jax.diffusion.sampling_plan import resolve_sampling
from cavia_jax.models.codec import Params, make_shape_struct
from cavia_jax.models.config import ClipConfig, UNetConfig
from cavia_jax.multiview.conditioning import ConditioningInputs
from cavia_jax.multiview.config import MultiViewRunConfig
from cavia_jax.multiview.objective import NoisedClips, Objective
from cavia_jax.multiview.pipeline import Pipeline
from cavia_jax.sampling.result import Result
from cavia_jax.training.experiment import Experiment
from cavia_jax.training.step import Metrics
from cavia_jax.weights.folder import ModelFolder


class MultiView(Experiment[MultiViewRunConfig]):
    """Trains Cavia's UNet on clips with cameras. Subclass it to change the loss or the inputs.

    The trainer creates the class that `config.experiment` names. A subclass may override
    `prepare`, `loss`, `inputs` and `teachers`, and name its own keys in `config_type`.

    Args:
        config: the run's settings.
        pretrained_model: the model that `config.init_from` names, or None to train from scratch.
    """

    config_type = MultiViewRunConfig
    folder_type = ModelFolder

    @cached_property
    def objective(self) -> Objective:
        """The stock loss, whose `losses(weights, example)` gives one value for each sample."""
        return Objective(self.model, self.config.noise, self.config.frame_masks)

    def inputs(self, batch: Batch) -> Batch:
        """Computes those of `config.inputs` that `batch` does not hold. It runs under `jax.jit`.

        Args:
            batch: arrays that begin [B, V], such as the uint8 "frames" [B, V, F, H, W, 3].

        Returns:
            Each condition by its name, as floats [B, V or 1, F or 1, H, W, C]. By default, none.
        """
        return {}

    def prepare(self, frozen: Params, batch: Batch, keys: Array) -> NoisedClips:
        """Encodes a batch and draws its noise: the part of a step that needs no gradient.

        Args:
            frozen: the weights that do not train, such as the encoder's and CLIP's.
            batch: arrays that begin [B, V].
            keys: one PRNG key for each sample, [B].

        Returns:
            The `example` that `loss` gets.

        Raises:
            CaviaError: if a condition in `config.inputs` is missing or has the wrong shape.
        """
        return self.objective.prepare(frozen, batch | self.inputs(batch), keys)

    def loss(self, weights: Params, example: NoisedClips) -> tuple[Array, Metrics]:
        """Computes the loss that training differentiates.

        Args:
            weights: the UNet's under "unet", the frozen networks', and each teacher's by its name.
            example: what `prepare` returned.

        Returns:
            The scalar mean loss, and other scalars to log by their names.
        """
        return self.objective.loss(weights, example), {}

    def get_fully_trained_layers(self) -> tuple[str, ...]:
        """Returns the layers that read the conditions, which LoRA trains in full."""
        input_names = ("in", "rays", *self.model.config.extra_channels)
        return ("pose", "pose_features", "processor", *(f"conv_{name}" for name in input_names))

    def get_camera_keys(self) -> tuple[str, ...]:
        return ("camera_to_world",) if self.model.config.switches.takes_cameras else ()

    def get_latent_width(self) -> int:
        """Returns the greatest common divisor of the shapes' widths, so that a mesh suits all."""
        sizes = (data.size for data in self.config.data_by_shape.values())
        return math.gcd(*(self.model.config.get_latent_shape(size)[1] for size in sizes))

    def scale_width(self, factor: float) -> Experiment:
        multiple = self.model.config.size_multiple
        config: Any = self.config.map_sizes(  # mypy cannot match it with the base's type variable
            lambda size: (size[0], math.ceil(size[1] * factor / multiple) * multiple)
        )
        return replace(self, config=config)

    def narrow(self) -> Experiment:
        """Returns this run with up to two UNet levels of width 64, which any mesh still shards."""
        model_config = self.model.config
        level_count = min(len(model_config.unet.widths), 2)
        unet = UNetConfig(
            widths=(64,) * level_count,
            heads=(2,) * level_count,
            attention=(False,) * level_count,
            layers_per_block=0,
            id_features=8,
            norm_groups=4,
        )
        clip = model_config.clip and ClipConfig(16, 16, 1, 1, 8, patch_size=4, projection_width=64)
        model_config = replace(model_config, unet=unet, clip=clip, autoencoder=None, patch_size=2)
        shapes = {
            name: replace(shape, size=None, sources=None)
            for name, shape in self.config.shapes.items()
        }
        return self.make_narrow_experiment(MultiView, model_config, size=(8, 8), shapes=shapes)

    def planned_batches(self, samples: int) -> tuple[list[tuple[float, Batch]], str]:
        live_kinds = {name: source.kind for name, source in self.config.data.live.items()}
        shapes = self.config.data_by_shape.values()
        total_weight = sum(sum(data.sources.values()) for data in shapes) or 1
        fractions: dict[tuple[int, ...], float] = defaultdict(float)  # by (V, F, H, W)
        monocular_fraction, unbuilt_notes = 0.0, []
        for data in shapes:
            kind_fractions, unbuilt_names = compute_kind_fractions(data, live_kinds)
            shape_fraction = sum(data.sources.values()) / total_weight
            monocular_part = shape_fraction * kind_fractions["monocular"]
            monocular_fraction += monocular_part
            fractions[1, data.frames, *data.size] += monocular_part
            fractions[data.views, data.frames, *data.size] += shape_fraction - monocular_part
            if unbuilt_names:
                note = f"Sources not built yet have {data.views} views: {unbuilt_names}."
                unbuilt_notes.append(note)
        batches = [
            (fractions[axes], self._get_batch_shapes(samples, *axes))
            for axes in sorted(fractions, key=math.prod)
        ]
        notes = [f"{monocular_fraction:.0%} of steps have one view."] if monocular_fraction else []
        return batches, " ".join(dict.fromkeys(notes + unbuilt_notes))

    def _get_batch_shapes(self, batch_size: int, views: int, frames: int, *size: int) -> Batch:
        leading_axes = (batch_size, views, frames)
        pixel_axes = (*leading_axes, *size)
        input_shapes = {
            name: make_shape_struct(*pixel_axes, channel_count)
            for name, channel_count in self.model.config.inputs
        }
        return input_shapes | {
            "frames": jax.ShapeDtypeStruct((*pixel_axes, 3), jnp.uint8),
            "camera_to_world": make_shape_struct(*leading_axes, 4, 4),
            "intrinsics": make_shape_struct(*leading_axes, 3, 3),
        }

    def attention_shapes(self) -> set[tuple[int, int]]:
        unet, switches = self.model.config.unet, self.model.config.switches
        has_attention = (*unet.attention[:-1], True)  # the middle has it
        levels = [level for level in range(len(unet.widths)) if has_attention[level]]
        shapes = set()
        for data, level in itertools.product(self.config.data_by_shape.values(), levels):
            height, width, _ = self.model.config.get_latent_shape(data.size)
            cell_count = height * width // 4**level
            spatial_tokens = cell_count * (data.views if switches.cross_view else 1)
            temporal_tokens = data.frames * (cell_count if switches.cross_frame else 1)
            head_dim = unet.widths[level] // unet.heads[level]
            # A monocular step attends over the cells of one view.
            shapes |= {(count, head_dim) for count in (cell_count, spatial_tokens, temporal_tokens)}
        return shapes

    def streams(self, split: str) -> list[Stream]:
        # Cached latents come without their frames, from which `inputs` may be computed.
        encoder_fingerprint = None
        if self.pretrained_model and not self.model.config.inputs:
            encoder_fingerprint = compute_encoder_fingerprint(self.pretrained_model)
        unit, switches = self.model.config.unit, self.model.config.switches
        if self.config.scene_scale is False:
            unit = Unit(normalized=not switches.warp)
        # A model with the warp continues from the original image, so its windows are never shifted.
        can_shift = split == "train" and switches.conditioning_frames and not switches.warp
        shift_probability = self.config.frame_masks.shifted if can_shift else 0.0
        return open_shape_streams(
            self.config.data_by_shape,
            lambda data: open_streams(data, split, encoder_fingerprint, unit, shift_probability),
        )

    def preview(self, weights: Params, batch: Batch, mesh: Mesh) -> list[tuple[Result, np.ndarray]]:
        """Generates each clip of `batch` from its first frame and cameras, with fixed noise."""
        model_config, settings = self.model.config, self.model.config.settings
        inputs = ConditioningInputs.from_batch(batch | self.inputs(batch), model_config)
        cond_aug = np.full(len(inputs.image), settings.cond_aug, np.float32)
        rng = np.random.default_rng(0)
        image_noise = rng.standard_normal(inputs.image.shape, np.float32)
        leading_axes = inputs.camera_to_world.shape[:3]
        latent_shape = (*leading_axes, *model_config.get_latent_shape(batch["frames"].shape[3:5]))
        noise = rng.standard_normal(latent_shape, np.float32)

        pipeline = Pipeline(self.model, weights | self.load_decoder_params(mesh), mesh=mesh)
        plan = resolve_sampling(model_config)
        videos = pipeline.generate_frames((inputs, cond_aug, image_noise), noise, plan)

        previews = []
        for index, (video, true_frames) in enumerate(zip(videos, batch["frames"], strict=True)):
            cameras = map(Cameras, batch["camera_to_world"][index], batch["intrinsics"][index])
            result = Result(video, list(cameras), settings.fps, image=true_frames[0, 0])
            previews.append((result, true_frames))
        return previews
