"""Maps Flax tensor names to those of SVD's two layouts, and lists SVD's unused tensors.

A name is translated component by component. Each table maps a Flax component to its (original,
diffusers) names.
"""

import re
from enum import IntEnum
from typing import NamedTuple

from cavia_jax.models.config import ModelConfig

NamePair = tuple[str, str]


class Layout(IntEnum):
    """The naming scheme of an SVD checkpoint. The value indexes a `NamePair`."""

    ORIGINAL = 0  # Stability's single file
    DIFFUSERS = 1  # a directory; names begin with the subfolder, as in "unet."


class TensorSource(NamedTuple):
    """The PyTorch tensor, or slice of one, that holds a Flax tensor."""

    name: str
    part: int = 0  # of `parts` equal slices along the first axis
    parts: int = 1


UNET_PREFIXES = ("model.diffusion_model.", "unet.")
_CLIP = "conditioner.embedders.0.open_clip.model"
# The first stage's encoder has no quant_conv, so encode with the conditioner's, as diffusers does.
_ENCODER = "conditioner.embedders.3.encoder"

_RESNET_LAYERS = {
    "norm1": ("in_layers.0", "norm1"),
    "conv1": ("in_layers.2", "conv1"),
    "embedding": ("emb_layers.1", "time_emb_proj"),
    "norm2": ("out_layers.0", "norm2"),
    "conv2": ("out_layers.3", "conv2"),
}
_UNET = {
    "conv_in": ("input_blocks.0.0", "conv_in"),
    "noise_embedding/hidden": ("time_embed.0", "time_embedding.linear_1"),
    "noise_embedding/out": ("time_embed.2", "time_embedding.linear_2"),
    "id_embedding/hidden": ("label_emb.0.0", "add_embedding.linear_1"),
    "id_embedding/out": ("label_emb.0.2", "add_embedding.linear_2"),
    "norm_out": ("out.0", "conv_norm_out"),
    "conv_out": ("out.2", "conv_out"),
}
_TRANSFORMER = {
    "": ("time_mixer", "time_mixer"),
    "norm": ("norm", "norm"),
    "project_in": ("proj_in", "proj_in"),
    "project_out": ("proj_out", "proj_out"),
    "frame_embedding/hidden": ("time_pos_embed.0", "time_pos_embed.linear_1"),
    "frame_embedding/out": ("time_pos_embed.2", "time_pos_embed.linear_2"),
}
_TRANSFORMER_BLOCK = {  # the same in both layouts
    "feed_in/norm": "norm_in",
    "feed_in/hidden": "ff_in.net.0.proj",
    "feed_in/out": "ff_in.net.2",
    "norm": "norm1",
    "attention/query": "attn1.to_q",
    "attention/key": "attn1.to_k",
    "attention/value": "attn1.to_v",
    "attention/out": "attn1.to_out.0",
    "context_value": "attn2.to_v",
    "context_out": "attn2.to_out.0",
    "feed/norm": "norm3",
    "feed/hidden": "ff.net.0.proj",
    "feed/out": "ff.net.2",
}
_AUTOENCODER = {
    "conv_in": ("conv_in", "conv_in"),
    "middle_attention/norm": ("mid.attn_1.norm", "mid_block.attentions.0.group_norm"),
    "middle_attention/attention/query": ("mid.attn_1.q", "mid_block.attentions.0.to_q"),
    "middle_attention/attention/key": ("mid.attn_1.k", "mid_block.attentions.0.to_k"),
    "middle_attention/attention/value": ("mid.attn_1.v", "mid_block.attentions.0.to_v"),
    "middle_attention/attention/out": ("mid.attn_1.proj_out", "mid_block.attentions.0.to_out.0"),
    "norm_out": ("norm_out", "conv_norm_out"),
    "conv_out": ("conv_out", "conv_out"),
    "conv_time": ("conv_out.time_mix_conv", "time_conv_out"),
}
_CLIP_MODULES = {
    "patches": ("conv1", "embeddings.patch_embedding"),
    "norm_in": ("ln_pre", "pre_layrnorm"),
    "norm_out": ("ln_post", "post_layernorm"),
}
_CLIP_TENSORS = {
    "class_token": ("class_embedding", "vision_model.embeddings.class_embedding"),
    "positions": ("positional_embedding", "vision_model.embeddings.position_embedding.weight"),
    "projection/kernel": ("proj", "visual_projection.weight"),
}
_CLIP_LAYER = {
    "norm1": ("ln_1", "layer_norm1"),
    "attention/query": ("attn.in_proj", "self_attn.q_proj"),
    "attention/key": ("attn.in_proj", "self_attn.k_proj"),
    "attention/value": ("attn.in_proj", "self_attn.v_proj"),
    "attention/out": ("attn.out_proj", "self_attn.out_proj"),
    "norm2": ("ln_2", "layer_norm2"),
    "hidden": ("mlp.c_fc", "mlp.fc1"),
    "out": ("mlp.c_proj", "mlp.fc2"),
}
_LEAF_NAMES = {"kernel": "weight", "scale": "weight", "bias": "bias", "mix": "mix_factor"}

_UNUSED_PATTERNS = {
    "queries and keys of attention over a single context token": (
        r".*\.(\w*transformer_blocks|time_stack)\.\d+\.(attn2\.to_[qk]\.weight|norm2\.(weight|bias))"
    ),
    "leftovers of CLIP's text tower": (
        rf"{_CLIP}\.(ln_final\..*|logit_scale|positional_embedding|text_projection|token_embedding.*)"
    ),
    "a second copy of the encoder": r"first_stage_model\.encoder\..*",
    "an image decoder that SVD never runs": rf"{_ENCODER}\.(decoder|post_quant_conv)\..*",
    "index buffers": r".*\.position_ids",
}


def get_unused_reason(name: str, config: ModelConfig, unet_only: bool = False) -> str | None:
    """Returns why a model of `config` does not use the PyTorch tensor `name`, or None.

    With `unet_only`, the tensors of the other networks are unused too.
    """
    if unet_only and name.startswith(("conditioner.", "first_stage_", "vae.", "image_encoder.")):
        return "networks that --base gives"
    has_one_layer = config.autoencoder and config.autoencoder.layers_per_block == 1
    if has_one_layer and name.startswith("vae.decoder.mid_block.attentions."):
        return "attention that a one-layer decoder never runs"
    return next(
        (reason for reason, pattern in _UNUSED_PATTERNS.items() if re.fullmatch(pattern, name)),
        None,
    )


def get_tensor_source(flax_name: str, config: ModelConfig, layout: Layout) -> TensorSource | None:
    """Returns the source in `layout` of a tensor such as "unet/conv_in/kernel".

    Returns None if SVD has no such tensor.
    """
    network, rest = flax_name.split("/", 1)
    if network == "clip":
        return _get_clip_source(rest, layout)
    module, leaf = rest.rsplit("/", 1)
    if module == "conv_rays":
        return None
    if network == "unet":
        path = UNET_PREFIXES[layout] + _translate_unet_module(module, config, layout)
    elif module == "quant_conv":
        path = (f"{_ENCODER}.quant_conv", "vae.quant_conv")[layout]
    else:
        prefix = (_ENCODER if network == "encoder" else "first_stage_model", "vae")[layout]
        path = (
            f"{prefix}.{network}.{_translate_autoencoder_module(network, module, config, layout)}"
        )
    return get_leaf_source(path, leaf)


def get_leaf_source(path: str, leaf: str) -> TensorSource:
    """Returns the source of a Flax `leaf`, such as "gate_kernel", in the PyTorch layer `path`."""
    half, _, leaf = leaf.rpartition("_")
    name = f"{path}.{_LEAF_NAMES[leaf]}"
    return TensorSource(name, ("value", "gate").index(half), 2) if half else TensorSource(name)


def _translate_unet_module(module: str, config: ModelConfig, layout: Layout) -> str:
    """Returns the PyTorch path in `layout` of a Flax UNet `module`, without the UNet's prefix."""
    if module in _UNET:
        return _UNET[module][layout]
    block, _, subpath = module.partition("/")
    path = _translate_unet_block(block, config)[layout]
    if block.endswith("resnet"):
        return f"{path}.{_translate_resnet_layer('unet', subpath)[layout]}"
    if block.endswith("transformer"):
        return f"{path}.{_translate_transformer_layer(subpath)[layout]}"
    return path


def _parse_block_name(block: str) -> tuple[str, int, int]:
    """Returns the first word, first number and last number of a name like "down_1_0_resnet"."""
    indices = [int(digits) for digits in re.findall(r"\d+", block)]
    return block.split("_")[0], indices[0], indices[-1]


def _translate_unet_block(block: str, config: ModelConfig) -> NamePair:
    """Returns both PyTorch paths of a top-level `block` of the Flax UNet.

    The original layout numbers blocks consecutively. diffusers numbers levels in execution order.
    """
    kind, level, index = _parse_block_name(block)
    blocks_per_level = config.unet.layers_per_block + 1
    up_block_index = len(config.unet.widths) - 1 - level
    is_transformer = int(block.endswith("transformer"))
    group = ("resnets", "attentions")[is_transformer]
    match kind:
        case "down":
            block_index = level * blocks_per_level + index + 1
            return (
                f"input_blocks.{block_index}.{is_transformer}",
                f"down_blocks.{level}.{group}.{index}",
            )
        case "downsample":
            block_index = (level + 1) * blocks_per_level
            return f"input_blocks.{block_index}.0.op", f"down_blocks.{level}.downsamplers.0.conv"
        case "middle":
            return f"middle_block.{2 * index + is_transformer}", f"mid_block.{group}.{index}"
        case "up":
            block_index = up_block_index * blocks_per_level + index
            return (
                f"output_blocks.{block_index}.{is_transformer}",
                f"up_blocks.{up_block_index}.{group}.{index}",
            )
    block_index = (up_block_index + 1) * blocks_per_level - 1
    slot = 1 + config.unet.attention[level]
    return (
        f"output_blocks.{block_index}.{slot}.conv",
        f"up_blocks.{up_block_index}.upsamplers.0.conv",
    )


def _translate_resnet_layer(network: str, subpath: str) -> NamePair:
    """Returns both PyTorch paths of the layer `subpath` within a ResNet block of `network`."""
    branch, _, layer = subpath.partition("/")
    spatial = "" if network == "encoder" else "spatial_res_block."
    match branch:
        case "spatial":
            return _RESNET_LAYERS[layer][
                0
            ] if network == "unet" else layer, spatial + _RESNET_LAYERS[layer][1]
        case "temporal":
            return (
                f"time_stack.{_RESNET_LAYERS[layer][0]}",
                f"temporal_res_block.{_RESNET_LAYERS[layer][1]}",
            )
        case "shortcut":
            original = "skip_connection" if network == "unet" else "nin_shortcut"
            return original, f"{spatial}conv_shortcut"
    return "time_mixer" if network == "unet" else "", "time_mixer"


def _translate_transformer_layer(subpath: str) -> NamePair:
    """Returns both PyTorch paths of the layer `subpath` within a UNet transformer."""
    if subpath in _TRANSFORMER:
        return _TRANSFORMER[subpath]
    block, layer = subpath.split("/", 1)
    kind, index = block.split("_")
    tail = f"{index}.{_TRANSFORMER_BLOCK[layer]}"
    if kind == "spatial":
        return f"transformer_blocks.{tail}", f"transformer_blocks.{tail}"
    return f"time_stack.{tail}", f"temporal_transformer_blocks.{tail}"


def _translate_autoencoder_module(
    network: str, module: str, config: ModelConfig, layout: Layout
) -> str:
    """Returns the PyTorch path in `layout` of `module` in the "encoder" or "decoder" `network`."""
    if module in _AUTOENCODER:
        return _AUTOENCODER[module][layout]
    assert config.autoencoder
    block, _, subpath = module.partition("/")
    kind, level, index = _parse_block_name(block)
    up_block_index = len(config.autoencoder.widths) - 1 - level
    path = {
        "down": (f"down.{level}.block.{index}", f"down_blocks.{level}.resnets.{index}"),
        "downsample": (f"down.{level}.downsample.conv", f"down_blocks.{level}.downsamplers.0.conv"),
        "middle": (f"mid.block_{index + 1}", f"mid_block.resnets.{index}"),
        "up": (f"up.{level}.block.{index}", f"up_blocks.{up_block_index}.resnets.{index}"),
        "upsample": (f"up.{level}.upsample.conv", f"up_blocks.{up_block_index}.upsamplers.0.conv"),
    }[kind][layout]
    if block.endswith("resnet"):
        return f"{path}.{_translate_resnet_layer(network, subpath)[layout]}".rstrip(".")
    return path


def _get_clip_source(flax_name: str, layout: Layout) -> TensorSource:
    """Returns the source in `layout` of a CLIP tensor, whose `flax_name` omits "clip/"."""
    root = (f"{_CLIP}.visual.", "image_encoder.")[layout]
    if flax_name in _CLIP_TENSORS:
        return TensorSource(root + _CLIP_TENSORS[flax_name][layout])
    root += ("", "vision_model.")[layout]
    module, leaf = flax_name.rsplit("/", 1)
    if module in _CLIP_MODULES:
        return TensorSource(f"{root}{_CLIP_MODULES[module][layout]}.{_LEAF_NAMES[leaf]}")
    layer, subpath = module.removeprefix("layer_").split("/", 1)
    stack = ("transformer.resblocks", "encoder.layers")[layout]
    path = f"{root}{stack}.{layer}.{_CLIP_LAYER[subpath][layout]}"
    if path.endswith("in_proj"):
        qkv_index = ("attention/query", "attention/key", "attention/value").index(subpath)
        return TensorSource(f"{path}_{_LEAF_NAMES[leaf]}", qkv_index, 3)
    return TensorSource(f"{path}.{_LEAF_NAMES[leaf]}")
