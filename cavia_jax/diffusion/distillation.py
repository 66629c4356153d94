"""Progressive distillation (Salimans and Ho 2022) in one round, on a student's few noise levels."""

import itertools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from cavia_jax.diffusion.parameterization import (
    NO_SKIP_SIGMA_FLOOR,
    Denoiser,
    Parameterization,
    append_dims,
    compute_weighted_mse,
)
from cavia_jax.diffusion.sampling import (
    SamplerState,
    Schedule,
    get_uniform_change_sigmas,
    run_sampler_steps,
)


@dataclass(frozen=True)
class ProgressiveDistillation:
    """Trains each Euler step of the student to end where several teacher steps end."""

    student_sigmas: tuple[float, ...]
    teacher_steps: int  # for each student step
    teacher_max_sigma: float  # at which the teacher's own sampling starts
    parameterization: Parameterization  # gives the initial sample of the first step

    def make_teacher_schedules(self) -> Schedule:
        """Returns the teacher's schedule within each student step, stacked on the first axis."""
        boundaries = [self.teacher_max_sigma, *self.student_sigmas[1:], 0]
        schedules = []
        for highest, lowest in itertools.pairwise(boundaries):
            sigmas = get_uniform_change_sigmas(self.teacher_steps, highest, lowest)
            schedules.append(Schedule.from_uniform_change_sigmas(sigmas))
        return Schedule(*np.stack(schedules, axis=1, dtype=np.float32))

    def compute_losses(
        self,
        student: Denoiser,
        teacher: Denoiser,
        clean: Float[Array, "batch *shape"],
        noise: Float[Array, "batch *shape"],
        sigma: Float[Array, " batch"],
    ) -> Float[Array, " batch"]:
        """Returns each sample's loss, in the student step whose σ is nearest to its `sigma`."""
        boundaries = jnp.array([*self.student_sigmas, 0])
        step_index = jnp.abs(jnp.log(sigma[:, None] / boundaries[:-1])).argmin(1)
        schedule = jax.tree.map(
            lambda table: jnp.asarray(table)[step_index], self.make_teacher_schedules()
        )

        def add_noise(sigma: Array) -> Array:
            # The first step sees no data: it starts from the initial sample, as sampling does.
            sigma = append_dims(sigma, clean)
            initial_sample = self.parameterization.make_initial_sample(noise, sigma)
            is_first_step = append_dims(step_index == 0, clean)
            return jnp.where(is_first_step, initial_sample, clean + sigma * noise)

        teacher_state = SamplerState.from_sample(add_noise(schedule.sigmas[:, 0]))
        teacher_state = run_sampler_steps(teacher, teacher_state, schedule, 0, self.teacher_steps)

        # The target is the denoised sample for which one Euler step reaches the teacher's result.
        student_sigma = boundaries[step_index]
        noisy = add_noise(student_sigma)
        sigma_ratio = append_dims(boundaries[step_index + 1] / student_sigma, clean)
        target = (teacher_state.sample - sigma_ratio * noisy) / (1 - sigma_ratio)
        error = student(noisy, student_sigma) - jax.lax.stop_gradient(target)
        return compute_weighted_mse(error, student_sigma, NO_SKIP_SIGMA_FLOOR)
