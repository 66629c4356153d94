"""Checks before a run's first step, for what would otherwise fail hours into it."""

import contextlib
import logging
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.compilation_cache import compilation_cache
from jaxtyping import Array

from cavia_jax import runtime, sharding
from cavia_jax.errors import CaviaError, MissingInputsError
from cavia_jax.io.outputs import resolve_path
from cavia_jax.models.kernels import attention
from cavia_jax.training import multihost
from cavia_jax.training.config import RunConfig, read_config
from cavia_jax.training.experiment import Experiment
from cavia_jax.training.metric_writers import resolve_metric_writer
from cavia_jax.weights.finding import ModelNotFoundError

# Relative, in the L2 norm. Rounding to bfloat16 gives under 0.01, and a wrong kernel about 1.
KERNEL_TOLERANCE = 0.05
MAX_REFERENCE_TOKENS = 2**14  # one head's attention scores then take 1 GiB
SVD_URL = "https://huggingface.co/stabilityai/stable-video-diffusion-img2vid"

log = logging.getLogger(__name__)


def open_experiment(config: RunConfig) -> Experiment:
    """Opens the experiment of `config`.

    Raises:
        MissingInputsError: if `init_from` is missing. It also names the missing model of the stage
            before, and the missing data sets.
        CaviaError: if `config.metric_writer` is invalid or not installed.
    """
    resolve_metric_writer(config.metric_writer)
    try:
        return config.experiment.open(config)
    except ModelNotFoundError as error:
        errors = [*_check_previous_stage(config), _add_download_hint(error, config)]
    try:
        config.experiment(config).streams("train")
    except MissingInputsError as error:
        errors += error.errors
    except CaviaError:  # it may follow from the missing model
        pass
    raise MissingInputsError(errors)


def _check_previous_stage(config: RunConfig) -> list[CaviaError]:
    """Returns the missing-model error of the recipe NAME, if `init_from` is an absent runs/NAME."""
    init_from = Path(config.init_from)
    with contextlib.suppress(CaviaError):  # NAME need not be a shipped recipe
        if init_from.parent.name == "runs" and not resolve_path(config.init_from).exists():
            previous_config = read_config(init_from.name)
            try:
                previous_config.experiment.open(previous_config)
            except ModelNotFoundError as error:
                cause = _add_download_hint(error, previous_config)
                return [CaviaError(f"For the stage {init_from.name}, {cause}", cause.hint)]
    return []


def _add_download_hint(error: ModelNotFoundError, config: RunConfig) -> CaviaError:
    """Returns `error`, with SVD's URL in its hint if `config` starts from SVD."""
    if not config.init_from.endswith("/svd"):
        return error
    return CaviaError(str(error), f"{error.hint or ''} (the file is at {SVD_URL})".strip())


def check_batch_layout(config: RunConfig, mesh: sharding.AnyMesh, max_views: int) -> None:
    """Raises CaviaError unless the batch, with up to `max_views` views, divides over `mesh`."""
    view_shards = mesh.shape["view"]
    if max_views % view_shards:
        raise CaviaError(f"mesh.view {view_shards} does not divide {max_views} views.")
    sample_shards = sharding.count_shards(mesh, sharding.SAMPLE_AXES)
    if config.samples_per_pass % sample_shards:
        raise CaviaError(
            f"batch_size {config.batch_size} does not divide among {mesh.size} devices: with "
            f"mesh.view={view_shards}, mesh.spatial={mesh.shape['spatial']} and "
            f"accumulation={config.accumulation}, "
            f"it must be a multiple of {sample_shards * config.accumulation}."
        )


def check_workdir_is_shared(workdir: Path) -> None:
    """Raises CaviaError unless every process sees the files of process 0 in `workdir`."""
    if not multihost.is_shared_directory(workdir):
        raise CaviaError(
            f"Some processes do not see the files of process 0 in {workdir}. "
            "The workdir must be on gs:// or on a file system that all share."
        )


def configure_shared_compilation_cache() -> None:
    """Enables the compilation cache, unless some process cannot read what process 0 writes there.

    On GPUs, a process that compiles waits for the others' parts of the autotuning. It would wait
    for ever for a process that found the program in a private cache.
    """
    cache_directory = resolve_path(runtime.enable_compilation_cache())
    if jax.process_count() == 1:
        return
    with contextlib.suppress(CaviaError, OSError):
        multihost.run_on_process_zero(partial(cache_directory.mkdir, parents=True, exist_ok=True))
        if multihost.is_shared_directory(cache_directory):
            return
    log.info(f"Not all processes share {cache_directory}, so compiled programs are not kept.")
    jax.config.update("jax_enable_compilation_cache", False)
    compilation_cache.reset_cache()


def check_kernels(
    shapes: Iterable[tuple[int, int]], dtype: jnp.dtype, masked: bool = False, query_shards: int = 1
) -> None:
    """Compares each fused attention kernel with the reference, on this process's device.

    Args:
        shapes: the (token count, head dimension) of each attention.
        dtype: the compute dtype.
        masked: also checks each kernel with a key mask.
        query_shards: runs each kernel on this many parts of the queries, as a sharded width does.

    Raises:
        CaviaError: if an output or a gradient differs by more than `KERNEL_TOLERANCE`.
    """
    for token_count, head_dim in sorted(shapes):
        kernel = attention.choose_kernel(token_count, head_dim, dtype)
        if kernel is attention.blocked_attention:
            continue
        if query_shards > 1 and token_count % query_shards == 0:
            kernel = partial(_attend_in_shards, kernel, query_shards)
        errors = [
            compute_kernel_error(kernel, token_count, head_dim, dtype, has_mask)
            for has_mask in {False, masked}
        ]
        error = float(np.max(errors))
        log.info(
            f"Fused attention over {token_count} tokens is within {error:.1e} of the reference."
        )
        if not error <= KERNEL_TOLERANCE:
            raise CaviaError(
                f"On {jax.local_devices()[0].device_kind}, fused attention over {token_count} "
                f"tokens or its gradient is off by {error:.2g}.",
                hint="Update JAX and its drivers, or train without the kernel: "
                "--config.dtype=float32",
            )


def _attend_in_shards(
    kernel: attention.Kernel, shard_count: int, query: Array, *inputs: Array, **options: Array
) -> Array:
    """Runs `kernel` on each of `shard_count` parts of `query`, with all the keys and values."""
    shards = jnp.split(query, shard_count, axis=1)
    return jnp.concatenate([kernel(shard, *inputs, **options) for shard in shards], axis=1)


def compute_kernel_error(
    kernel: attention.Kernel,
    token_count: int,
    head_dim: int,
    dtype: jnp.dtype,
    masked: bool = False,
) -> float:
    """Returns the largest relative L2 error of `kernel`'s output and its three input gradients.

    The inputs are random, in `dtype`. With `masked`, a random 30% of the keys are masked.
    """
    rng = np.random.default_rng(0)
    key_mask = rng.random((2, token_count)) < 0.7
    is_too_long = token_count > MAX_REFERENCE_TOKENS
    reference = attention.blocked_attention if is_too_long else attention.reference_attention

    def compute_output_and_gradients(function: attention.Kernel, arrays: Array) -> Array:
        query, key, value, cotangent = arrays
        if masked:
            function = partial(function, key_mask=jnp.asarray(key_mask[-len(query) :]))
        output, vjp = jax.vjp(function, query, key, value)
        return jnp.stack([output, *vjp(cotangent)], dtype=jnp.float32)

    @jax.jit
    def compare(arrays: Array) -> Array:
        # The reference materialises its scores, so it gets only the last sample's last head.
        actual = compute_output_and_gradients(kernel, arrays)[:, -1:, :, -1:]
        with jax.default_matmul_precision("highest"):
            last_head = arrays[:, -1:, :, -1:].astype(jnp.float32)
            expected = compute_output_and_gradients(reference, last_head)
        axes = (1, 2, 3, 4)
        return jnp.sqrt(jnp.sum((actual - expected) ** 2, axes) / jnp.sum(expected**2, axes)).max()

    arrays = rng.standard_normal((4, 2, token_count, 2, head_dim), np.float32)
    return float(compare(arrays.astype(dtype)))
