"""Settings that depend on the hardware: precision, compiler options and the compilation cache."""

import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from cavia_jax import __version__
from cavia_jax.errors import CaviaError


def get_platform() -> str:
    """Returns 'cpu', 'gpu' or 'tpu'. An abstract TPU mesh, as used for lowering, gives 'tpu'."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    if device is not None and device.device_kind.startswith("TPU"):
        return "tpu"
    return jax.default_backend()


def is_single_cpu_device() -> bool:
    """Returns whether the program being traced runs on a CPU and is not sharded."""
    return get_platform() == "cpu" and jax.sharding.get_abstract_mesh().size <= 1


def get_cuda_capability() -> float:
    """Returns the NVIDIA GPU's compute capability (7.5 for a T4), or 0 on other hardware."""
    if get_platform() != "gpu":
        return 0.0
    device = jax.local_devices()[0]
    return float(device.compute_capability) if "cuda" in device.client.platform_version else 0.0


def compute_dtype(name: str = "auto") -> jnp.dtype:
    """Returns the dtype called `name`. 'auto' is bfloat16 where the hardware supports it."""
    if name == "auto":
        has_bfloat16 = get_platform() == "tpu" or get_cuda_capability() >= 8
        name = "bfloat16" if has_bfloat16 else "float32"
    if name not in ("bfloat16", "float32"):
        raise CaviaError(f"dtype must be auto, bfloat16 or float32, not {name!r}.")
    return jnp.dtype(name)


def get_compiler_options() -> dict[str, Any]:
    """Returns the XLA options for the training and sampling programs on this platform."""
    if get_platform() == "cpu":
        return _get_cpu_compiler_options()
    if not get_cuda_capability():
        return {}
    return {
        # cuBLASLt adds biases and residuals inside its matmuls, and needs no long autotuning.
        "xla_gpu_enable_triton_gemm": False,
        "xla_gpu_enable_cublaslt": True,
        # Merging the q, k and v matmuls costs copies of their weights and their results.
        "xla_gpu_dot_merger_threshold_mb": 0,
        # Convolutions stay out of CUDA graphs: there, cuDNN fails once its tuning is cached.
    }


def _get_cpu_compiler_options() -> dict[str, Any]:
    """Returns the CPU options, except those that the user sets in XLA_FLAGS."""
    options: dict[str, Any] = {"xla_backend_optimization_level": 1}  # same speed, faster compile
    if jax.__version_info__ < (0, 11):
        # This version of YNNPACK runs narrow convolutions on one thread, and gives wrong results
        # for some large fused reductions, such as 1 - (a * b).sum(-1) of broadcast operands.
        options["xla_cpu_experimental_ynn_fusion_type"] = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
    user_flags = os.environ.get("XLA_FLAGS", "")
    return {name: value for name, value in options.items() if name not in user_flags}


def get_provenance() -> dict[str, Any]:
    """Returns the device kind and the library versions, for a result's run.json."""
    return {
        "device": jax.local_devices()[0].device_kind,
        "versions": {"cavia_jax": __version__, "jax": jax.__version__},
    }


def enable_compilation_cache() -> str:
    """Enables JAX's persistent cache, by default in the user's cache. Returns its directory."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(cache_home / "cavia_jax" / "xla"))
    # cuDNN attention embeds an address, which would give every process its own cache key.
    jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)
    return str(jax.config.values["jax_compilation_cache_dir"])
