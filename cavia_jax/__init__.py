"""Camera-controlled multi-view video diffusion: one image and V paths in, V videos out."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cavia_jax.cameras import Cameras, read_cameras
    from cavia_jax.diffusion.sampling import Sampler
    from cavia_jax.errors import Cancelled, CaviaError
    from cavia_jax.keyframes.pipeline import Interpolator
    from cavia_jax.multiview.pipeline import Pipeline
    from cavia_jax.process import configure_process
    from cavia_jax.sampling.result import Result

__version__ = "0.3.0"
DEFAULT_MODEL = "photo"
__all__ = [
    "Cameras",
    "Cancelled",
    "CaviaError",
    "Interpolator",
    "Pipeline",
    "Result",
    "Sampler",
    "configure_process",
    "read_cameras",
]

# Loaded on first use, so that `cavia --help` does not wait for JAX.
_DEFINING_MODULES = {
    "Cameras": "cameras",
    "Cancelled": "errors",
    "CaviaError": "errors",
    "Interpolator": "keyframes.pipeline",
    "Pipeline": "multiview.pipeline",
    "Result": "sampling.result",
    "Sampler": "diffusion.sampling",
    "configure_process": "process",
    "read_cameras": "cameras",
}


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


if not TYPE_CHECKING:  # a type checker would otherwise accept any misspelt name

    def __getattr__(name: str) -> Any:
        if name not in _DEFINING_MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_DEFINING_MODULES[name]}"), name)
