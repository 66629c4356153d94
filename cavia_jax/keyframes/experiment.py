"""The experiment that trains a keyframe model."""

from dataclasses import replace
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from cavia_jax.data.clip import Batch
from cavia_jax.data.mixture import Stream, compute_kind_fractions
from cavia_jax.errors import CaviaError
from cavia_jax.keyframes import synthetic
from cavia_jax.keyframes.config import KeyframeRunConfig
from cavia_jax.keyframes.model import KeyframeFolder
from cavia_jax.keyframes.model_config import (
    KEYFRAME_SPACING,
    KeyframeConfig,
    TransformerConfig,
    count_frames,
)
from cavia_jax.keyframes.objective import NoisedPatches, Objective
from cavia_jax.keyframes.pipeline import Interpolator
from cavia_jax.keyframes.request import resolve_ddim_sampling
from cavia_jax.keyframes.samples import VideoPacker, make_video_packers
from cavia_jax.keyframes.streams import make_photo_packer, open_streams
from cavia_jax.models.codec import Params
from cavia_jax.sampling.result import Result
from cavia_jax.training.experiment import Experiment
from cavia_jax.training.step import Metrics


class Keyframes(Experiment[KeyframeRunConfig]):
    """Trains a keyframe model. `init_from` may name one, or Cavia or SVD for its encoders."""

    config_type = KeyframeRunConfig
    folder_type = KeyframeFolder
    masks_keys = True

    @cached_property
    def objective(self) -> Objective:
        return Objective(self.model, self.config)

    def prepare(self, frozen: Params, batch: Batch, keys: Array) -> NoisedPatches:
        return self.objective.prepare(frozen, batch, keys)

    def loss(self, weights: Params, example: NoisedPatches) -> tuple[Array, Metrics]:
        return self.objective.loss(weights, example), {}

    def narrow(self) -> Experiment:
        """Returns this run with one block of width 64, which any mesh shards, on short videos."""
        model_config = KeyframeConfig(
            TransformerConfig(width=64, depth=1, heads=2, feed_width=128),
            self.model.config.timesteps,
            autoencoder=None,
            patch_size=2,
            clip=None,
        )
        interpolation = replace(self.config.interpolation, keyframes=(2, 2), thinned_share=0.0)
        return self.make_narrow_experiment(
            Keyframes, model_config, size=(8, 8), interpolation=interpolation
        )

    def planned_batches(self, samples: int) -> tuple[list[tuple[float, Batch]], str]:
        config = self.config
        kind_fractions, unbuilt_names = compute_kind_fractions(config, synthetic.SOURCE_KINDS)
        photo_fraction = kind_fractions["photos"]
        pixel_axes = (samples, 1, make_photo_packer(config).min_length, *config.size)
        photo_batch = {
            "photos": jax.ShapeDtypeStruct((*pixel_axes, 3), jnp.uint8),
            "masks": jax.ShapeDtypeStruct(pixel_axes, bool),
        }
        batches = [(photo_fraction, photo_batch)]
        for packer, fraction in make_video_packers(config.interpolation, config.size).items():
            batches.append(((1 - photo_fraction) * fraction, _get_video_shapes(samples, packer)))
        assumptions = (
            f"{photo_fraction:.0%} of steps are inpainting. "
            "Every clip is long enough for the most keyframes."
        )
        if unbuilt_names:
            assumptions += f" Sources not built yet are videos: {unbuilt_names}."
        return batches, assumptions

    def attention_shapes(self) -> set[tuple[int, int]]:
        rows, columns, _ = self.model.config.patches_shape
        transformer = self.model.config.transformer
        video_packers = make_video_packers(self.config.interpolation, self.config.size)
        frame_counts = {packer.frame_count for packer in video_packers}
        frame_counts.add(make_photo_packer(self.config).min_length)
        head_dim = transformer.width // transformer.heads
        return {(frame_count * rows * columns, head_dim) for frame_count in frame_counts}

    def streams(self, split: str) -> list[Stream]:
        return open_streams(self.config, split)

    def get_preview_batch(self, streams: list[Stream], batch_size: int) -> Batch:
        """Returns a batch from the stream with the shortest videos that omit no frame."""
        streams_by_length = {}
        for stream in streams:
            batch = stream.get_batch(np.arange(1))
            if "keyframes" not in batch:
                continue
            frame_count = batch["indices"].shape[2]
            if frame_count == count_frames(batch["keyframes"].shape[2]):
                streams_by_length[frame_count] = stream
        if not streams_by_length:
            raise CaviaError(
                "No source gives whole videos to sample: set validation.videos_every=0."
            )
        return streams_by_length[min(streams_by_length)].get_batch(np.arange(batch_size))

    def preview(self, weights: Params, batch: Batch, mesh: Mesh) -> list[tuple[Result, np.ndarray]]:
        """Generates each clip of `batch` from its keyframes, with fixed noise."""
        photos = batch["keyframes"][:, 0]
        pipeline = Interpolator(self.model, weights | self.load_decoder_params(mesh), mesh=mesh)
        noise = pipeline.sample_noise(np.random.default_rng(0), photos)
        plan = resolve_ddim_sampling(self.model.config)
        videos = pipeline.generate_frames((photos, photos[:, 0], None), noise, plan)

        frame_order = batch["indices"][0, 0].argsort()
        true_videos = np.concatenate([batch["keyframes"], batch["between"]], axis=2)
        fps = self.model.config.settings.fps
        keyframes = range(0, videos.shape[2], KEYFRAME_SPACING)
        return [
            (Result(video, [], fps, keyframes=keyframes), true_video[:, frame_order])
            for video, true_video in zip(videos, true_videos, strict=True)
        ]


def _get_video_shapes(batch_size: int, packer: VideoPacker) -> Batch:
    """Returns the abstract arrays of a batch that `packer` fills."""
    image_shape = (*packer.size, 3)
    between_count = packer.frame_count - packer.keyframes
    return {
        "keyframes": jax.ShapeDtypeStruct(
            (batch_size, 1, packer.keyframes, *image_shape), jnp.uint8
        ),
        "between": jax.ShapeDtypeStruct((batch_size, 1, between_count, *image_shape), jnp.uint8),
        "indices": jax.ShapeDtypeStruct((batch_size, 1, packer.frame_count), jnp.int32),
    }
