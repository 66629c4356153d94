"""The networks whose features FID, FVD and other Fréchet distances compare."""

import hashlib
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from cavia_jax.errors import CaviaError, require_extra
from cavia_jax.io.hub import load_processor_and_network

INCEPTION_FILE = "inception-2015-12-05.pt"
I3D_FILE = "i3d_pretrained_400.pt"
URLS = {
    INCEPTION_FILE: "https://nvlabs-fi-cdn.nvidia.com/stylegan2-ada-pytorch/pretrained/metrics/"
    + INCEPTION_FILE,
    I3D_FILE: "https://drive.usercontent.google.com/download"
    "?id=1mQK8KD8G6UWRa5t87SRMm5PVXtlpneJT&export=download&confirm=t",
}
INCEPTION_SHA256 = "f58cb9b6ec323ed63459aa4fb441fe750cfe39fafad6da5cb504a16f19e958f4"
INCEPTION_INPUT_SIZE = 299
BATCH_SIZE = 8


class NetworkUnavailableError(CaviaError):
    """A network's weights or PyTorch are missing. Only that network's score is skipped."""


@dataclass(frozen=True)
class FeatureNetwork:
    """A feature extractor for uint8 videos [F, H, W, 3]."""

    name: str  # identifies the weights
    extract_features: Callable[[np.ndarray], np.ndarray]  # returns [1, D] or [F, D]
    min_frames: int = 1


def load_inception(weights_directory: Path | None, download: bool) -> FeatureNetwork:
    """Loads the FID network as clean-fid does: NVIDIA's TorchScript of the 2015 Inception.

    See `_get_weights_file` for `weights_directory` and `download`.
    """
    file = _get_weights_file(INCEPTION_FILE, weights_directory, download, INCEPTION_SHA256)
    import torch

    # TorchScript is executable code, so only the publisher's exact file is loaded.
    if _compute_sha256(file) != INCEPTION_SHA256:
        raise CaviaError(f"{file} is not the file that clean-fid uses: its SHA-256 differs.")
    layers = torch.jit.load(file, "cpu").eval().layers

    @torch.inference_mode()
    def extract_features(frames: np.ndarray) -> np.ndarray:
        pixels = torch.from_numpy(np.stack([resize_for_inception(frame) for frame in frames]))
        return layers.forward((pixels - 128) / 128).flatten(1).numpy()

    return FeatureNetwork(
        f"{INCEPTION_FILE}, SHA-256 {INCEPTION_SHA256}", _apply_in_batches(extract_features)
    )


def resize_for_inception(frame: np.ndarray) -> np.ndarray:
    """Resizes `frame` [H, W, 3] bicubically to [3, 299, 299], in floats to avoid rounding."""
    size, bicubic = (INCEPTION_INPUT_SIZE,) * 2, Image.Resampling.BICUBIC
    channels = np.moveaxis(frame, -1, 0).astype(np.float32)
    return np.clip(
        [np.asarray(Image.fromarray(channel).resize(size, bicubic)) for channel in channels], 0, 255
    )


def load_i3d(weights_directory: Path | None, download: bool) -> FeatureNetwork:
    """Loads the FVD network as VideoGPT does: I3D, with its 400 Kinetics logits as features.

    See `_get_weights_file` for `weights_directory` and `download`.
    """
    file = _get_weights_file(I3D_FILE, weights_directory, download)
    import torch

    from cavia_jax.evaluation import i3d

    try:
        state_dict = torch.load(file, "cpu", weights_only=True)
        weights = {name: x for name, x in state_dict.items() if "num_batches_tracked" not in name}
        shapes = {name: tuple(x.shape) for name, x in weights.items()}
    except (pickle.UnpicklingError, RuntimeError, EOFError, AttributeError) as error:
        raise CaviaError(f"{file} is corrupt, or holds more than weights: delete it.") from error
    if shapes != i3d.get_tensor_shapes():
        raise CaviaError(f"{file} is not VideoGPT's I3D: its tensors differ in name or shape.")

    @torch.inference_mode()
    def extract_features(video: np.ndarray) -> np.ndarray:
        return i3d.compute_logits(weights, i3d.preprocess_video(video)).numpy()

    return FeatureNetwork(
        f"{I3D_FILE}, SHA-256 {_compute_sha256(file)}", extract_features, i3d.MIN_FRAMES
    )


def load_image_network(name: str) -> FeatureNetwork:
    """Loads the image model `name`, such as facebook/dinov2-small, for its pooled output."""
    processor, model = load_processor_and_network(name, "AutoModel")
    import torch

    @torch.inference_mode()
    def extract_features(frames: np.ndarray) -> np.ndarray:
        pixels = processor(list(frames), return_tensors="pt", input_data_format="channels_last")
        return model(**pixels).pooler_output.flatten(1).numpy()

    try:
        extract_features(np.zeros((1, 64, 64, 3), np.uint8))
    except (AttributeError, TypeError, ValueError) as error:
        raise CaviaError(f"{name} is not an image model with a pooled output.") from error
    return FeatureNetwork(name, _apply_in_batches(extract_features))


def _apply_in_batches(
    extract_features: Callable[[np.ndarray], np.ndarray],
) -> Callable[[np.ndarray], np.ndarray]:
    return lambda frames: np.concatenate(
        [
            extract_features(frames[start : start + BATCH_SIZE])
            for start in range(0, len(frames), BATCH_SIZE)
        ]
    )


def _get_weights_file(
    name: str, weights_directory: Path | None, download: bool, sha256: str | None = None
) -> Path:
    """Returns the path of the file `name` in `weights_directory`, by default PyTorch's cache.

    With `download`, a missing file is downloaded and checked against `sha256`. Raises
    NetworkUnavailableError if the file or PyTorch is unavailable.
    """
    try:
        require_extra("hub", "torch")
    except CaviaError as error:
        raise NetworkUnavailableError(str(error), hint=error.hint) from error
    import torch

    file = (weights_directory or Path(torch.hub.get_dir(), "checkpoints")) / name
    if file.is_file():
        return file
    if not download:
        raise NetworkUnavailableError(
            f"{name} was not found.", hint="To get it, add --download, or give --weights DIR."
        )
    file.parent.mkdir(parents=True, exist_ok=True)
    try:
        torch.hub.download_url_to_file(URLS[name], str(file), sha256)
    except (OSError, RuntimeError) as error:
        raise NetworkUnavailableError(
            f"{name} could not be downloaded from {URLS[name]}: {error}"
        ) from error
    return file


def _compute_sha256(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
