"""Runs LAION's aesthetic predictors from the hub: CLIP's image encoder and linear layers.

Those repositories include Python code, which is never run.
"""

import functools
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from cavia_jax.errors import CaviaError, require_extra
from cavia_jax.io.hub import load_network

HEAD_PREFIXES = ("layers.", "predictor.")  # of the second version, and of the first


def fetch_predictor(name: str) -> Path:
    """Returns the directory of the predictor `name`, downloading it if it is a hub name.

    The predictor is loaded once, so that an invalid one fails early.
    """
    require_extra("hub", "torch", "transformers")
    if not (directory := Path(name).expanduser()).is_dir():
        from huggingface_hub import snapshot_download

        try:
            directory = Path(snapshot_download(name, allow_patterns=["*.json", "*.safetensors"]))
        except Exception as error:  # the hub's and its HTTP client's
            cause = str(error).splitlines()[0]
            raise CaviaError(
                f"{name} is not a directory, and cannot be downloaded: {cause}"
            ) from error
    _load_predictor(directory.absolute())
    _load_predictor.cache_clear()  # only the workers need it
    return directory.absolute()


def predict_score(frame: np.ndarray, directory: Path) -> float:
    """Returns the aesthetic score of a uint8 `frame` from the predictor in `directory`."""
    import torch

    processor, encoder, head = _load_predictor(directory)
    with torch.no_grad():
        x = encoder(**processor(Image.fromarray(frame), return_tensors="pt")).image_embeds
        x = torch.nn.functional.normalize(x)
        for weight, bias in head:
            x = x @ weight.float().T + bias
    return float(x)


@functools.cache
def _load_predictor(directory: Path) -> tuple[Any, Any, list[tuple[Any, Any]]]:
    """Returns the image processor, the CLIP encoder and each linear layer's weight and bias."""
    import torch
    import transformers
    from safetensors import SafetensorError, safe_open

    from cavia_jax.cameras.files.posed_images import get_natural_sort_key
    from cavia_jax.io.json_files import read_json

    error_prefix = f"{directory} is not one of LAION's linear aesthetic predictors in safetensors"
    settings = read_json(directory / "config.json")
    if "relu" in str(settings.get("architectures")).lower():
        raise CaviaError(f"{error_prefix}: it has ReLU layers.")
    try:
        with safe_open(directory / "model.safetensors", "pt") as file:
            names = sorted(file.keys(), key=get_natural_sort_key)
            biases = [
                name for name in names if name.startswith(HEAD_PREFIXES) and name.endswith(".bias")
            ]
            head = [(file.get_tensor(f"{b[:-4]}weight"), file.get_tensor(b)) for b in biases]
    except (OSError, SafetensorError) as error:
        raise CaviaError(f"{error_prefix}: {error}") from error
    if not head or len(head[-1][1]) != 1:
        raise CaviaError(f"{error_prefix}: it gives no score.")
    config = transformers.CLIPVisionConfig.from_dict(settings)
    encoder = load_network(
        str(directory), "CLIPVisionModelWithProjection", config=config, dtype=torch.float32
    )
    image_size = config.image_size
    processor = transformers.CLIPImageProcessorPil(
        size={"shortest_edge": image_size}, crop_size=image_size
    )
    return processor, encoder, head
