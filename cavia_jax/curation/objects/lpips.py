"""LPIPS 0.1 on AlexNet (Zhang et al., 2018), from its publishers' two weight files."""

import functools
from pathlib import Path
from typing import Any

import numpy as np

from cavia_jax.errors import CaviaError, require_extra

WEIGHT_FILES = {"alexnet*.pth": "torchvision's AlexNet", "alex.pth": "LPIPS's linear layers"}
# Each convolution's index in torchvision's model, its stride, and whether pooling comes first.
LAYERS = ((0, 4, False), (3, 1, True), (6, 1, True), (8, 1, False), (10, 1, False))
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's


@functools.cache
def load_weights(directory: Path) -> list[tuple[Any, Any, Any]]:
    """Returns each layer's kernel, bias and channel weights, from the files in `directory`."""
    require_extra("hub", "torch")
    import torch

    tensors: dict[str, Any] = {}
    for pattern, contents in WEIGHT_FILES.items():
        if not (file := next(directory.glob(pattern), None)):
            raise CaviaError(
                f"{directory} has no {pattern}, {contents}.", hint="See docs/rendering.md."
            )
        try:
            tensors |= torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # of many kinds, for a file that is something else
            raise CaviaError(f"{file} does not hold {contents}.") from error
    try:
        return [
            (
                tensors[f"features.{layer_index}.weight"],
                tensors[f"features.{layer_index}.bias"],
                tensors[f"lin{index}.model.1.weight"],
            )
            for index, (layer_index, _, _) in enumerate(LAYERS)
        ]
    except KeyError as error:
        raise CaviaError(f"The weights in {directory} lack {error}.") from error


def compute_distances(first: np.ndarray, second: np.ndarray, directory: Path) -> np.ndarray:
    """Returns LPIPS [...] between images `first` and `second` [..., H, W, 3] from 0 to 255.

    `directory` holds the weights.
    """
    layers = load_weights(directory)
    import torch
    from torch.nn import functional

    images = (np.stack([first, second]) / 255 - MEAN) / STD
    x = torch.from_numpy(images).float().flatten(0, -4).permute(0, 3, 1, 2)
    total = torch.zeros(len(x) // 2)
    with torch.no_grad():
        for (kernel, bias, weights), (_, stride, pool_first) in zip(layers, LAYERS, strict=True):
            x = functional.max_pool2d(x, 3, 2) if pool_first else x
            x = functional.conv2d(x, kernel, bias, stride, min(2, kernel.shape[-1] // 2)).relu()
            a, b = functional.normalize(x, dim=1, eps=1e-10).chunk(2)
            total += (weights * (a - b) ** 2).sum(1).mean((1, 2))
    return total.numpy().reshape(first.shape[:-3])
