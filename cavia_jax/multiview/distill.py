"""The third stage: trains a copy of a model to produce its guided samples in a few passes."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from cavia_jax import sharding
from cavia_jax.data.clip import Batch
from cavia_jax.diffusion.distillation import ProgressiveDistillation
from cavia_jax.diffusion.sampling_plan import resolve_sampling
from cavia_jax.errors import CaviaError
from cavia_jax.models.codec import Params
from cavia_jax.models.config import ModelConfig
from cavia_jax.multiview.conditioning import conditional_denoiser, make_guided_denoiser
from cavia_jax.multiview.config import CAVIA, MultiViewRunConfig, NoiseConfig, get_overrides
from cavia_jax.multiview.experiment import MultiView
from cavia_jax.multiview.objective import NoisedClips
from cavia_jax.training.config import check_range
from cavia_jax.training.step import Metrics
from cavia_jax.weights.folder import Folder, ModelFolder


@dataclass(frozen=True)
class StudentConfig:
    """The keys under `config.student`."""

    sigmas: tuple[float, ...] = (40.0, 8.0, 2.0, 0.5)  # the student makes one pass at each
    teacher_steps: int = 4  # that each student pass learns to replace
    guidance: float | tuple[float, float] | None = None  # if None, the teacher's default

    def __post_init__(self) -> None:
        check_range(self, "student.", "sigmas", 0.001, 10_000)
        check_range(self, "student.", "teacher_steps", 1, 100)
        if not self.sigmas or np.any(np.diff(self.sigmas) >= 0):
            raise CaviaError(
                "config.student.sigmas must be one or more strictly decreasing noise levels, "
                f"not {self.sigmas}."
            )
        if self.guidance is not None:
            check_range(self, "student.", "guidance", 0, 100)


@dataclass(frozen=True)
class DistillConfig(MultiViewRunConfig):
    """The settings of a distillation run."""

    student: StudentConfig = StudentConfig()
    noise: NoiseConfig = NoiseConfig(image_dropout=0.0)  # the student is never guided

    def __post_init__(self) -> None:
        super().__post_init__()
        conflicts = get_overrides(self.sampling).keys() - {"frames", "cond_aug", "longer_side"}
        if conflicts:
            raise CaviaError(f"config.student decides how a student samples, not {min(conflicts)}.")

    def model(self, start: ModelConfig | None) -> ModelConfig:
        """Returns the student's config: that of the teacher `start`, with fixed sampling."""
        assert start
        model_config = super().model(start)
        sigmas = tuple(map(float, self.student.sigmas))
        max_sigma = start.settings.noise_range[0]
        if sigmas[0] > max_sigma:
            raise CaviaError(f"config.student.sigmas must not exceed the teacher's {max_sigma:g}.")
        teacher_plan = resolve_sampling(
            start, steps=start.settings.steps, guidance=self.student.guidance
        )
        if len(sigmas) >= teacher_plan.pass_count:
            raise CaviaError(
                f"{self.init_from} samples in {teacher_plan.pass_count} passes, so a student of "
                f"{len(sigmas)} would save none."
            )
        settings = replace(
            model_config.settings,
            student_sigmas=sigmas,
            guidance=teacher_plan.guidance,
            sampler="default",
            steps=len(sigmas),
        )
        return replace(model_config, settings=settings, unit=start.unit)


class Distill(MultiView):
    """Distils the model that `init_from` names, which also gives the student's initial weights."""

    config_type = DistillConfig
    config: DistillConfig

    @classmethod
    def open(cls, config: MultiViewRunConfig) -> Self:
        if not config.init_from:
            raise CaviaError("Distillation needs a teacher: name it in config.init_from.")
        experiment = super().open(config)
        teacher_config = experiment.teachers()["teacher"].config
        if experiment.model.config.switches != teacher_config.switches:
            raise CaviaError("The teacher must follow cameras, and its student keep its switches.")
        return experiment

    def teachers(self) -> dict[str, Folder]:
        # `cavia plan` may run before the teacher exists, and then assumes the paper's model.
        placeholder = ModelFolder(Path(), ModelConfig(switches=CAVIA), {}, [])
        return {"teacher": self.pretrained_model or placeholder}

    def prepare(self, frozen: Params, batch: Batch, keys: Array) -> NoisedClips:
        """Prepares `batch` as usual, with each σ drawn from the student's noise levels."""
        student_sigmas = jnp.array(self.config.student.sigmas)
        sigma_keys, keys = jax.vmap(jax.random.split, out_axes=1)(keys)
        sigma = jax.vmap(lambda key: jax.random.choice(key, student_sigmas))(sigma_keys)
        return super().prepare(frozen, batch, keys)._replace(sigma=sigma)

    def loss(self, weights: Params, example: NoisedClips) -> tuple[Array, Metrics]:
        weights = sharding.gather(weights, self.dtype)
        conditions = example.conditions
        stored_teacher = self.teachers()["teacher"]
        teacher = stored_teacher.model_class(stored_teacher.config, self.dtype)
        first, last = self.model.config.settings.guidance
        frame_count = example.noise.shape[2]
        scales = None if first == last == 1 else jnp.linspace(first, last, frame_count)
        distillation = ProgressiveDistillation(
            student_sigmas=tuple(map(float, self.config.student.sigmas)),
            teacher_steps=self.config.student.teacher_steps,
            teacher_max_sigma=teacher.config.settings.noise_range[0],
            parameterization=self.model.get_parameterization(conditions),
        )
        losses = distillation.compute_losses(
            conditional_denoiser(self.model, weights, conditions),
            make_guided_denoiser(teacher, weights["teacher"], conditions, scales),
            example.latents,
            example.noise,
            example.sigma,
        )
        return losses.mean(), {}
