"""Self-attention: one function, with a fused kernel for each back end that has one."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from einops import rearrange
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from cavia_jax import runtime, sharding
from cavia_jax.models.kernels.blocked_attention import (
    RESIDUAL_NAME,
    Heads,
    KeyMask,
    blocked_attention,
)

Kernel = Callable[..., Array]

TPU_LANES = 128
SPLASH_BLOCKS = (1024, 896, 768, 512)  # of two that need the same padding, the first is taken
MAX_FUSED_KEY_BLOCKS = 16  # the fused backward kernel holds a query gradient for each key block


def compute_attention(
    query: Float[Array, "*rows tokens heads head_dim"],
    key: Float[Array, "*rows tokens heads head_dim"],
    value: Float[Array, "*rows tokens heads head_dim"],
    key_mask: Bool[Array, "*rows tokens"] | None = None,
    mask: Bool[Array, "*rows tokens tokens"] | None = None,
) -> Float[Array, "*rows tokens heads head_dim"]:
    """Computes softmax(q·kᵀ/√head_dim)·v, with the fastest kernel for the platform and shape.

    Where the mesh shards the tokens, each device attends with its own queries to all the keys.

    Args:
        query, key, value: [*rows, tokens, heads, head_dim].
        key_mask: [*rows, tokens], false for the keys that every query ignores.
        mask: [*rows, queries, keys], false for the pairs to ignore. No fused kernel takes it, so
            with it all scores are materialised. Every query needs at least one key.

    Returns:
        The attended values, in the shape of `value`.
    """
    tokens, heads, head_dim = query.shape[-3:]
    if mask is not None:
        mask = mask if key_mask is None else mask & key_mask[..., None, :]
        scores = jnp.einsum("...qhd,...khd->...hqk", query, key, preferred_element_type="float32")
        weights = jax.nn.softmax(scores * head_dim**-0.5, where=mask[..., None, :, :])
        return jnp.einsum("...hqk,...khd->...qhd", weights.astype(value.dtype), value)
    kernel = choose_kernel(tokens, head_dim, query.dtype)

    def attend(*inputs: Array) -> Array:
        """Runs `kernel` on query, key and value, with their batch axes flattened."""
        flat_inputs = (x.reshape(-1, *x.shape[len(batch_shape) :]) for x in inputs)
        return kernel(*flat_inputs).reshape(inputs[0].shape)

    # The mesh splits the first two axes, so the tokens must not be among them.
    batch_shape = (*query.shape[:-3], 1, 1)[: max(query.ndim - 3, 2)]
    inputs = [x.reshape(*batch_shape, tokens, heads, head_dim) for x in (query, key, value)]
    if key_mask is not None:
        inputs.append(key_mask.reshape(*batch_shape, tokens))
    output = sharding.run_per_shard(attend, inputs, gather_axis=len(batch_shape))
    return output.reshape(query.shape)


def choose_kernel(tokens: int, head_dim: int, dtype: DTypeLike) -> Kernel:
    """Returns the fastest kernel on this platform for sequences of `tokens` × `head_dim`."""
    if dtype == jnp.bfloat16:
        if runtime.get_platform() == "tpu" and tokens >= TPU_LANES and head_dim in (64, 128):
            return splash_attention
        # Shorter sequences come in more rows than a cuDNN launch can take.
        fits_cudnn = tokens >= 32 and head_dim % 8 == 0 and head_dim <= 128
        if runtime.get_cuda_capability() >= 8 and fits_cudnn:
            return cudnn_attention
    return blocked_attention


def reference_attention(query: Heads, key: Heads, value: Heads, key_mask: KeyMask = None) -> Heads:
    """Computes attention with the full score matrix. The kernels are checked against it."""
    mask = None if key_mask is None else key_mask[:, None, None]
    return jax.nn.dot_product_attention(query, key, value, mask=mask, implementation="xla")


def cudnn_attention(query: Heads, key: Heads, value: Heads, key_mask: KeyMask = None) -> Heads:
    """Runs cuDNN's flash attention, with the masked keys sorted to the end of each row."""
    lengths = None
    if key_mask is not None:
        # cuDNN skips keys past a length, but needs any other mask as a full score matrix.
        unmasked_first = jnp.argsort(~key_mask, axis=1)[:, :, None, None]
        lengths = key_mask.sum(axis=1, dtype=jnp.int32)
        # The `where` zeroes the skipped keys' gradient, which cuDNN may leave uninitialised.
        valid_mask = (jnp.arange(key.shape[1]) < lengths[:, None])[:, :, None, None]
        key, value = (
            jnp.where(valid_mask, jnp.take_along_axis(x, unmasked_first, axis=1), 0)
            for x in (key, value)
        )
    return jax.nn.dot_product_attention(
        query, key, value, key_value_seq_lengths=lengths, implementation="cudnn"
    )


def choose_splash_block_size(tokens: int) -> int:
    """Returns the large block size that pads `tokens` least. Small ones underuse the MXU."""
    if tokens <= SPLASH_BLOCKS[0]:
        return tokens + -tokens % TPU_LANES
    return min(SPLASH_BLOCKS, key=lambda block: -tokens % block)


def splash_attention(
    query: Heads, key: Heads, value: Heads, key_mask: KeyMask = None, interpret: bool = False
) -> Heads:
    """Runs the TPU's flash attention. Padding and masked keys get a segment that no query is in."""
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    rows, query_count, heads, head_dim = query.shape
    key_count = key.shape[1]
    query_block, key_block = map(choose_splash_block_size, (query_count, key_count))
    query_padding, key_padding = -query_count % query_block, -key_count % key_block
    mask_shape = (query_count + query_padding, key_count + key_padding)
    compute_block = math.gcd(key_block, 512)
    is_fused = mask_shape[1] <= MAX_FUSED_KEY_BLOCKS * key_block
    kernel = splash.make_splash_mha(
        splash.MultiHeadMask([splash.FullMask(mask_shape)] * heads),
        block_sizes=splash.BlockSizes(
            block_q=query_block,
            block_kv=key_block,
            block_kv_compute=compute_block,
            block_q_dkv=query_block,
            block_kv_dkv=key_block,
            block_kv_dkv_compute=compute_block,
            block_q_dq=None if is_fused else query_block,
            block_kv_dq=None if is_fused else key_block,
            use_fused_bwd_kernel=is_fused,
        ),
        head_shards=1,
        q_seq_shards=1,
        residual_checkpoint_name=RESIDUAL_NAME,
        interpret=interpret,
    )
    segments = None
    if key_padding or key_mask is not None:
        valid_mask = jnp.ones((rows, key_count), bool) if key_mask is None else key_mask
        key_segments = jnp.pad(valid_mask.astype(jnp.int32), ((0, 0), (0, key_padding)))
        segments = splash.SegmentIds(jnp.ones((rows, mask_shape[0]), jnp.int32), key_segments)
    qkv = (query * head_dim**-0.5, query_padding), (key, key_padding), (value, key_padding)
    head_major = (
        jnp.pad(rearrange(x, "r n h d -> r h n d"), ((0, 0), (0, 0), (0, padding), (0, 0)))
        for x, padding in qkv
    )
    output = jax.vmap(kernel)(*head_major, segments)
    return rearrange(output[:, :, :query_count], "r h n d -> r n h d")
