"""Resolves a request's sampler, steps and guidance against the model's defaults."""

from dataclasses import dataclass
from typing import Any, Protocol

from cavia_jax.diffusion.sampling import (
    LATENT_SAMPLERS,
    MAX_STEPS,
    SAMPLERS,
    Sampler,
    Schedule,
    StudentSampler,
)
from cavia_jax.errors import CaviaError, check_integer, check_non_negative, check_pair


class SamplingDefaults(Protocol):
    """The fields of `VideoSettings` that say how a model samples."""

    @property
    def sampler(self) -> str: ...
    @property
    def steps(self) -> int: ...
    @property
    def guidance(self) -> tuple[float, float]: ...
    @property
    def noise_range(self) -> tuple[float, float]: ...
    @property
    def student_sigmas(self) -> tuple[float, ...]: ...


class SampledModel(Protocol):
    """The fields of `ModelConfig` that decide its sampling."""

    @property
    def settings(self) -> SamplingDefaults: ...
    @property
    def autoencoder(self) -> object | None: ...


@dataclass(frozen=True, eq=False)
class SamplingPlan:
    """The steps that one generation runs."""

    schedule: Schedule
    guidance: tuple[float, float]  # the scale at the first and the last frame
    guidance_mask: tuple[bool, ...]  # whether each step makes a second, unconditional pass
    record: dict[str, Any]  # the plan's keys in run.json
    description: str = ""  # one sentence, for a model card
    is_distilled: bool = False  # if so, the model accepts no other plan

    @property
    def steps(self) -> int:
        return len(self.guidance_mask)

    @property
    def pass_count(self) -> int:
        """The number of network evaluations for one sample."""
        return self.steps + sum(self.guidance_mask)


def resolve_sampling(
    config: SampledModel,
    sampler: str | Sampler | None = None,
    steps: int | None = None,
    guidance: float | tuple[float, float] | None = None,
) -> SamplingPlan:
    """Returns the plan for a request. An argument that is None takes the model's default.

    Args:
        config: the model's config.
        sampler: a key of `SAMPLERS`, or a `Sampler`.
        steps: the number of steps.
        guidance: the scale at the first and the last frame, or one scale for all frames.

    Raises:
        CaviaError: if a value is invalid, or differs from what a distilled model was trained for.
    """
    defaults, samplers = config.settings, LATENT_SAMPLERS if config.autoencoder else SAMPLERS
    scales = check_pair("guidance", defaults.guidance if guidance is None else guidance)
    first, last = (check_non_negative("guidance", scale) for scale in scales)

    sampler = defaults.sampler if sampler is None else sampler
    solver = _get_solver(sampler, samplers)
    if steps is None:  # `defaults.steps` is the count for the model's own sampler
        step_ratio = solver.step_share / _get_solver(defaults.sampler, samplers).step_share
        steps = max(round(defaults.steps * step_ratio), min(defaults.steps, 2))  # one step blurs
    steps = check_integer("steps", steps, 1, MAX_STEPS)

    name = sampler if isinstance(sampler, str) else repr(sampler)
    record = {"sampler": name, "steps": steps, "guidance": [first, last]}
    description = f"The `{name}` sampler, {steps} steps, guidance {first:g} to {last:g}"
    if student_sigmas := defaults.student_sigmas:
        if (solver, steps, (first, last)) != (Sampler(), len(student_sigmas), defaults.guidance):
            raise CaviaError(
                f"This model is a student, distilled for {len(student_sigmas)} steps with its "
                "guidance built in. Leave the sampler, steps and guidance at their defaults."
            )
        solver = StudentSampler(levels=student_sigmas, guided_sigmas=(0, 0))
        record["student_sigmas"] = list(student_sigmas)
        description = (
            f"A distilled student: only Euler steps at σ = {list(student_sigmas)}, "
            f"with guidance {first:g} to {last:g} built in"
        )

    schedule = solver.make_schedule(steps, defaults.noise_range)
    guidance_mask = [False] * steps
    if (first, last) != (1, 1):
        guidance_mask = solver.get_guidance_mask(steps, defaults.noise_range)
    return SamplingPlan(
        schedule, (first, last), tuple(guidance_mask), record, description, bool(student_sigmas)
    )


def _get_solver(sampler: str | Sampler, samplers: dict[str, Sampler]) -> Sampler:
    """Returns `sampler`, or the entry of `samplers` that it names."""
    solver = samplers.get(sampler) if isinstance(sampler, str) else sampler
    if not isinstance(solver, Sampler):
        raise CaviaError(f"sampler must be {' or '.join(SAMPLERS)}, not {sampler!r}.")
    return solver
