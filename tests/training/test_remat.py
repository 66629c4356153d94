import re

import jax
import jax.numpy as jnp
import pytest

from cavia_jax.models.blocks import get_remat_policy
from cavia_jax.models.kernels.attention import splash_attention
from cavia_jax.models.kernels.blocked_attention import blocked_attention
from cavia_jax.multiview.experiment import MultiView
from cavia_jax.training import costs, hardware, plan, remat
from cavia_jax.training.config import read_config
from tests.training import tiny

ESTIMATES = {False: 40, "matmuls": 30, "attention": 20, True: 10}


def list_candidates(limit, value="auto"):
    experiment = MultiView(tiny.make_config(remat=value))
    return remat.list_candidates(experiment, limit, lambda x: ESTIMATES[x.model.remat])


@pytest.mark.parametrize(
    ("limit", "expected"),
    [(40, False), (35, "matmuls"), (20, "attention"), (5, True), (None, True)],
)
def test_auto_takes_least_recomputation_that_fits(limit, expected):
    assert list_candidates(limit)[0].model.remat == expected


def test_explicit_policy_is_kept():
    assert [candidate.model.remat for candidate in list_candidates(5, False)] == [False]


def test_next_policy_is_taken_if_compiled_step_does_not_fit():
    def compile_step(experiment):
        if experiment.model.remat is False:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: out of memory in hbm")
        return experiment.model.remat

    step = remat.compile_first_fitting(list_candidates(99), compile_step, lambda x: x != "matmuls")
    assert step == "attention"


@pytest.mark.parametrize(("value", "forward_count"), [(True, 2), ("attention", 1), ("matmuls", 1)])
def test_middle_policies_do_not_recompute_attention(value, forward_count):
    def trace_gradient(kernel):
        block = jax.checkpoint(lambda x: kernel(x, x, x) ** 2, policy=get_remat_policy(value))
        heads = jax.ShapeDtypeStruct((1, 128, 1, 64), jnp.bfloat16)
        return jax.jit(jax.value_and_grad(lambda x: block(x).sum())).trace(heads)

    flops = costs.count_flops(trace_gradient(blocked_attention).jaxpr)
    assert flops == (5 + 2 * forward_count) * 2 * 128 * 128 * 64
    with costs.use_abstract_tpu():
        text = trace_gradient(splash_attention).lower(lowering_platforms=("tpu",)).as_text()
    assert re.findall('kernel_name = "splash_mha_([a-z]+)', text) == ["fwd"] * forward_count + [
        "dkv"
    ]


@pytest.mark.slow
def test_default_step_on_v5p_recomputes_nothing():
    assert (
        plan.make_plan(read_config("re10k"), *hardware.parse_hardware_name("v5p-128"), 1, 0.3).remat
        is False
    )
