"""Maps Flax tensor names to those that CameraCtrl and MotionCtrl add to SVD."""

from cavia_jax.models.config import ModelConfig
from cavia_jax.weights.converters.svd_names import (
    Layout,
    TensorSource,
    get_leaf_source,
    get_tensor_source,
)

ENCODER_PREFIX = "pose_encoder_state_dict/"
PROCESSORS_PREFIX = "attention_processor_state_dict/"
PROJECTION_LAYER = "cc_projection"

_CONVOLUTIONS = {"shortcut": "in_conv", "conv1": "block1", "conv2": "block2"}
_ATTENTION = {
    "norm": "norms.0",
    "attention/query": "attention_blocks.0.to_q",
    "attention/key": "attention_blocks.0.to_k",
    "attention/value": "attention_blocks.0.to_v",
    "attention/out": "attention_blocks.0.to_out.0",
    "feed/norm": "ff_norm",
    "feed/hidden": "ff.net.0.proj",
    "feed/out": "ff.net.2",
}


def get_cameractrl_source(flax_name: str, config: ModelConfig) -> TensorSource | None:
    """Returns the source of `flax_name` in CameraCtrl, or None if the tensor belongs to SVD."""
    module, leaf = flax_name.rsplit("/", 1)
    if module.endswith("/merge_rays"):
        block = _get_transformer_block_name(module, config, Layout.DIFFUSERS).removeprefix("unet.")
        return get_leaf_source(f"{PROCESSORS_PREFIX}{block}.attn1.processor.qkv_merge", leaf)
    if not module.startswith("ray_encoder/"):
        return None
    if module == "ray_encoder/conv_in":
        return get_leaf_source(f"{ENCODER_PREFIX}encoder_conv_in", leaf)
    layer, _, subpath = module.removeprefix("ray_encoder/layer_").partition("/")
    layer_path = layer.replace("_", ".")
    if subpath in _CONVOLUTIONS:
        path = f"{ENCODER_PREFIX}encoder_down_conv_blocks.{layer_path}.{_CONVOLUTIONS[subpath]}"
        return get_leaf_source(path, leaf)
    block = f"{ENCODER_PREFIX}encoder_down_attention_blocks.{layer_path}"
    if leaf == "positions":
        return TensorSource(f"{block}.attention_blocks.0.pos_encoder.pe")
    return get_leaf_source(f"{block}.{_ATTENTION[subpath]}", leaf)


def get_motionctrl_source(flax_name: str, config: ModelConfig) -> TensorSource | None:
    """Returns the source of `flax_name` in MotionCtrl, or None if the tensor belongs to SVD.

    The "pose" and "pose_features" kernels of a block share one PyTorch matrix.
    """
    module, leaf = flax_name.rsplit("/", 1)
    if not module.endswith(("/pose", "/pose_features")):
        return None
    return get_leaf_source(
        f"{_get_transformer_block_name(module, config, Layout.ORIGINAL)}.{PROJECTION_LAYER}", leaf
    )


def _get_transformer_block_name(module: str, config: ModelConfig, layout: Layout) -> str:
    """Returns the PyTorch name in `layout` of the transformer block that contains `module`."""
    norm = get_tensor_source(f"{module.rpartition('/')[0]}/norm/bias", config, layout)
    assert norm
    return norm.name.removesuffix(".norm1.bias")
