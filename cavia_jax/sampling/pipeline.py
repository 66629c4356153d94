"""The base class of the pipelines: their weights, mesh, memory check and three stages."""

import abc
import contextlib
import math
from typing import Any, Generic, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from cavia_jax import runtime
from cavia_jax.diffusion.sampling_plan import SamplingPlan
from cavia_jax.errors import CaviaError
from cavia_jax.models.codec import LatentModel, Params
from cavia_jax.models.config import ModelConfig
from cavia_jax.sampling import memory
from cavia_jax.sampling.denoising import DenoisedCallback, ProgressCallback, Step, StepCallback
from cavia_jax.sampling.jit_cache import decode_frames
from cavia_jax.sampling.weights import ResidentWeights
from cavia_jax.sharding import MeshConfig, make_mesh
from cavia_jax.weights.finding import CheckpointModel, get_canonical_name
from cavia_jax.weights.folder import Folder
from cavia_jax.weights.model_classes import CLASS_KEY

ModelType = TypeVar("ModelType", bound=LatentModel)
VideoShape = tuple[int, ...]  # views, frames, height, width

# Latent cells × the UNet's first width², for each device: an eighth of SVD's 2 × 14 frames at
# 256×256 is just above it. With less work, the collectives would cost about what they save.
MIN_WORK_PER_DEVICE = 2**28


def choose_local_mesh(config: ModelConfig, video_shape: VideoShape) -> Mesh | None:
    """Returns a mesh that shards one video's width over the local devices, or None to use one.

    It takes the most devices that divide the latent width and each get `MIN_WORK_PER_DEVICE`.
    """
    views, frames, *size = video_shape
    height, width = (side // config.pixels_per_latent for side in size)
    work = math.prod((views, frames, height, width)) * config.unet.widths[0] ** 2
    devices = jax.local_devices()
    for count in range(min(len(devices), work // MIN_WORK_PER_DEVICE), 1, -1):
        if width % count == 0:
            return make_mesh(MeshConfig(spatial=count), devices[:count])
    return None


def describe_origin(stored_model: Folder | CheckpointModel) -> dict[str, Any]:
    """Returns the "model" entry of run.json: the model's name, origin, fingerprint and class."""
    name = get_canonical_name(stored_model)
    entry = {"path": name, **stored_model.origin, "fingerprint": stored_model.fingerprint}
    return entry | ({CLASS_KEY: stored_model.class_name} if stored_model.class_name else {})


class BasePipeline(abc.ABC, Generic[ModelType]):
    """Generates in three stages: it encodes the conditions, denoises, and decodes.

    Args:
        model: the networks and their config.
        params: their weights, on the device or on `mesh`.
        origin: the "model" entry of each result's run.json.
        mesh: the devices to run on. If None, the default device does all the work.
    """

    out_of_memory_advice: str

    def __init__(
        self,
        model: ModelType,
        params: Params,
        origin: dict[str, Any] | None = None,
        mesh: Mesh | None = None,
    ) -> None:
        self.model = model
        self.origin = origin or {}
        self.mesh = mesh
        self._weights = ResidentWeights(model, params)
        self._low_memory = False

    @property
    def params(self) -> Params:
        """All the weights. Any that were evicted to save memory are read again, and edits last."""
        return self._weights.load_all()

    @params.setter
    def params(self, params: Params) -> None:
        self._weights.replace(params)

    @classmethod
    def _from_stored_model(
        cls,
        stored_model: Folder | CheckpointModel,
        model: ModelType,
        mesh: MeshConfig | Mesh | None,
        low_memory: bool,
    ) -> Self:
        """Loads the weights now, unless `low_memory` is set or they do not all fit."""
        runtime.enable_compilation_cache()
        if isinstance(mesh, MeshConfig):
            mesh = make_mesh(mesh)
        origin = describe_origin(stored_model)
        if mesh or not isinstance(stored_model, Folder):
            return cls(model, stored_model.load(model.dtype, mesh), origin, mesh)
        pipeline = cls(model, {}, origin)
        pipeline._weights = weights = ResidentWeights(model, {}, stored_model)
        pipeline._low_memory = low_memory
        if not low_memory and weights.count_evicted_bytes() <= memory.get_available_memory_bytes():
            weights.load_all()
        return pipeline

    def generate_frames(
        self,
        inputs: tuple[Any, ...],
        noise: np.ndarray,
        plan: SamplingPlan,
        progress: ProgressCallback | None = None,
        callback: StepCallback | None = None,
    ) -> np.ndarray:
        """Runs the three stages on one batch, which every process must hold in full.

        Args:
            inputs: the batched arrays that the subclass's `_encode_conditions` takes.
            noise: unit noise, in the shape of the batch that the network denoises.
            plan: the sampling steps.
            progress: called with the completed and the total number of steps.
            callback: called after each step with a `Step` for the batch's first sample.

        Returns:
            Uint8 frames [B, V, F, H, W, 3].
        """

        def decode(latents: Array) -> np.ndarray:
            return self._decode_frames(self._weights.load_stage("decode", latents), latents, inputs)

        def report_step(completed_steps: int, denoised: Array) -> None:
            assert callback
            callback(Step(completed_steps, plan.steps, denoised[0], lambda: decode(denoised)[0]))

        with (
            jax.set_mesh(self.mesh) if self.mesh else contextlib.nullcontext(),
            memory.translate_oom_errors(self.out_of_memory_advice),
        ):
            conditions = self._encode_conditions(self._weights.load_stage("condition"), inputs)
            latents = self._sample_latents(
                self._weights.load_stage("denoise", conditions),
                conditions,
                jnp.asarray(noise),
                plan,
                progress,
                report_step if callback else None,
            )
            del conditions
            return decode(latents)

    @abc.abstractmethod
    def _encode_conditions(self, params: Params, inputs: tuple[Any, ...]) -> Any:
        """Runs the frozen encoders on `inputs`, and returns the network's conditions."""

    @abc.abstractmethod
    def _sample_latents(
        self,
        params: Params,
        conditions: Any,
        noise: Array,
        plan: SamplingPlan,
        progress: ProgressCallback | None,
        on_denoised: DenoisedCallback | None,
    ) -> Array:
        """Denoises unit `noise` to the scaled latents that `_decode_frames` takes."""

    def _decode_frames(self, params: Params, latents: Array, inputs: tuple[Any, ...]) -> np.ndarray:
        """Decodes `latents` to the uint8 [B, V, F, H, W, 3] that `generate_frames` returns."""
        return decode_frames(self.model, params, latents)

    @abc.abstractmethod
    def _bound_activation_bytes(self, video_shape: VideoShape) -> int:
        """Returns an upper bound on every stage's activation memory, without tracing."""

    @abc.abstractmethod
    def _estimate_activation_bytes(self, video_shape: VideoShape, guided: bool) -> dict[str, int]:
        """Traces each stage, and returns its peak activation memory by the stage's name."""

    def _check_memory_budget(self, video_shape: VideoShape, plan: SamplingPlan) -> None:
        """Raises CaviaError if the video cannot fit. Loads or evicts weights so that it does."""
        if self.mesh:
            return
        weights = self._weights
        # What would be available with every weight resident.
        spare_bytes = memory.get_available_memory_bytes() - weights.count_evicted_bytes()
        if not self._low_memory and self._bound_activation_bytes(video_shape) < spare_bytes:
            weights.load_all()
            return
        activation_bytes = self._estimate_activation_bytes(video_shape, any(plan.guidance_mask))
        if not self._low_memory and max(activation_bytes.values()) < spare_bytes:
            weights.load_all()
            return

        stage_bytes = weights.count_evictable_bytes()  # only one stage's are resident at a time
        required_bytes = max(stage_bytes[stage] + activation_bytes[stage] for stage in stage_bytes)
        available_bytes = spare_bytes + sum(stage_bytes.values())
        if required_bytes > available_bytes:
            views, frames, height, width = video_shape
            raise CaviaError(
                f"{views} views × {frames} frames at {height}×{width} need about "
                f"{required_bytes / 1e9:.1f} GB of memory, and {available_bytes / 1e9:.1f} GB are "
                f"available. {self.out_of_memory_advice}"
            )
        weights.evict()
