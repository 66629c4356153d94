"""This package's side of each task, through its own functions."""

import math
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from einops import rearrange

from benchmarks.speed.rows import (
    CAMERA_PATHS,
    CHECKED_STEPS,
    MODELS,
    STEPS,
    STUDENT_SIGMAS,
    Inputs,
    LoadedTask,
    Row,
    TaskLoader,
)
from cavia_jax import runtime
from cavia_jax.models.codec import Params
from cavia_jax.models.model import Model
from cavia_jax.multiview.conditioning import conditional_denoiser
from cavia_jax.multiview.config import CAVIA, MultiViewRunConfig
from cavia_jax.multiview.experiment import MultiView
from cavia_jax.multiview.objective import NoisedClips
from cavia_jax.multiview.pipeline import Pipeline
from cavia_jax.training.config import OptimizerConfig
from cavia_jax.training.optimizer import make_optimizer
from cavia_jax.training.step import TrainStep
from cavia_jax.weights.folder import ModelFolder, with_dtype


def make_random_params(shapes: Params) -> Params:
    """Returns non-zero weights of `shapes` that keep activations near unit variance.

    They are slices of one array on the device, because a draw compiles slowly for each shape.
    """
    leaves = jax.tree.leaves(shapes)
    pool = jax.random.normal(jax.random.key(0), (max(x.size for x in leaves) + len(leaves),))
    offsets = iter(range(len(leaves)))

    def make_param(path: Any, leaf: Any) -> jax.Array:
        mean = 1.0 if path[-1].key == "scale" else 0.0
        fan_in = leaf.shape[0] if leaf.ndim == 2 else math.prod(leaf.shape[1:])
        std = (3 * fan_in) ** -0.5 if leaf.ndim > 1 else 0.02  # PyTorch's default for kernels
        return _slice_pool(pool, next(offsets), mean, std, leaf.shape, leaf.dtype)

    return jax.tree.map_with_path(make_param, shapes)


@partial(jax.jit, static_argnames=("shape", "dtype"))
def _slice_pool(
    pool: jax.Array, offset: int, mean: float, std: float, shape: tuple[int, ...], dtype: Any
) -> jax.Array:
    values = jax.lax.dynamic_slice_in_dim(pool, offset, math.prod(shape))
    return (mean + std * values).reshape(shape).astype(dtype)


class JaxRunner:
    """Runs a row in JAX. Each `compile_TASK` returns the function that loads that task."""

    def __init__(self, row: Row, workdir: Path) -> None:
        runtime.enable_compilation_cache()
        self.row = row
        if (workdir / "model").exists():
            self.model_folder = ModelFolder.open(workdir / "model")
        else:  # a config without shards, whose weights are then random
            self.model_folder = ModelFolder(Path(), MODELS[workdir.name], {}, [])
        config = replace(self.model_folder.config, switches=CAVIA)
        self.model = Model(config, runtime.compute_dtype())
        self.inputs = Inputs(row, config)
        self.provenance = {
            "device": jax.devices()[0].device_kind,
            "library": f"jax {jax.__version__}",
        }

    def synchronize(self, result: Any) -> None:
        jax.block_until_ready(result)

    def get_peak_bytes(self) -> int | None:
        """Returns the accelerator's peak memory use, or None on a CPU."""
        return (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")

    def compile_denoise(self) -> TaskLoader:
        def denoise(params: Params, noisy: Any, sigma: Any, conditions: Any) -> jax.Array:
            return conditional_denoiser(self.model, params, conditions)(noisy, sigma)

        inputs = self.inputs
        return self._compile_forward(
            "unet", denoise, inputs.latents, inputs.sigma, inputs.conditions
        )

    def compile_encode(self) -> TaskLoader:
        def encode(params: Params, pixels: Any) -> jax.Array:
            return jnp.concatenate(self.model.encode(params, pixels), axis=-1)

        return self._compile_forward("encoder", encode, self.inputs.pixels)

    def compile_decode(self) -> TaskLoader:
        def decode(params: Params, latents: Any) -> jax.Array:
            return jax.lax.map(lambda view: self.model.decode(params, view), latents)

        return self._compile_forward("decoder", decode, self.inputs.latents[0])

    def compile_train(self) -> TaskLoader:
        inputs = self.inputs
        train_step = self._make_train_step(ema_decay=0, remat=False)
        example = NoisedClips(inputs.latents, inputs.noise, inputs.sigma, inputs.conditions)

        def update(state: Any, frozen: Params, example: NoisedClips) -> Any:
            return train_step.update_from_example(state, example)

        return self._compile_training(train_step, update, [], example)

    def compile_step(self, **overrides: Any) -> TaskLoader:
        """Compiles the step of `cavia train`, with its default config but for `overrides`."""
        train_step = self._make_train_step(OptimizerConfig.ema_decay, **overrides)
        inputs = self.inputs.batch, jax.random.key(0)
        return self._compile_training(train_step, train_step.step, ["encoder", "clip"], *inputs)

    def compile_step_no_remat(self) -> TaskLoader:
        return self.compile_step(remat=False)

    def compile_generate(self) -> TaskLoader:
        generate = self._make_generator(self.model)
        output = generate(CHECKED_STEPS)
        return lambda: LoadedTask(output, lambda: generate(STEPS))

    def compile_student(self) -> TaskLoader:
        config, steps = self.model.config, len(STUDENT_SIGMAS)
        settings = replace(config.settings, student_sigmas=STUDENT_SIGMAS)
        generate = self._make_generator(Model(replace(config, settings=settings), self.model.dtype))
        output = generate(steps)
        return lambda: LoadedTask(output, lambda: generate(steps))

    def _make_train_step(self, ema_decay: float, **overrides: Any) -> TrainStep:
        config = MultiViewRunConfig(size=self.row.size, **overrides)
        optimizer = make_optimizer(OptimizerConfig(), steps=1000)
        return TrainStep(MultiView(config, self.model_folder), optimizer, ema_decay)

    def _compile_training(
        self, train_step: TrainStep, update: Any, frozen_networks: list[str], *inputs: Any
    ) -> TaskLoader:
        """Compiles `update(state, frozen, *inputs)`. The task's output is one layer's gradient."""
        dtype = self.model.dtype
        state_shapes = jax.eval_shape(train_step.init, self._get_shapes(np.float32, ["unet"]))
        frozen_shapes = self._get_shapes(dtype, frozen_networks)
        self._compile(update, state_shapes, frozen_shapes, *inputs, donate_argnums=0)

        def load_task() -> LoadedTask:
            state = train_step.init(self._load_params(np.float32, ["unet"]))
            arguments = self._load_params(dtype, frozen_networks), *jax.device_put(inputs)

            def run_step() -> Any:
                nonlocal state
                state, metrics = self.program(state, *arguments)
                return metrics

            run_step()
            # Adam's first moment is now the gradient, scaled; this one crossed the whole network.
            moment = optax.tree.get(state.optimizer, "mu")["unet"]["conv_in"]["kernel"]
            return LoadedTask(np.asarray(rearrange(moment, "o h w i -> o i h w")), run_step)

        return load_task

    def _make_generator(self, model: Model) -> Callable[[int], np.ndarray]:
        """Returns a function of the step count that generates, saves, and returns the frames."""
        pipeline, row = Pipeline(model, self._load_params(model.dtype)), self.row

        def generate(steps: int) -> np.ndarray:
            cameras = CAMERA_PATHS[: row.views]
            result = pipeline(self.inputs.image, cameras, steps=steps, size=row.size)
            with tempfile.TemporaryDirectory() as output_directory:
                result.save(output_directory)
            return result.frames / 127.5 - 1

        return generate

    def _compile_forward(self, network: str, function: Any, *inputs: Any) -> TaskLoader:
        """Compiles `function(params, *inputs)`, whose `params` hold only `network`."""
        self._compile(function, self._get_shapes(self.model.dtype, [network]), *inputs)

        def load_task() -> LoadedTask:
            arguments = self._load_params(self.model.dtype, [network]), *jax.device_put(inputs)
            run = partial(self.program, *arguments)
            return LoadedTask(np.asarray(run()), run)

        return load_task

    def _get_shapes(self, dtype: Any, networks: list[str] | None) -> Params:
        shapes = Model.get_param_shapes(self.model.config)
        if networks is not None:
            shapes = {name: shapes[name] for name in networks}
        return with_dtype(shapes, dtype)

    def _load_params(self, dtype: Any, networks: list[str] | None = None) -> Params:
        if networks == []:
            return {}
        if not self.model_folder.shards:
            return make_random_params(self._get_shapes(dtype, networks))
        params = self.model_folder.load(dtype, networks=networks)
        if "unet" in params:
            params["unet"]["conv_rays"]["kernel"] = jnp.asarray(self.inputs.ray_kernel, dtype)
        return params

    def _compile(self, function: Any, *inputs: Any, **jit_options: Any) -> None:
        jitted = jax.jit(function, compiler_options=runtime.get_compiler_options(), **jit_options)
        self.program = jitted.lower(*inputs).compile()
