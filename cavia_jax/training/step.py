"""The training state, and the step that updates it."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from cavia_jax import runtime, sharding
from cavia_jax.data.clip import Batch
from cavia_jax.models.codec import Params
from cavia_jax.weights import lora

Metrics = dict[str, Array]


class Loss(Protocol):
    """The part of an experiment that `TrainStep` calls."""

    def prepare(self, frozen: Params, batch: Batch, keys: Array) -> Any:
        """Runs the part of a step that needs no gradient. `keys` has one PRNG key per sample."""

    def loss(self, weights: Params, example: Any) -> tuple[Array, Metrics]:
        """Returns the mean loss of the `example` from `prepare`, and other metrics to log."""


class TrainState(NamedTuple):
    """What a checkpoint stores."""

    step: Array
    params: Params  # float32, and only those that train
    optimizer: optax.OptState
    ema: Params | None

    @property
    def eval_params(self) -> Params:
        """The weights to sample with."""
        return self.params if self.ema is None else self.ema


def count_samples(batch: Batch) -> int:
    return jax.tree.leaves(batch)[0].shape[0]


@dataclass(frozen=True)
class TrainStep:
    """The pure functions that initialise and update a `TrainState`.

    Args:
        experiment: provides the loss.
        optimizer: turns gradients into updates.
        ema_decay: of the weights' moving average; 0 keeps none.
        accumulation: the number of microbatches that a batch is split into.
    """

    experiment: Loss
    optimizer: optax.GradientTransformation
    ema_decay: float
    accumulation: int = 1

    def init(self, params: Params) -> TrainState:
        """Returns the state at step 0 for the trainable `params`."""
        ema = jax.tree.map(jnp.copy, params) if self.ema_decay else None
        return TrainState(jnp.zeros((), jnp.int32), params, self.optimizer.init(params), ema)

    def step(
        self, state: TrainState, frozen: Params, batch: Batch, key: Array
    ) -> tuple[TrainState, Metrics]:
        """Trains on `batch`. Random draws depend on `key`, the step and each sample's index."""
        key = jax.random.fold_in(key, state.step)
        metrics, grads = self.compute_batch_gradients(state.params, frozen, batch, key)
        return self._apply_gradients(state, metrics, grads)

    def compute_batch_gradients(
        self, params: Params, frozen: Params, batch: Batch, key: Array
    ) -> tuple[Metrics, Params]:
        """Returns the metrics and the gradients of `params`, averaged over the microbatches."""
        keys = jax.random.split(key, count_samples(batch))
        if self.accumulation == 1:
            example = self.experiment.prepare(frozen, batch, keys)
            return self.compute_gradients(params, example, frozen)

        def accumulate(total: Params, inputs: tuple[Batch, Array]) -> tuple[Params, Metrics]:
            microbatch, sample_keys = inputs
            microbatch = sharding.constrain_batch(microbatch)
            example = self.experiment.prepare(frozen, microbatch, sample_keys)
            metrics, grads = self.compute_gradients(params, example, frozen)
            return optax.tree.add_scale(total, 1 / self.accumulation, grads), metrics

        # Microbatches take the samples round-robin, so that each sample stays on its device.
        microbatches = jax.tree.map(
            lambda x: x.reshape(-1, self.accumulation, *x.shape[1:]).swapaxes(0, 1), (batch, keys)
        )
        grads, metrics = jax.lax.scan(accumulate, optax.tree.zeros_like(params), microbatches)
        return jax.tree.map(jnp.mean, metrics), grads

    def update_from_example(
        self, state: TrainState, example: Any, frozen: Params | None = None
    ) -> tuple[TrainState, Metrics]:
        """Trains on an `example` from `prepare`. LoRA and teachers need the `frozen` weights."""
        metrics, grads = self.compute_gradients(state.params, example, frozen or {})
        return self._apply_gradients(state, metrics, grads)

    def compute_gradients(
        self, params: Params, example: Any, frozen: Params
    ) -> tuple[Metrics, Params]:
        """Returns the metrics of `example`, with its "loss", and the gradients of `params`."""

        def compute_loss(trainable: Params) -> tuple[Array, Metrics]:
            return self.experiment.loss(lora.merge_params(trainable, frozen), example)

        (loss, metrics), grads = jax.value_and_grad(compute_loss, has_aux=True)(params)
        return {"loss": loss, **metrics}, grads

    def _apply_gradients(
        self, state: TrainState, metrics: Metrics, grads: Params
    ) -> tuple[TrainState, Metrics]:
        """Updates `state`. If the loss or `grads` are not finite, only its step advances."""
        grad_norm = optax.tree.norm(grads)
        updates, optimizer_state = self.optimizer.update(grads, state.optimizer, state.params)
        params = optax.apply_updates(state.params, updates)
        ema = state.ema
        if ema is not None:
            # A short run's average must not be mostly the initial weights.
            decay = jnp.minimum(self.ema_decay, state.step / (state.step + 10))
            ema = optax.incremental_update(params, ema, 1 - decay)

        is_finite = jnp.isfinite(metrics["loss"]) & jnp.isfinite(grad_norm)
        previous = state.params, state.optimizer, state.ema
        selected = optax.tree.where(is_finite, (params, optimizer_state, ema), previous)
        metrics = metrics | {"grad_norm": grad_norm, "skipped": ~is_finite}
        return TrainState(state.step + 1, *selected), metrics

    def make_jitted_step(self, state: TrainState, mesh: sharding.AnyMesh) -> Any:
        """Returns `step` under `jax.jit`, with `state` donated and its sharding on `mesh` kept."""
        return jax.jit(
            self.step,
            donate_argnums=0,
            out_shardings=(sharding.get_weight_shardings(state, mesh), None),
            compiler_options=runtime.get_compiler_options(),
        )
