"""Attention in plain JAX that materialises one block of scores at a time, for any back end."""

from functools import partial

import jax
import jax.numpy as jnp
from einops import rearrange
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float

from cavia_jax import runtime
from cavia_jax.models.kernels.matmul import sum_outer_products

Heads = Float[Array, "rows _tokens heads head_dim"]  # queries may be fewer than keys
KeyMask = Bool[Array, "rows keys"] | None
Head = tuple[Array, Array, Array, Array | None]  # one head's query, key, value and key mask
Residuals = tuple[Head, Array, Array]  # the inputs, the output, and each query's log-sum-exp

RESIDUAL_NAME = "attention"  # of the output and log-sum-exp, for remat policies to keep

# The number of scores in memory at once: a CPU's cache, or 512 MB of an accelerator.
MAX_CPU_SCORES = 2**20
MAX_ACCELERATOR_SCORES = 2**27

_dot = partial(jnp.dot, preferred_element_type=jnp.float32)


def blocked_attention(
    query: Heads, key: Heads, value: Heads, key_mask: KeyMask = None, max_scores: int | None = None
) -> Heads:
    """Computes attention with at most `max_scores` in memory; by default, the platform's limit.

    A block is several heads if the sequences are short, or else some of one head's queries.
    """
    rows, query_count, heads, _ = query.shape
    key_count = key.shape[1]
    if not max_scores:
        max_scores = MAX_CPU_SCORES if runtime.get_platform() == "cpu" else MAX_ACCELERATOR_SCORES
    attend = partial(_attend_head, _choose_block_size(query_count, max_scores // key_count))
    head_masks = None if key_mask is None else jnp.repeat(key_mask, heads, axis=0)
    inputs = (*(rearrange(x, "r n h d -> (r h) n d") for x in (query, key, value)), head_masks)
    heads_per_block = _choose_block_size(rows * heads, max_scores // (query_count * key_count))
    if heads_per_block == rows * heads:
        output = jax.vmap(attend)(inputs)
    else:
        batch_size = heads_per_block if heads_per_block > 1 else None
        output = jax.lax.map(attend, inputs, batch_size=batch_size)
    return rearrange(output, "(r h) n d -> r n h d", h=heads)


def _choose_block_size(count: int, max_size: int) -> int:
    """Returns a size near `max_size` that, if possible, divides `count` and so needs no padding."""
    max_size = max(1, min(max_size, count))
    divisors = (size for size in range(max_size, max_size // 2, -1) if count % size == 0)
    return next(divisors, max_size)


def _split_blocks(x: Array, block_size: int) -> Array:
    """Pads and reshapes `x` [tokens, width] to [blocks, block_size, width]."""
    return jnp.pad(x, [(0, -len(x) % block_size), (0, 0)]).reshape(-1, block_size, x.shape[1])


def _merge_blocks(blocks: Array, like: Array) -> Array:
    """Inverts `_split_blocks`, to the length and dtype of `like`."""
    return blocks.reshape(-1, blocks.shape[-1])[: len(like)].astype(like.dtype)


def _compute_logits(query: Array, key: Array, key_mask: Array | None) -> Array:
    logits = _dot(query, key.T) * query.shape[-1] ** -0.5
    return logits if key_mask is None else jnp.where(key_mask, logits, -jnp.inf)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend_head(block_size: int, head: Head) -> Array:
    return _attend_head_fwd(block_size, head)[0]


def _attend_head_fwd(block_size: int, head: Head) -> tuple[Array, Residuals]:
    query, key, value, key_mask = head

    def attend_block(query_block: Array) -> tuple[Array, Array]:
        logits = _compute_logits(query_block, key, key_mask)
        max_logit = logits.max(-1, keepdims=True)
        weights = jnp.exp(logits - max_logit)
        total = weights.sum(-1, keepdims=True)
        return _dot(weights.astype(value.dtype), value) / total, max_logit + jnp.log(total)

    output_blocks, logsumexp = jax.lax.map(attend_block, _split_blocks(query, block_size))
    output = checkpoint_name(_merge_blocks(output_blocks, value), RESIDUAL_NAME)
    logsumexp = checkpoint_name(logsumexp, RESIDUAL_NAME)
    return output, (head, output, logsumexp)


def _attend_head_bwd(block_size: int, residuals: Residuals, output_grad: Array) -> tuple[Head]:
    """Computes FlashAttention's gradient: five matmuls, where autodiff with remat takes six."""
    (query, key, value, key_mask), output, logsumexp = residuals
    delta = (output_grad.astype(jnp.float32) * output).sum(-1, keepdims=True)

    def accumulate_block(
        transposed_grads: tuple[Array, Array], block: tuple[Array, ...]
    ) -> tuple[tuple[Array, Array], Array]:
        key_grad, value_grad = transposed_grads
        query_block, grad_block, delta_block, logsumexp_block = block
        weights = jnp.exp(_compute_logits(query_block, key, key_mask) - logsumexp_block)
        score_grad = weights * (_dot(grad_block, value.T) - delta_block) * query.shape[-1] ** -0.5
        weights = weights.astype(value.dtype)
        score_grad = score_grad.astype(key.dtype)
        key_grad += sum_outer_products(query_block, score_grad)
        value_grad += sum_outer_products(grad_block, weights)
        return (key_grad, value_grad), _dot(score_grad, key)

    zeros = jnp.zeros(key.shape[::-1], jnp.float32)
    blocks = (*(_split_blocks(x, block_size) for x in (query, output_grad, delta)), logsumexp)
    (key_grad, value_grad), query_grad = jax.lax.scan(accumulate_block, (zeros, zeros), blocks)
    query_grad = _merge_blocks(query_grad, query)
    key_grad = _merge_blocks(key_grad.T, key)
    value_grad = _merge_blocks(value_grad.T, value)
    return ((query_grad, key_grad, value_grad, None),)


_attend_head.defvjp(_attend_head_fwd, _attend_head_bwd)
