"""Opens SVD's tensors and config from a single file, a diffusers directory or a hub repository."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cavia_jax.errors import CaviaError
from cavia_jax.io.json_files import read_json
from cavia_jax.models.config import (
    AutoencoderConfig,
    ClipConfig,
    ModelConfig,
    UNetConfig,
    VideoSettings,
)
from cavia_jax.weights import hub
from cavia_jax.weights.converters.svd_names import UNET_PREFIXES, Layout
from cavia_jax.weights.tensors import Shape, TensorFiles, Tensors, open_tensors

# SVD and SVD-XT have the same tensors, and differ in how they are sampled.
VARIANTS = {"svd": VideoSettings(), "xt": VideoSettings(frames=25, steps=30, guidance=(1.5, 3.0))}
VARIANT_NAMES = {"svd": "SVD", "xt": "SVD-XT"}
SUBFOLDERS = {
    "unet": "diffusion_pytorch_model",
    "vae": "diffusion_pytorch_model",
    "image_encoder": "model",
}
DIFFUSERS_CLASSES = {
    "unet": "UNetSpatioTemporalConditionModel",
    "vae": "AutoencoderKLTemporalDecoder",
}

# As in svd_xt, SVDXT and img2vidXt11, but not next or xtra.
_XT_NAME = re.compile(r"(svd|vid|video|diffusion|(?<![a-z]))xt(?!r)", re.IGNORECASE)


@dataclass(frozen=True)
class SvdCheckpoint:
    """The PyTorch tensors of SVD, or of its UNet only, and the config that they imply."""

    path: Path
    layout: Layout
    config: ModelConfig
    files: Mapping[str, Tensors]  # keyed by the prefix to add to their tensor names
    unet_only: bool = False

    @property
    def shapes(self) -> dict[str, Shape]:
        return {
            prefix + name: shape
            for prefix, files in self.files.items()
            for name, shape in files.shapes.items()
        }

    def read(self, name: str) -> np.ndarray:
        prefix = next(prefix for prefix in self.files if name.startswith(prefix))
        return self.files[prefix].read(name.removeprefix(prefix))


def open_svd(source: str, variant: str | None = None) -> SvdCheckpoint:
    """Opens SVD from `source`, a path or hub repository, reading only headers and configs.

    `variant` ("svd" or "xt") overrides the variant inferred from the file name or config.
    """
    path = Path(source).expanduser()
    if not path.exists():
        is_hub_name = re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) and not path.parent.exists()
        if not is_hub_name or path.suffix in (".safetensors", ".ckpt", ".bin"):
            raise CaviaError(f"{source} does not exist.")
        path = _download_repository(source)
    checkpoint = (
        _open_pipeline_directory(path)
        if path.is_dir()
        else make_single_file_checkpoint(path, open_tensors(path))
    )
    return apply_variant(checkpoint, variant)


def infer_variant(file: Path) -> str | None:
    """Returns "xt" if the name of `file` says so, and otherwise None."""
    return "xt" if _XT_NAME.search(file.stem) else None


def get_variant(frame_count: int) -> str:
    """Returns the variant of a model that generates `frame_count` frames."""
    return "xt" if frame_count == VARIANTS["xt"].frames else "svd"


def apply_variant(checkpoint: SvdCheckpoint, variant: str | None) -> SvdCheckpoint:
    """Returns `checkpoint` with the sampling settings of `variant`, unless that is None."""
    if variant is None:
        return checkpoint
    config = dataclasses.replace(checkpoint.config, settings=VARIANTS[variant])
    return dataclasses.replace(checkpoint, config=config)


def make_single_file_checkpoint(file: Path, tensors: Tensors) -> SvdCheckpoint:
    """Returns the checkpoint for the `tensors` of `file`, which must include all of SVD."""
    layout, prefix = detect_unet_layout(file, tensors)
    if layout == Layout.DIFFUSERS or all(
        (prefix + name).startswith(UNET_PREFIXES) for name in tensors.shapes
    ):
        raise CaviaError(
            f"{file} is a UNet alone, which needs the rest of SVD.",
            hint="To supply it, add --base svd.safetensors",
        )
    variant = infer_variant(file) or "svd"
    return SvdCheckpoint(file, layout, ModelConfig(settings=VARIANTS[variant]), {"": tensors})


def detect_unet_layout(file: Path, tensors: Tensors) -> tuple[Layout, str]:
    """Returns the layout of the UNet in `tensors`, and the prefix that its names lack, if any.

    Raises CaviaError, naming `file`, if they include no SVD UNet.
    """
    markers = ("middle_block.1.time_stack.", "mid_block.attentions.0.temporal_transformer_blocks.")
    for layout, marker, prefix in zip(Layout, markers, UNET_PREFIXES, strict=True):
        for stored_prefix in (prefix, ""):
            if any(name.startswith(stored_prefix + marker) for name in tensors.shapes):
                return layout, prefix.removeprefix(stored_prefix)
    if any("temporal_res_block" in name for name in tensors.shapes):
        raise CaviaError(
            f"{file} is one part of a diffusers model: give the directory that holds "
            "unet, vae and image_encoder."
        )
    example = next(iter(tensors.shapes), "none at all")
    raise CaviaError(
        f"{file} holds another model, not Stable Video Diffusion (its first tensor: {example})."
    )


def _open_pipeline_directory(directory: Path) -> SvdCheckpoint:
    for name in SUBFOLDERS:
        if not (directory / name / "config.json").is_file():
            raise CaviaError(
                f"{directory} is not SVD's diffusers directory: it lacks {name}/config.json."
            )
    with _translate_key_errors(directory):
        vae, clip = (_read_config(directory / name, name) for name in ("vae", "image_encoder"))
        unet = open_unet_directory(directory / "unet", _parse_codec_config(vae, clip))
    files = {f"{name}.": _open_weights(directory / name, name) for name in ("vae", "image_encoder")}
    return SvdCheckpoint(directory, Layout.DIFFUSERS, unet.config, {**unet.files, **files})


def open_unet_directory(directory: Path, base_config: ModelConfig) -> SvdCheckpoint:
    """Opens a diffusers UNet `directory`. The other networks' config comes from `base_config`."""
    with _translate_key_errors(directory):
        config = _apply_unet_config(base_config, _read_config(directory, "unet"))
    files = {"unet.": _open_weights(directory, "unet")}
    return SvdCheckpoint(directory, Layout.DIFFUSERS, config, files, unet_only=True)


@contextlib.contextmanager
def _translate_key_errors(directory: Path) -> Iterator[None]:
    """Re-raises a KeyError as a CaviaError about a config.json in `directory`."""
    try:
        yield
    except KeyError as error:
        raise CaviaError(f"A config.json in {directory} lacks the key {error}.") from error


def _read_config(directory: Path, part: str) -> dict[str, Any]:
    """Reads config.json in `directory`, and checks that its class is SVD's for `part`."""
    values = read_json(directory / "config.json")
    if (
        part in DIFFUSERS_CLASSES
        and (class_name := values.get("_class_name")) != DIFFUSERS_CLASSES[part]
    ):
        raise CaviaError(
            f"{directory} holds another model: a {class_name}, not SVD's {DIFFUSERS_CLASSES[part]}."
        )
    return values


def _open_weights(directory: Path, part: str) -> Tensors:
    stem = SUBFOLDERS[part]
    if not (filenames := _select_weight_files([file.name for file in directory.iterdir()], stem)):
        raise CaviaError(f"{directory} has no {stem}.safetensors.")
    return TensorFiles(directory / file for file in filenames)


def _select_weight_files(names: list[str], stem: str) -> list[str]:
    """Returns the weight files of the most precise variant of `stem` among the file `names`.

    The result lists every shard of that variant, including any that are missing from `names`.
    """
    for variant in ("", ".fp32", ".bf16", ".fp16"):
        if f"{stem}{variant}.safetensors" in names:
            return [f"{stem}{variant}.safetensors"]
        # Libraries have put the variant both before and after the shard's number.
        for infix, suffix in ((variant, ""), ("", variant)):
            pattern = rf"{stem}{infix}-\d+-of-(\d+){suffix}\.safetensors"
            if shard := next(filter(None, (re.fullmatch(pattern, name) for name in names)), None):
                return [
                    f"{stem}{infix}-{index:05d}-of-{shard[1]}{suffix}.safetensors"
                    for index in range(1, int(shard[1]) + 1)
                ]
    return []


def _apply_unet_config(config: ModelConfig, unet: dict[str, Any]) -> ModelConfig:
    """Returns `config` with the sizes and frame count of the diffusers config `unet`."""
    widths = tuple(unet["block_out_channels"])

    def get_uniform_value(key: str) -> int:
        if len(set(np.ravel(unet[key]))) > 1:
            raise CaviaError(f"The UNet's {key} differs between levels, which is not supported.")
        return int(np.ravel(unet[key])[0])

    frames = unet["num_frames"]
    return dataclasses.replace(
        config,
        unet=UNetConfig(
            widths=widths,
            heads=tuple(np.broadcast_to(unet["num_attention_heads"], len(widths)).tolist()),
            attention=tuple(kind.startswith("CrossAttn") for kind in unet["down_block_types"]),
            layers_per_block=get_uniform_value("layers_per_block"),
            transformer_depth=get_uniform_value("transformer_layers_per_block"),
            id_features=unet["addition_time_embed_dim"],
        ),
        settings=dataclasses.replace(VARIANTS[get_variant(frames)], frames=frames),
    )


def _parse_codec_config(vae: dict[str, Any], clip: dict[str, Any]) -> ModelConfig:
    """Returns a ModelConfig with the sizes in the diffusers configs `vae` and `clip`."""
    if clip["hidden_act"] not in ("gelu", "quick_gelu"):
        raise CaviaError(f"The image encoder's activation {clip['hidden_act']} is not supported.")
    return ModelConfig(
        autoencoder=AutoencoderConfig(
            widths=tuple(vae["block_out_channels"]),
            layers_per_block=vae["layers_per_block"],
            latent_channels=vae["latent_channels"],
            scaling_factor=vae["scaling_factor"],
        ),
        clip=ClipConfig(
            width=clip["hidden_size"],
            mlp_width=clip["intermediate_size"],
            layers=clip["num_hidden_layers"],
            heads=clip["num_attention_heads"],
            image_size=clip["image_size"],
            patch_size=clip["patch_size"],
            projection_width=clip["projection_dim"],
            quick_gelu=clip["hidden_act"] == "quick_gelu",
        ),
    )


def _download_repository(repository: str) -> Path:
    """Downloads one precision variant of `repository`'s diffusers layout, and returns its path."""
    import huggingface_hub

    with hub.translate_hub_errors(
        f"{repository} is not a local path, and cannot be downloaded from the hub"
    ):
        names = huggingface_hub.list_repo_files(repository)
        required_files = []
        for name, stem in SUBFOLDERS.items():
            subfolder_files = [
                file.removeprefix(f"{name}/") for file in names if file.startswith(f"{name}/")
            ]
            if "config.json" not in subfolder_files:
                raise CaviaError(f"{repository} holds another model: it lacks {name}/config.json.")
            required_files += [
                f"{name}/{file}"
                for file in ("config.json", *_select_weight_files(subfolder_files, stem))
            ]
        return Path(huggingface_hub.snapshot_download(repository, allow_patterns=required_files))
