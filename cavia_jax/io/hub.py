"""Loads transformers models by Hugging Face Hub name, or from a local directory."""

import contextlib
from collections.abc import Iterator
from typing import Any

from cavia_jax.errors import CaviaError, require_extra


def limit_torch_threads() -> None:
    """Limits PyTorch to one thread. Only a command or a worker process may call it."""
    require_extra("hub", "torch")
    import torch

    torch.set_num_threads(1)


def load_network(name: str, model_class: str, **options: Any) -> Any:
    """Loads model `name` in evaluation mode, without running its code or reading a pickle.

    Args:
        name: a hub name or a local directory.
        model_class: the name of a transformers class, such as "AutoModel".
        **options: passed to `from_pretrained`.
    """
    network, loading_info = _load_pretrained(
        name, model_class, use_safetensors=True, output_loading_info=True, **options
    )
    if loading_info["missing_keys"]:  # transformers would leave them random
        raise CaviaError(
            f"{name} is not trained for this: it lacks {min(loading_info['missing_keys'])}."
        )
    return network.eval()


def load_processor_and_network(name: str, model_class: str) -> tuple[Any, Any]:
    """Returns the image processor and the network of model `name`; see `load_network`."""
    network = load_network(name, model_class)
    return _load_pretrained(name, "AutoImageProcessor", backend="pil"), network


def _load_pretrained(name: str, class_name: str, **options: Any) -> Any:
    """Calls `from_pretrained(name, **options)` on the transformers class `class_name`."""
    require_extra("hub", "torch", "transformers")
    import transformers
    from transformers.models.auto import image_processing_auto

    # The top-level AutoImageProcessor requires torchvision.
    module = image_processing_auto if class_name == "AutoImageProcessor" else transformers
    with _silence_transformers():
        loader = getattr(module, class_name)
        try:
            return loader.from_pretrained(name, trust_remote_code=False, **options)
        except (OSError, ValueError, RuntimeError) as error:
            reason = str(error).strip().splitlines()[0]
            raise CaviaError(f"Cannot load {name}: {reason}") from error


@contextlib.contextmanager
def _silence_transformers() -> Iterator[None]:
    """Disables transformers' warnings and progress bars until the block exits."""
    from transformers import logging

    verbosity = logging.get_verbosity()
    had_progress_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bars:
            logging.enable_progress_bar()
