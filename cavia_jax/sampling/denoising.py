"""The host-side loop over a sampling plan's steps, and what it reports to callers."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NoReturn

import jax
import numpy as np
from jaxtyping import Array

from cavia_jax import process
from cavia_jax.diffusion.sampling import SamplerState
from cavia_jax.diffusion.sampling_plan import SamplingPlan
from cavia_jax.errors import Cancelled


@dataclass(frozen=True)
class Step:
    """The argument of a pipeline's `callback`, after each sampling step.

    Attributes:
        done: the number of completed steps.
        total: the number of steps in the generation.
        estimate: the current estimate of the final latents, [V, F, h, w, c].
        frames: a function that decodes `estimate` to uint8 [V, F, H, W, 3].
    """

    done: int
    total: int
    estimate: Array
    frames: Callable[[], np.ndarray] = field(repr=False)

    def cancel(self) -> NoReturn:
        """Stops the generation by raising `Cancelled`."""
        raise Cancelled(f"Cancelled after {self.done} of {self.total} steps.")


StepCallback = Callable[[Step], object]
ProgressCallback = Callable[[int, int], None]  # (completed steps, total steps)
DenoisedCallback = Callable[[int, Array], None]  # (completed steps, the denoised batch)

# A compiled program: (state, whether to guide, first step, step after the last) -> new state.
StepRunner = Callable[[SamplerState, bool, int, int], SamplerState]


@process.disable_malloc_trim()
def run_denoising_loop(
    run_steps: StepRunner,
    initial_sample: Array,
    plan: SamplingPlan,
    progress: ProgressCallback | None = None,
    on_denoised: DenoisedCallback | None = None,
) -> Array:
    """Runs every step of `plan` from `initial_sample`, and returns the final sample."""
    if progress or on_denoised:
        # Call the same program once per step. A callback inside it would defeat the cache.
        segments = [(is_guided, 1) for is_guided in plan.guidance_mask]
    else:
        groups = itertools.groupby(plan.guidance_mask)
        segments = [(is_guided, len(list(group))) for is_guided, group in groups]

    state = SamplerState.from_sample(initial_sample)
    completed_steps = 0
    for is_guided, step_count in segments:
        previous_state = state
        state = run_steps(state, is_guided, completed_steps, completed_steps + step_count)
        if progress:
            jax.block_until_ready(previous_state)  # one step behind, so the device is never idle
            progress(completed_steps, plan.steps)
        completed_steps += step_count
        if on_denoised:
            on_denoised(completed_steps, state.denoised)
    if progress:
        jax.block_until_ready(state)
        progress(plan.steps, plan.steps)
    return state.sample
