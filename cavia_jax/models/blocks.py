"""Calls the blocks of a network so that identical ones are traced and lowered only once."""

from typing import Any

import flax.linen as nn
import jax

from cavia_jax.models.config import Remat
from cavia_jax.models.kernels.blocked_attention import RESIDUAL_NAME

_is_named_residual = jax.checkpoint_policies.save_only_these_names(RESIDUAL_NAME)


def _is_attention_output(primitive: Any, *inputs: Any, **params: Any) -> bool:
    """Returns whether `primitive` gives a kernel's residuals. JAX leaves cuDNN's unnamed."""
    is_cudnn = primitive.name.startswith("dot_product_attention_fwd")
    return is_cudnn or bool(_is_named_residual(primitive, *inputs, **params))


_POLICIES: dict[Remat, Any] = {
    "attention": _is_attention_output,
    "matmuls": jax.checkpoint_policies.save_from_both_policies(
        _is_attention_output, jax.checkpoint_policies.dots_saveable
    ),
}


def get_remat_policy(remat: Remat) -> Any:
    """Returns the `policy` of `jax.checkpoint` for `remat`. None recomputes everything."""
    return _POLICIES.get(remat)


class BlockCaller:
    """Applies the blocks of `parent` under `jax.jit`, rematerialised as `remat` says.

    Create one in each call of `parent`: its cached traces depend on that call's context.
    """

    def __init__(self, parent: nn.Module, remat: Remat = False) -> None:
        def apply(block: nn.Module, params: Any, *inputs: Any) -> Any:
            """Runs `block` on `inputs` with the weights `params`."""
            return block.apply({"params": params}, *inputs)

        def init_with_zeros(block: nn.Module, *inputs: Any) -> Any:
            """Returns the output of `block` on `inputs`, and its weights, which are all zero."""
            return block.init_with_output({}, *inputs)

        if remat:
            apply = jax.checkpoint(apply, policy=get_remat_policy(remat), static_argnums=0)
        self._parent = parent
        self._apply = jax.jit(apply, static_argnums=0)
        self._init_with_zeros = jax.jit(init_with_zeros, static_argnums=0)

    def __call__(self, name: str, block: nn.Module, *inputs: Any) -> Any:
        """Applies `block`, which has `parent=None`, to `inputs` with the weights under `name`."""
        parent = self._parent
        if not parent.is_initializing():
            return self._apply(block, parent.get_variable("params", name), *inputs)
        if parent.has_rng("params"):
            return block.clone(parent=parent, name=name)(*inputs)
        output, variables = self._init_with_zeros(block, *inputs)
        parent.put_variable("params", name, variables["params"])
        return output
