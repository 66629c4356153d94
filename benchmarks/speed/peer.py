"""PyTorch's side of each task: diffusers' networks, configured for speed."""

import dataclasses
import itertools
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
import jax
import jax.numpy as jnp
import numpy as np
import torch
import transformers

from benchmarks.speed.rows import (
    BATCH_SIZE,
    CAMERA_PATHS,
    CHECKED_STEPS,
    STEPS,
    STUDENT_SIGMAS,
    TRAINING_TASKS,
    Inputs,
    LoadedTask,
    Row,
    TaskLoader,
)
from cavia_jax.cameras.rays import compute_plucker_rays
from cavia_jax.diffusion.sampling import Sampler
from cavia_jax.models.config import ModelConfig
from cavia_jax.models.model import Model
from cavia_jax.models.unet import Conditions
from cavia_jax.multiview.config import CAVIA, NoiseConfig
from cavia_jax.multiview.objective import Objective
from cavia_jax.multiview.request import make_request
from cavia_jax.sampling.result import Result
from cavia_jax.training.config import OptimizerConfig
from cavia_jax.weights.converters import reference
from cavia_jax.weights.converters.svd_sources import SUBFOLDERS

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if HAS_GPU else "cpu")
_NETWORK_CLASSES = {
    "unet": diffusers.UNetSpatioTemporalConditionModel,
    "vae": diffusers.AutoencoderKLTemporalDecoder,
    "image_encoder": transformers.CLIPVisionModelWithProjection,
}
_COMPILED_BLOCKS = ("SpatioTemporalResBlock", "TransformerSpatioTemporalModel", "ResnetBlock2D")


def write_random_model(config: ModelConfig, directory: Path) -> None:
    """Writes random networks in diffusers' layout, in bfloat16 so that neither side rounds them."""
    torch.manual_seed(0)
    for part in SUBFOLDERS:
        with DEVICE:
            reference.build_network(part, config).bfloat16().save_pretrained(directory / part)


class TorchRunner:
    """Runs a row in PyTorch. Each `compile_TASK` returns the function that loads that task."""

    def __init__(self, row: Row, workdir: Path, config: ModelConfig) -> None:
        self.row = row
        self.directory = workdir / "diffusers"
        self.config = config
        self.inputs = Inputs(row, config)
        self.is_bfloat16 = HAS_GPU and row.runner != "float32"
        self.dtype = torch.bfloat16 if self.is_bfloat16 else torch.float32
        self.provenance = {
            "device": torch.cuda.get_device_name() if HAS_GPU else "cpu",
            "library": f"torch {torch.__version__}, diffusers {diffusers.__version__}",
        }
        torch.backends.cudnn.benchmark = torch.backends.cudnn.allow_tf32 = self.is_bfloat16
        torch.set_grad_enabled(row.task in TRAINING_TASKS)
        torch._dynamo.config.recompile_limit = 512
        torch._dynamo.config.accumulated_recompile_limit = 512

    def synchronize(self, result: Any = None) -> None:
        if HAS_GPU:
            torch.cuda.synchronize()

    def get_peak_bytes(self) -> int | None:
        """Returns the GPU's peak memory use, or None on a CPU."""
        return torch.cuda.max_memory_allocated() if HAS_GPU else None

    def compile_denoise(self) -> TaskLoader:
        inputs = _to_tensors(self.inputs.latents, self.inputs.sigma, self.inputs.conditions)
        return self._compile_forward(reference.denoise_latents, "unet", inputs)

    def compile_encode(self) -> TaskLoader:
        return self._compile_forward(
            reference.encode_pixels, "vae", _to_tensors(self.inputs.pixels)
        )

    def compile_decode(self) -> TaskLoader:
        return self._compile_forward(
            reference.decode_latents, "vae", _to_tensors(self.inputs.latents[0])
        )

    def compile_train(self) -> TaskLoader:
        inputs = _to_tensors(
            self.inputs.latents, self.inputs.noise, self.inputs.sigma, self.inputs.conditions
        )
        return self._compile_training(
            lambda: inputs, remat=self.row.runner == "float32", ema_decay=0
        )

    def compile_step(self, remat: bool = True) -> TaskLoader:
        """Compiles the step from pixels, with our first step's random draws made beforehand."""
        vae, clip = (self._load_network(part, self.dtype) for part in ("vae", "image_encoder"))
        objective = Objective(Model(self.config), NoiseConfig())
        sample_noise = partial(
            objective.sample_noise,
            image_shape=self.inputs.image.shape,
            latent_shape=self.inputs.latents.shape[1:],
        )
        keys = jax.random.split(jax.random.fold_in(jax.random.key(0), 0), BATCH_SIZE)
        draws = _to_tensors(*map(np.array, jax.vmap(sample_noise)(keys)))
        sigma, cond_aug, dropped, image_noise, posterior_noise, noise = draws
        cameras = self.inputs.batch["camera_to_world"], self.inputs.batch["intrinsics"]
        rays = np.array(compute_plucker_rays(*cameras, *noise.shape[3:5]))
        frames, rays, ids = _to_tensors(
            self.inputs.batch["frames"], rays, self.inputs.conditions.ids
        )
        ids[:, 2] = cond_aug

        @torch.no_grad()
        def prepare() -> tuple[Any, ...]:
            pixels = frames / 127.5 - 1
            moments = reference.encode_pixels(vae, pixels.flatten(0, 2)).unflatten(
                0, pixels.shape[:3]
            )
            mean, std = moments.chunk(2, -1)
            first_frame = pixels[:, 0, 0]
            keep_mask = ~dropped[:, None]
            image = reference.encode_pixels(
                vae, first_frame + cond_aug.view(-1, 1, 1, 1) * image_noise
            )
            image = image.chunk(2, -1)[0] * keep_mask[..., None, None]
            conditions = Conditions(
                image, reference.embed_image(clip, first_frame) * keep_mask, ids, rays, rays
            )
            latents = (mean + std * posterior_noise) * vae.config.scaling_factor
            return latents, noise, sigma, conditions

        return self._compile_training(prepare, remat, OptimizerConfig.ema_decay)

    def compile_step_no_remat(self) -> TaskLoader:
        return self.compile_step(remat=False)

    def compile_generate(self) -> TaskLoader:
        def get_sigmas(steps: int) -> list[float]:
            return Sampler().make_schedule(steps).sigmas[:steps].tolist()

        generate = self._make_generator()
        output = generate(get_sigmas(CHECKED_STEPS))
        _release_cached_memory()
        return lambda: LoadedTask(output, lambda: generate(get_sigmas(STEPS)))

    def compile_student(self) -> TaskLoader:
        call = partial(self._make_generator(), STUDENT_SIGMAS)
        output = call()
        _release_cached_memory()
        return lambda: LoadedTask(output, call)

    def _compile_training(self, prepare: Any, remat: bool, ema_decay: float) -> TaskLoader:
        """Compiles an AdamW step on the loss's arguments, which `prepare()` returns."""
        unet = self._load_network("unet", torch.float32)
        settings = OptimizerConfig()
        if remat:
            unet.enable_gradient_checkpointing()
        weights = list(unet.parameters())
        optimizer = torch.optim.AdamW(weights, settings.learning_rate, fused=True)
        ema_weights = [weight.detach().clone() for weight in weights] if ema_decay else []

        def compute_gradients() -> None:
            optimizer.zero_grad()
            inputs = prepare()
            with torch.autocast(DEVICE.type, torch.bfloat16, enabled=self.is_bfloat16):
                loss = reference.compute_loss(unet, *inputs)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(weights, settings.clip_norm)

        def run_step() -> None:
            compute_gradients()
            optimizer.step()
            if ema_weights:
                with torch.no_grad():
                    torch._foreach_lerp_(ema_weights, weights, 1 - ema_decay)

        def get_input_gradient() -> np.ndarray:
            compute_gradients()
            return unet.conv_in.weight.grad[:, :-6].cpu().numpy()

        if self.row.runner == "compiled":
            get_input_gradient()
            optimizer.zero_grad()
            _release_cached_memory()
        return lambda: LoadedTask(get_input_gradient(), run_step)

    def _make_generator(self) -> Callable[[Sequence[float]], np.ndarray]:
        """Returns a function of the sigmas that samples by Euler's method and saves the result."""
        unet, vae, clip = (self._load_network(part, self.dtype) for part in SUBFOLDERS)
        row, batch_size = self.row, self.row.batch_size
        example = jax.tree.map(
            lambda x: x[:batch_size],
            (self.inputs.latents, self.inputs.sigma, self.inputs.conditions),
        )
        denoise = self._bind_network(reference.denoise_latents, unet, _to_tensors(*example))
        config = dataclasses.replace(self.config, switches=CAVIA)

        def generate(sigmas: Sequence[float]) -> np.ndarray:
            request = make_request(
                config, self.inputs.image, CAMERA_PATHS[: row.views], size=row.size
            )
            poses = jnp.array([view.camera_to_world for view in request.cameras])
            intrinsics = jnp.array([view.intrinsics for view in request.cameras])
            rays = np.array(compute_plucker_rays(poses, intrinsics, *request.noise.shape[2:4]))
            pixels, image_noise, x, rays = _to_tensors(
                np.float32(request.image[None] / 127.5 - 1),
                request.image_noise,
                request.noise,
                rays,
            )
            moments = reference.encode_pixels(vae, pixels + request.cond_aug * image_noise)
            latent = moments.chunk(2, -1)[0]
            image, context = (
                torch.cat([0 * y, y])[-batch_size:]
                for y in (latent, reference.embed_image(clip, pixels))
            )
            ids, unused = _to_tensors(example[2].ids, example[2].poses)
            conditions = Conditions(image, context, ids, torch.stack([rays] * batch_size), unused)
            scales = torch.linspace(*request.plan.guidance, x.shape[1], device=DEVICE)
            scales = scales.view(-1, 1, 1, 1)
            x = x * (1 + sigmas[0] ** 2) ** 0.5
            for sigma, next_sigma in itertools.pairwise([*sigmas, 0]):
                clean = denoise(
                    torch.stack([x] * batch_size), x.new_full((batch_size,), sigma), conditions
                )
                x = x + (next_sigma - sigma) / sigma * (x - clean[0].lerp(clean[-1], scales))
            frames = ((reference.decode_latents(vae, x) + 1) * 127.5).clamp(0, 255).round().byte()
            result = Result(frames.cpu().numpy(), request.cameras, image=request.image)
            with tempfile.TemporaryDirectory() as output_directory:
                result.save(output_directory)
            return result.frames / 127.5 - 1

        return generate

    def _compile_forward(self, function: Any, part: str, inputs: Any) -> TaskLoader:
        call = self._bind_network(function, self._load_network(part, self.dtype), inputs)
        output = call(*inputs).cpu().numpy()
        _release_cached_memory()
        return lambda: LoadedTask(output, lambda: call(*inputs))

    def _bind_network(self, function: Any, network: Any, example: Any) -> Callable[..., Any]:
        """Binds `function` to `network`. The "graphed" runner captures it on `example` inputs."""
        if self.row.runner != "graphed":
            return lambda *inputs: function(network, *inputs)
        with torch.cuda.stream(torch.cuda.Stream()):
            function(network, *example)
        self.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            output = function(network, *example)

        def replay(*inputs: Any) -> Any:
            for static_input, new in zip(
                jax.tree.leaves(example), jax.tree.leaves(inputs), strict=True
            ):
                static_input.copy_(new)
            graph.replay()
            return output

        self.captured_network = network  # the graph holds its weights' addresses, not the weights
        return replay

    def _load_network(self, part: str, dtype: Any) -> Any:
        network = (
            _NETWORK_CLASSES[part]
            .from_pretrained(self.directory / part, torch_dtype=dtype)
            .to(DEVICE)
        )
        if part == "unet":
            reference.use_original_epsilons(network)
            shape = (self.row.batch_size, *self.inputs.latents.shape[1:])
            reference.patch_unet_for_cavia(network, CAVIA, shape, self.inputs.ray_kernel)
        if self.row.runner in ("compiled", "graphed"):
            # Block by block, as diffusers advises: identical blocks share their compiled code.
            for module in network.modules():
                if type(module).__name__ in _COMPILED_BLOCKS:
                    module.compile(dynamic=False)
        return network


def _to_tensors(*arrays: Any) -> Any:
    return jax.tree.map(lambda array: torch.tensor(array, device=DEVICE), arrays)


def _release_cached_memory() -> None:
    """Frees cached memory, and resets the peak that cuDNN's autotuning set."""
    if HAS_GPU:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
