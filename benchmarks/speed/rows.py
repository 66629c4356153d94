"""The benchmark's rows, each a task, a runner and a shape, and the inputs that all runners get."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np

from cavia_jax.cameras.resolve import resolve_cameras
from cavia_jax.models.config import (
    AutoencoderConfig,
    ClipConfig,
    ModelConfig,
    UNetConfig,
)
from cavia_jax.models.unet import Conditions
from cavia_jax.multiview.distill import StudentConfig

TRAINING_TASKS = ("train", "step", "step_no_remat")
SAMPLING_TASKS = ("generate", "student")
TASKS = ("denoise", *TRAINING_TASKS, *SAMPLING_TASKS, "decode", "encode")
RUNNERS = ("ours", "eager", "compiled", "graphed")
MODELS = {
    "svd": ModelConfig(),
    # SVD's depth at a fifth of its width, which two CPU cores can time.
    "narrow": ModelConfig(
        unet=UNetConfig(widths=(64, 128, 256, 256), heads=(1, 2, 4, 4)),
        autoencoder=AutoencoderConfig(widths=(32, 64, 128, 128)),
        clip=ClipConfig(width=256, mlp_width=1024, layers=4, heads=4),
    ),
    # For testing the benchmark itself.
    "tiny": ModelConfig(
        unet=UNetConfig((32,), (1,), (False,), layers_per_block=1, id_features=8),
        autoencoder=AutoencoderConfig(widths=(32, 32), layers_per_block=1),
        clip=ClipConfig(32, 32, layers=1, heads=1, image_size=8, patch_size=4, projection_width=8),
    ),
}
BATCH_SIZE = 2  # which is also one guided sample
FRAMES = 14
STEPS = 25
CHECKED_STEPS = 2  # outputs are compared after fewer steps, because float32 is slow
STUDENT_SIGMAS = StudentConfig.sigmas
CAMERA_PATHS = ["orbit-left", "orbit-right", "dolly-in", "truck-left"]


@dataclass(frozen=True)
class Row:
    """One measurement, named like "denoise-ours-2x256x256"."""

    task: str
    runner: str
    views: int
    height: int
    width: int

    @classmethod
    def parse(cls, name: str) -> "Row":
        task, runner, shape = name.split("-")
        return cls(task, runner, *map(int, shape.split("x")))

    @property
    def name(self) -> str:
        return f"{self.task}-{self.runner}-{self.views}x{self.height}x{self.width}"

    @property
    def reference(self) -> "Row":
        """The peer in float32, which every other row's output is compared with."""
        task = "step" if self.task == "step_no_remat" else self.task  # the gradient is the same
        return dataclasses.replace(self, task=task, runner="float32")

    @property
    def batch_size(self) -> int:
        return 1 if self.task == "student" else BATCH_SIZE  # a student is not guided

    @property
    def size(self) -> tuple[int, int]:
        return self.height, self.width

    def get_path(self, workdir: Path, extension: str) -> Path:
        """Returns the path of this row's result ("json") or reference output ("npy")."""
        return workdir / f"{self.name}.{extension}"


@dataclass(frozen=True)
class LoadedTask:
    """A compiled task whose weights are on the device."""

    output: np.ndarray  # of its first run
    run: Callable[[], Any]  # may return before the device is done


TaskLoader = Callable[[], LoadedTask]


class Inputs:
    """The seeded random inputs of every task, in the shape of one row."""

    def __init__(self, row: Row, config: ModelConfig) -> None:
        assert config.clip
        rng = np.random.default_rng(0)
        shape = (BATCH_SIZE, row.views, FRAMES, *config.get_latent_shape(row.size))

        def sample_normal(*shape: int) -> Any:
            return rng.standard_normal(shape, np.float32)

        self.ray_kernel = 0.05 * sample_normal(config.unet.widths[0], 3, 3, 6)
        self.latents = sample_normal(*shape)
        self.noise = sample_normal(*shape)
        self.sigma: Any = np.array([3, 20], np.float32)
        self.conditions = Conditions(
            image=sample_normal(BATCH_SIZE, *shape[3:]),
            context=sample_normal(BATCH_SIZE, config.clip.projection_width),
            ids=cast(Any, np.array([[6, 127, 0.02]] * BATCH_SIZE, np.float32)),
            rays=sample_normal(*shape[:-1], 6),
            poses=sample_normal(*shape[:3], 12),
        )
        self.pixels = np.tanh(sample_normal(row.views * FRAMES, *row.size, 3))
        self.image = rng.integers(256, size=(*row.size, 3), dtype=np.uint8)
        views = resolve_cameras(CAMERA_PATHS[: row.views], FRAMES, row.size)
        self.batch: Any = {
            "frames": rng.integers(256, size=(*shape[:3], *row.size, 3), dtype=np.uint8),
            "camera_to_world": np.array(
                [[x.camera_to_world for x in views]] * BATCH_SIZE, np.float32
            ),
            "intrinsics": np.array([[x.intrinsics for x in views]] * BATCH_SIZE, np.float32),
        }
