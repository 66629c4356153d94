"""The pipeline that generates videos from an image and camera paths."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, TypedDict, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array
from numpy.typing import ArrayLike

from cavia_jax import DEFAULT_MODEL, runtime
from cavia_jax.cameras.resolve import CameraSpec
from cavia_jax.diffusion.sampling import Sampler
from cavia_jax.errors import CaviaError
from cavia_jax.io.media import ImageLike
from cavia_jax.models.codec import Params
from cavia_jax.models.config import ModelConfig
from cavia_jax.models.model import Model
from cavia_jax.models.unet import Conditions
from cavia_jax.multiview import generation
from cavia_jax.multiview.depth import DepthLike
from cavia_jax.multiview.given_frames import FrameKey, SourceLike
from cavia_jax.multiview.interpolation import make_interpolation_request
from cavia_jax.multiview.request import Request, make_request
from cavia_jax.multiview.video_builder import VideoBuilder
from cavia_jax.sampling.denoising import ProgressCallback, StepCallback
from cavia_jax.sampling.pipeline import BasePipeline, VideoShape
from cavia_jax.sampling.result import Result
from cavia_jax.sharding import MeshConfig
from cavia_jax.weights.finding import open_model
from cavia_jax.weights.model_classes import Code


class GenerationOptions(TypedDict, total=False):
    """The options that `Pipeline.__call__` documents. `make_request` holds their defaults."""

    conditioning_frames: Mapping[FrameKey, ImageLike] | None
    source_camera: CameraSpec | None
    depth: DepthLike | None
    inverse_depth: bool
    seed: int
    steps: int | None
    frames: int | None
    window: int | None
    fps: int | None
    size: tuple[int, int] | None
    guidance: float | tuple[float, float] | None
    cond_aug: float | None
    noise: ArrayLike | None
    scale: float
    normalize: bool
    sampler: str | Sampler | None
    inputs: Mapping[str, ArrayLike] | None


def override_switches(config: ModelConfig, **switches: bool | None) -> ModelConfig:
    """Returns `config` with those of `switches` that are not None in place of its own."""
    overrides = {name: value for name, value in switches.items() if value is not None}
    if overrides.get("warp") and not config.switches.warp:
        raise CaviaError("This model was not trained with the warp: see configs/static_warp.py.")
    return dataclasses.replace(config, switches=dataclasses.replace(config.switches, **overrides))


def make_record(request: Request, model: Model, origin: dict[str, Any]) -> dict[str, Any]:
    """Returns the keys of run.json that determine the result of `request` with this model."""
    return request.record | {
        "model": origin,
        "switches": dataclasses.asdict(model.config.switches),
        "dtype": jnp.dtype(model.dtype).name,
    }


class Pipeline(BasePipeline[Model]):
    """Generates one video for each camera path from one image. Create it with `Pipeline.load`.

    Args:
        model: the networks and their config.
        params: their weights, on the device or on `mesh`.
        origin: the "model" entry of each result's run.json.
        mesh: the devices to run on. If None, the default device does all the work.
    """

    out_of_memory_advice = "Ask for a smaller size, or fewer frames or views."

    @classmethod
    def load(
        cls,
        source: str | os.PathLike[str] = DEFAULT_MODEL,
        dtype: str = "auto",
        *,
        code: Code = None,
        plucker: bool | None = None,
        cross_frame: bool | None = None,
        cross_view: bool | None = None,
        warp: bool | None = None,
        mesh: MeshConfig | Mesh | None = None,
        low_memory: bool = False,
    ) -> "Pipeline":
        """Loads a model that follows cameras.

        Args:
            source: a model directory, a workdir, a checkpoint, hf://OWNER/NAME, "photo" or "demo".
            dtype: "bfloat16", "float32", or "auto" for bfloat16 where the hardware supports it.
            code: for a model of a custom class, the Python file that defines it, or the class.
            plucker, cross_frame, cross_view, warp: override the model's own switches.
            mesh: shards the work over all devices, as in training. By default one device does it.
            low_memory: loads each network only while its stage runs. That also happens without
                this option when the weights and activations would not fit together.

        Returns:
            The pipeline, ready to be called.

        Raises:
            CaviaError: if `source` is no such model, `code` does not define its class, or `dtype`
                or a switch is invalid for it.
        """
        stored_model = open_model(source, code=code)
        compute_dtype = runtime.compute_dtype(dtype)
        config = override_switches(
            stored_model.config,
            plucker=plucker,
            cross_frame=cross_frame,
            cross_view=cross_view,
            warp=warp,
        )
        model = stored_model.model_class(config, compute_dtype)
        return cls._from_stored_model(stored_model, model, mesh, low_memory)

    def __call__(
        self,
        image: SourceLike,
        cameras: CameraSpec | Sequence[CameraSpec] | None = None,
        *,
        progress: ProgressCallback | None = None,
        callback: StepCallback | None = None,
        **options: Unpack[GenerationOptions],
    ) -> Result:
        """Generates one video for each camera path. Omitted options take the model's defaults.

        Args:
            image: a file, a PIL image or an array. It is centre-cropped and resized to `size`.
                A video file, a `Result` or its directory gives whole views, before `cameras`.
            cameras: for each view, `Cameras`, a camera file or a preset. None is a static camera.
            progress: called with the completed and the total number of steps.
            callback: called after each step of each window with a `Step`, which can cancel.
            conditioning_frames: further images by (view, frame), where frame -1 is the last. Each
                has that frame's camera, and comes back exactly.
            source_camera: the path of the video in `image`; by default, a static camera.
            depth: for a model with the warp: distances [H, W] along the optical axis, a file of
                them, or the name of a depth model. It has the upright image's shape, at any size.
            inverse_depth: True if the map holds one over the distance, or disparity.
            seed: of the noise; 0 by default.
            steps: the number of sampling steps.
            frames: the number of frames in each view.
            window: the number of frames that are generated at once.
            fps: the rate at which the result plays. It does not change the frames.
            size: (height, width) in pixels.
            guidance: the guidance scale at (the first frame, the last frame).
            cond_aug: the standard deviation of the noise added to the image, in [-1, 1] units.
            noise: unit noise [V, F, h, w, c], in place of the seed's.
            scale: multiplies every camera's distance from the first camera.
            normalize: False if `Cameras`, camera files and depth are already in the model's units.
            sampler: a name, such as "default" or "fast", or a `Sampler`.
            inputs: for a model trained with `config.inputs`, each as [V or 1, F or 1, H, W, C].

        Returns:
            A `Result` with uint8 frames [V, F, H, W, 3] and the cameras that the model was given.

        Raises:
            CaviaError: if an input or option is invalid, or the request does not fit in memory.
            Cancelled: if `callback` cancels.
        """
        request = make_request(self.model.config, image, cameras, **options)
        request.log_warnings()
        return self.run(request, progress, callback)

    def interpolate(
        self,
        photos: Sequence[ImageLike],
        *,
        progress: ProgressCallback | None = None,
        callback: StepCallback | None = None,
        **options: Unpack[GenerationOptions],
    ) -> Result:
        """Generates one video through photos of a still scene, whose cameras COLMAP finds.

        Args:
            photos: 2 to 64 files, PIL images or arrays, in the order of the video.
            progress, callback, options: as in a call of the pipeline. `frames` is rounded up so
                that the photos are evenly spaced; by default they are 16 frames apart.

        Returns:
            A `Result` with one view, whose `keyframes` are the photos.

        Raises:
            CaviaError: if the model takes one image only, or a photo has no camera.
        """
        request = make_interpolation_request(self.model.config, photos, **options)
        request.log_warnings()
        return self.run(request, progress, callback)

    def run(
        self,
        request: Request,
        progress: ProgressCallback | None = None,
        callback: StepCallback | None = None,
    ) -> Result:
        """Generates the videos for a `request` from `make_request`."""
        return self.run_batch([request], progress, callback)[0]

    def run_batch(
        self,
        requests: Sequence[Request],
        progress: ProgressCallback | None = None,
        callback: StepCallback | None = None,
    ) -> list[Result]:
        """Generates `requests` as one batch, with the shape and sampling plan of the first."""
        plan, windows = requests[0].plan, requests[0].windows
        self._check_memory_budget(requests[0].window_shape, plan)
        videos = [VideoBuilder(request) for request in requests]
        for window_index, start in enumerate(windows.starts):
            samples = [sample for video in videos for sample in video.make_samples(start)]
            inputs, noise = jax.tree.map(lambda *arrays: np.stack(arrays), *samples)
            window_progress = progress and partial(
                _report_window_progress, progress, window_index, len(windows.starts)
            )
            frames = self.generate_frames(inputs, noise, plan, window_progress, callback)
            for video, part in zip(videos, np.split(frames, len(videos)), strict=True):
                video.add_window(start, part)
        return [
            Result(
                video.frames,
                request.cameras,
                fps=request.fps,
                record=make_record(request, self.model, self.origin) | runtime.get_provenance(),
                image=request.image,
                keyframes=request.keyframes,
                depth=request.depth,
                inputs=request.inputs,
                noise=request.given_noise,
            )
            for request, video in zip(requests, videos, strict=True)
        ]

    def _encode_conditions(self, params: Params, inputs: tuple[Any, ...]) -> Conditions:
        """Encodes `inputs`, which are `ConditioningInputs`, cond_aug and the image noise."""
        return generation.encode_conditions(self.model, params, *inputs)

    def _sample_latents(self, params: Params, *arguments: Any) -> Array:
        """Denoises with the UNet; `arguments` are the rest of `BasePipeline._sample_latents`."""
        return generation.sample_latents(self.model, params, *arguments)

    def _bound_activation_bytes(self, video_shape: VideoShape) -> int:
        return generation.bound_activation_bytes(self.model.config, video_shape)

    def _estimate_activation_bytes(self, video_shape: VideoShape, guided: bool) -> dict[str, int]:
        return generation.estimate_activation_bytes(self.model, video_shape, guided)


def _report_window_progress(
    progress: ProgressCallback, window_index: int, window_count: int, completed: int, total: int
) -> None:
    """Reports `completed` of one window's `total` steps as steps of all the windows."""
    progress(window_index * total + completed, window_count * total)
