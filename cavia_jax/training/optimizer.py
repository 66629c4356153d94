"""The optimisers, AdamW and Muon, and their learning-rate schedule."""

from collections import defaultdict
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PyTree

from cavia_jax.training.config import OptimizerConfig

MUON_UPDATE_RMS = 0.2  # about Adam's, so that one learning rate serves both


def make_learning_rate_schedule(config: OptimizerConfig, steps: int) -> optax.Schedule:
    """Returns a linear warmup, a constant rate, and an optional linear decay to 0 at `steps`."""

    def get_learning_rate(step: Any) -> Array:
        multiplier = jnp.minimum((step + 1) / max(config.warmup_steps, 1), 1)
        if config.decay_share:
            multiplier = jnp.minimum(multiplier, (steps - step) / (config.decay_share * steps))
        return config.learning_rate * multiplier

    return get_learning_rate


def make_optimizer(config: OptimizerConfig, steps: int) -> optax.GradientTransformation:
    """Returns the clipped AdamW or Muon of a run of `steps`. Only matrices get weight decay."""
    direction = optax.scale_by_adam(config.beta1, config.beta2)
    if config.name == "muon":
        direction = optax.partition({"muon": _scale_by_muon(), "adam": direction}, _get_muon_labels)
    return optax.chain(
        optax.clip_by_global_norm(config.clip_norm),
        direction,
        optax.add_decayed_weights(config.weight_decay, _get_matrix_mask),
        optax.scale_by_learning_rate(make_learning_rate_schedule(config, steps)),
    )


def get_last_learning_rate(config: OptimizerConfig, steps: int, state: Any) -> float:
    """Returns the rate of the last update in `state`. A skipped step does not advance it."""
    update_count = int(state[-1].count)  # of `scale_by_learning_rate`
    return float(make_learning_rate_schedule(config, steps)(max(update_count - 1, 0)))


def _get_matrix_mask(params: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: leaf.ndim > 1, params)


def _get_muon_labels(params: PyTree) -> PyTree:
    return jax.tree.map(lambda is_matrix: "muon" if is_matrix else "adam", _get_matrix_mask(params))


def _scale_by_muon() -> optax.GradientTransformation:
    """Returns Optax's Muon on stacks of same-shaped matrices: a few kernels instead of hundreds."""
    axes = optax.contrib.MuonDimensionNumbers(reduction_axis=1, output_axis=2)
    muon = optax.contrib.scale_by_muon(
        weight_dimension_numbers=lambda stacks: dict.fromkeys(stacks, axes)
    )

    def to_matrix(leaf: Array) -> tuple[str, Array]:
        """Returns the key of the stack that `leaf` belongs to, and `leaf` as a matrix."""
        matrix = leaf.reshape(len(leaf), -1)
        return "x".join(map(str, matrix.shape)), matrix

    def stack_by_shape(tree: PyTree) -> dict[str, Array]:
        groups = defaultdict(list)
        for shape, matrix in map(to_matrix, jax.tree.leaves(tree)):
            groups[shape].append(matrix)
        return {shape: jnp.stack(group) for shape, group in groups.items()}

    def update(updates: PyTree, state: Any, params: PyTree = None) -> tuple[PyTree, Any]:
        stacks, state = muon.update(stack_by_shape(updates), state)
        queues = {
            shape: iter(jnp.unstack(group * MUON_UPDATE_RMS * max(group.shape[1:]) ** 0.5))
            for shape, group in stacks.items()
        }

        def take_next(leaf: Array) -> Array:
            shape, _ = to_matrix(leaf)
            return next(queues[shape]).reshape(leaf.shape)

        return jax.tree.map(take_next, updates), state

    return optax.GradientTransformation(lambda params: muon.init(stack_by_shape(params)), update)
