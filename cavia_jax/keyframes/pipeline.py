"""The pipeline that generates a video through a few unposed photos."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any, TypedDict, Unpack

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from cavia_jax import runtime
from cavia_jax.diffusion.sampling_plan import SamplingPlan
from cavia_jax.io.media import ImageLike
from cavia_jax.keyframes import generation
from cavia_jax.keyframes.model import KeyframeFolder, KeyframeModel, to_latents
from cavia_jax.keyframes.model_config import KEYFRAME_SPACING, count_frames
from cavia_jax.keyframes.request import Request, make_request
from cavia_jax.keyframes.transformer import Conditions, Patches
from cavia_jax.models.codec import Params
from cavia_jax.sampling.denoising import DenoisedCallback, ProgressCallback, Step, StepCallback
from cavia_jax.sampling.pipeline import BasePipeline, VideoShape
from cavia_jax.sampling.result import Result
from cavia_jax.sharding import MeshConfig
from cavia_jax.weights.finding import open_model
from cavia_jax.weights.model_classes import Code


class InterpolationOptions(TypedDict, total=False):
    """The options that `Interpolator.__call__` documents. `make_request` holds their defaults."""

    lighting: ImageLike | None
    masks: Sequence[ImageLike] | None
    segmenter: str | None
    seed: int
    steps: int | None
    guidance: float | None


class Interpolator(BasePipeline[KeyframeModel]):
    """Generates the frames between consecutive photos. Create it with `Interpolator.load`.

    Args:
        model: the networks and their config.
        params: their weights, on the device or on `mesh`.
        origin: the "model" entry of each result's run.json.
        mesh: the devices to run on. If None, the default device does all the work.
    """

    out_of_memory_advice = "Give fewer photos at a time, or use dtype bfloat16."

    @classmethod
    def load(
        cls,
        source: str | os.PathLike[str] = "demo",
        dtype: str = "auto",
        *,
        code: Code = None,
        mesh: MeshConfig | Mesh | None = None,
        low_memory: bool = False,
    ) -> "Interpolator":
        """Loads a keyframe model.

        Args:
            source: a model directory, a workdir, a checkpoint or "demo".
            dtype: "bfloat16", "float32", or "auto" for bfloat16 where the hardware supports it.
            code: for a model of a custom class, the Python file that defines it, or the class.
            mesh: shards the weights over all devices, as in training. By default one holds them.
            low_memory: loads each network only while its stage runs. That also happens without
                this option when the weights and activations would not fit together.

        Returns:
            The interpolator, ready to be called.

        Raises:
            CaviaError: if `source` is not a keyframe model, `code` does not define its class, or
                `dtype` is invalid.
        """
        stored_model = open_model(source, KeyframeFolder, code)
        model = stored_model.model_class(stored_model.config, runtime.compute_dtype(dtype))
        return cls._from_stored_model(stored_model, model, mesh, low_memory)

    def __call__(
        self,
        photos: Sequence[ImageLike],
        *,
        progress: ProgressCallback | None = None,
        callback: StepCallback | None = None,
        **options: Unpack[InterpolationOptions],
    ) -> Result:
        """Generates 15 frames between each photo and the next. Omitted options are the model's.

        Args:
            photos: 2 to 5 files, PIL images or arrays. Each is centre-cropped and resized.
            progress: called with the completed and the total number of steps.
            callback: called after each step with a `Step`, which can cancel. Its `estimate` is
                [gap, 15, h, w, c], and its `frames()` are the part of the video being generated.
            lighting: an image that is lit as the video should be; by default, the first photo.
            masks: one image for each photo, black where the model must ignore it.
            segmenter: in place of `masks`, the hub name or directory of a model that finds people
                and vehicles.
            seed: of the noise; 0 by default.
            steps: the number of DDIM steps.
            guidance: the guidance scale; 1 is no guidance.

        Returns:
            A `Result` with uint8 frames [1, F, H, W, 3], no cameras, and the photos' `keyframes`.

        Raises:
            CaviaError: if an input or option is invalid, or the request does not fit in memory.
            Cancelled: if `callback` cancels.
        """
        return self.run(make_request(self.model.config, photos, **options), progress, callback)

    def run(
        self,
        request: Request,
        progress: ProgressCallback | None = None,
        callback: StepCallback | None = None,
    ) -> Result:
        """Generates the video for a `request` from `make_request`."""
        config, plan = self.model.config, request.plan
        # A model trained on fewer keyframes generates the video in chunks that share an end photo.
        chunk_size = min(config.settings.keyframes, len(request.photos))
        chunk_starts = range(0, len(request.photos) - 1, chunk_size - 1)
        self._check_memory_budget((1, count_frames(chunk_size), *config.settings.size), plan)
        previous_steps, total_steps = 0, len(chunk_starts) * plan.steps

        def report_progress(completed_steps: int, _: int) -> None:
            if progress and completed_steps:
                progress(previous_steps + completed_steps, total_steps)

        def report_step(step: Step) -> None:
            assert callback
            callback(dataclasses.replace(step, done=previous_steps + step.done, total=total_steps))

        rng = np.random.default_rng(request.seed)
        frames = [request.photos[:1]]
        for start in chunk_starts:
            photos = request.photos[None, start : start + chunk_size]
            masks = (
                None if request.masks is None else request.masks[None, start : start + chunk_size]
            )
            video = self.generate_frames(
                (photos, request.lighting[None], masks),
                self.sample_noise(rng, photos),
                plan,
                report_progress if progress else None,
                report_step if callback else None,
            )
            frames.append(video[0, 0, 1:])
            previous_steps += plan.steps

        video = np.concatenate(frames)
        record = request.record | {
            "model": self.origin,
            "dtype": jnp.dtype(self.model.dtype).name,
            **runtime.get_provenance(),
        }
        keyframes = list(range(0, len(video), KEYFRAME_SPACING))
        return Result(video[None], [], config.settings.fps, record, keyframes=keyframes)

    def sample_noise(self, rng: np.random.Generator, photos: np.ndarray) -> np.ndarray:
        """Draws the unit noise for the videos through `photos` [B, photo, H, W, 3]."""
        batch_size, photo_count = photos.shape[:2]
        shape = (batch_size, count_frames(photo_count), *self.model.config.patches_shape)
        return rng.standard_normal(shape, np.float32)

    def _encode_conditions(self, params: Params, inputs: tuple[Any, ...]) -> Conditions:
        """Encodes `inputs`, which are the photos, the lighting image and the masks or None."""
        return generation.encode_conditions(self.model, params, *inputs)

    def _sample_latents(
        self,
        params: Params,
        conditions: Conditions,
        noise: Array,
        plan: SamplingPlan,
        progress: ProgressCallback | None,
        on_denoised: DenoisedCallback | None,
    ) -> Array:
        """Returns the latents [B, gap, 15, h, w, c] of the frames between the photos."""

        def report_denoised(completed_steps: int, patches: Patches) -> None:
            assert on_denoised
            on_denoised(completed_steps, _to_gap_latents(patches))

        patches = generation.sample_patches(
            self.model, params, conditions, noise, plan, progress, on_denoised and report_denoised
        )
        return _to_gap_latents(patches)

    def _decode_frames(self, params: Params, latents: Array, inputs: tuple[Any, ...]) -> np.ndarray:
        """Decodes each gap, and interleaves the unchanged photos."""
        photos = inputs[0]
        gaps = super()._decode_frames(params, latents, inputs)
        segments = np.concatenate([photos[:, :-1, None], gaps], axis=2)
        frames = segments.reshape(len(photos), -1, *photos.shape[2:])
        return np.concatenate([frames, photos[:, -1:]], axis=1)[:, None]

    def _bound_activation_bytes(self, video_shape: VideoShape) -> int:
        return generation.bound_activation_bytes(self.model.config, video_shape[1])

    def _estimate_activation_bytes(self, video_shape: VideoShape, guided: bool) -> dict[str, int]:
        return generation.estimate_activation_bytes(self.model, video_shape[1], guided)


def _to_gap_latents(patches: Patches) -> Array:
    """Drops the photos' patches, and groups the other frames' latents as [B, gap, 15, h, w, c]."""
    gap_count = patches.shape[1] // KEYFRAME_SPACING
    latents = to_latents(patches[:, gap_count + 1 :])
    return latents.reshape(len(patches), gap_count, -1, *latents.shape[2:])
