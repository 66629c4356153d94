"""The I3D network of FVD, as a function of VideoGPT's weights. Needs PyTorch."""

import math
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch.nn import functional

INPUT_SIZE = 224
CLASS_COUNT = 400
MIN_FRAMES = 9  # time is halved three times, and the last pooling spans two steps
BATCH_NORM_EPSILON = 1e-5  # VideoGPT's

# Each block's widths: of its 1×1×1 branch, of the two halves of two others, and after pooling.
BLOCKS = {
    "Mixed_3b": (64, 96, 128, 16, 32, 32),
    "Mixed_3c": (128, 128, 192, 32, 96, 64),
    "Mixed_4b": (192, 96, 208, 16, 48, 64),
    "Mixed_4c": (160, 112, 224, 24, 64, 64),
    "Mixed_4d": (128, 128, 256, 24, 64, 64),
    "Mixed_4e": (112, 144, 288, 32, 64, 64),
    "Mixed_4f": (256, 160, 320, 32, 128, 128),
    "Mixed_5b": (256, 160, 320, 32, 128, 128),
    "Mixed_5c": (384, 192, 384, 48, 128, 128),
}
_POOL_BEFORE = {
    "Mixed_3b": ((1, 3, 3), (1, 2, 2)),
    "Mixed_4b": ((3, 3, 3), (2, 2, 2)),
    "Mixed_5b": ((2, 2, 2), (2, 2, 2)),
}
_BATCH_NORM_TENSORS = ("running_mean", "running_var", "weight", "bias")


def get_tensor_shapes() -> dict[str, tuple[int, ...]]:
    """Returns the shape of each tensor in VideoGPT's I3D checkpoint, by name."""
    shapes = {
        "logits.conv3d.weight": (CLASS_COUNT, 1024, 1, 1, 1),
        "logits.conv3d.bias": (CLASS_COUNT,),
    }
    for name, in_channels, out_channels, kernel_size in _iterate_conv_layers():
        shapes[f"{name}.conv3d.weight"] = (
            out_channels,
            in_channels,
            kernel_size,
            kernel_size,
            kernel_size,
        )
        shapes |= {f"{name}.bn.{part}": (out_channels,) for part in _BATCH_NORM_TENSORS}
    return shapes


def preprocess_video(video: np.ndarray) -> torch.Tensor:
    """Resizes and centre-crops a uint8 `video` [F, H, W, 3] to [1, 3, F, 224, 224] in [−1, 1]."""
    scale = INPUT_SIZE / min(video.shape[1:3])
    size = [
        INPUT_SIZE if n == min(video.shape[1:3]) else math.ceil(n * scale) for n in video.shape[1:3]
    ]
    channels = torch.tensor(video).permute(3, 0, 1, 2) / 127.5 - 1
    top, left = ((n - INPUT_SIZE) // 2 for n in size)
    resized = functional.interpolate(channels, size, mode="bilinear")
    return resized[None, ..., top : top + INPUT_SIZE, left : left + INPUT_SIZE]


def compute_logits(weights: Mapping[str, torch.Tensor], x: torch.Tensor) -> torch.Tensor:
    """Returns the logits [B, 400] of videos `x` [B, 3, F, 224, 224], averaged over time."""

    def apply_conv(x: torch.Tensor, name: str, stride: int = 1) -> torch.Tensor:
        kernel = weights[f"{name}.conv3d.weight"]
        x = functional.conv3d(_pad_same(x, kernel.shape[2:], (stride,) * 3), kernel, stride=stride)
        mean, variance, scale, bias = (weights[f"{name}.bn.{part}"] for part in _BATCH_NORM_TENSORS)
        return functional.batch_norm(x, mean, variance, scale, bias, eps=BATCH_NORM_EPSILON).relu_()

    x = _max_pool(apply_conv(x, "Conv3d_1a_7x7", stride=2), (1, 3, 3), (1, 2, 2))
    x = apply_conv(apply_conv(x, "Conv3d_2b_1x1"), "Conv3d_2c_3x3")
    for name in BLOCKS:
        if name in _POOL_BEFORE:
            x = _max_pool(x, *_POOL_BEFORE[name])
        branches = [
            apply_conv(x, f"{name}.b0"),
            apply_conv(apply_conv(x, f"{name}.b1a"), f"{name}.b1b"),
            apply_conv(apply_conv(x, f"{name}.b2a"), f"{name}.b2b"),
            apply_conv(_max_pool(x, (3, 3, 3), (1, 1, 1)), f"{name}.b3b"),
        ]
        x = torch.cat(branches, dim=1)
    x = functional.avg_pool3d(x, (2, 7, 7), stride=1)
    x = functional.conv3d(x, weights["logits.conv3d.weight"], weights["logits.conv3d.bias"])
    return x.mean((2, 3, 4))


def _iterate_conv_layers() -> Iterator[tuple[str, int, int, int]]:
    """Yields each convolution's name, input channels, output channels and kernel size."""
    width = 192
    yield "Conv3d_1a_7x7", 3, 64, 7
    yield "Conv3d_2b_1x1", 64, 64, 1
    yield "Conv3d_2c_3x3", 64, width, 3
    for name, (b0, b1a, b1b, b2a, b2b, b3b) in BLOCKS.items():
        for branch, out_channels in {"b0": b0, "b1a": b1a, "b2a": b2a, "b3b": b3b}.items():
            yield f"{name}.{branch}", width, out_channels, 1
        yield from [(f"{name}.b1b", b1a, b1b, 3), (f"{name}.b2b", b2a, b2b, 3)]
        width = b0 + b1b + b2b + b3b


def _max_pool(x: torch.Tensor, window: tuple[int, ...], strides: tuple[int, ...]) -> torch.Tensor:
    return functional.max_pool3d(_pad_same(x, window, strides), window, strides)


def _pad_same(x: torch.Tensor, window: tuple[int, ...], strides: tuple[int, ...]) -> torch.Tensor:
    """Pads `x` as TensorFlow's "SAME" does, with any odd zero at the end, as in I3D's training."""
    padding: list[int] = []
    for length, size, stride in zip(x.shape[2:], window, strides, strict=True):
        total = max(size - (length % stride or stride), 0)
        padding = [total // 2, total - total // 2, *padding]
    return functional.pad(x, padding)
