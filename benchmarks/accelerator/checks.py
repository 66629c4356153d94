"""Runs one check in this process: python -m benchmarks.accelerator.checks WORKDIR NAME

A check returns a summary, or exits with the reason that it failed. Most run the same workload
here, in the default dtype, and in a second process on the CPU, in float32.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks.reconstruction import render_ground_truth
from benchmarks.speed.measure import compute_relative_error
from benchmarks.speed.ours import make_random_params
from benchmarks.speed.processes import lock_device
from benchmarks.speed.rows import MODELS
from cavia_jax import CaviaError, Interpolator, Pipeline, runtime, sharding
from cavia_jax.cameras.presets import preset
from cavia_jax.cameras.warp import warp
from cavia_jax.evaluation.videos import Videos
from cavia_jax.io.outputs import write_text_atomically
from cavia_jax.models.config import AutoencoderConfig, ModelConfig, Switches, UNetConfig
from cavia_jax.models.kernels import attention
from cavia_jax.models.model import Model
from cavia_jax.multiview.config import CAVIA, MultiViewRunConfig
from cavia_jax.multiview.experiment import MultiView
from cavia_jax.process import configure_process
from cavia_jax.reconstruction.run import SplatSettings, reconstruct
from cavia_jax.training import checkpoints, preflight
from cavia_jax.training.config import read_config
from cavia_jax.training.hardware import GIB
from cavia_jax.training.loop import train
from cavia_jax.weights.folder import ModelFolder, named_tensors, with_dtype, write_model

# Relative, in the L2 norm. bfloat16 gives a few per cent at most, and wrong arithmetic about 1.
TOLERANCE = 0.05
CAMERA_PATHS = ["orbit-left", "dolly-in"]


def render_videos(frame_count: int) -> Videos:
    """Ray-traces a static synthetic scene at 64×64 along each of `CAMERA_PATHS`."""
    cameras = [preset(name, frame_count) for name in CAMERA_PATHS]
    with jax.default_device(jax.devices("cpu")[0]):  # so that both processes get the same pixels
        frames = np.stack([render_ground_truth(0, view, (64, 64)) for view in cameras])
    return Videos(frames, cameras)


def make_photo() -> tuple[np.ndarray, np.ndarray]:
    """Returns a uint8 image, and a depth map of a sloping floor with a square in front of it."""
    depth = np.tile(np.linspace(4, 2, 64, dtype=np.float32)[:, None], 64)
    depth[20:44, 20:44] = 1.5
    return render_videos(2).frames[0, 0], depth


def get_generated_frames(frames: np.ndarray) -> np.ndarray:
    """Returns uint8 `frames` [V, F, H, W, 3] in [-1, 1], without the first and the last."""
    return frames[:, 1:-1] / 127.5 - 1


def run_warp() -> np.ndarray:
    image, depth = make_photo()
    path = preset("orbit-left", 4).relative()
    arrays = image / 127.5 - 1, depth, path.intrinsics[0], path.camera_to_world, path.intrinsics
    warped = jax.jit(warp)(*(np.float32(array) for array in arrays))
    return np.concatenate([np.ravel(array) for array in jax.tree.leaves(warped)], dtype=np.float32)


def run_photo_model() -> np.ndarray:
    image, depth = make_photo()
    return get_generated_frames(Pipeline.load("photo")(image, CAMERA_PATHS, depth=depth).frames)


def run_fast_sampler() -> np.ndarray:
    result = Pipeline.load("demo")(make_photo()[0], CAMERA_PATHS, sampler="fast")
    return get_generated_frames(result.frames)


def run_keyframe_model() -> np.ndarray:
    photos = list(render_videos(8).frames[0, [0, 2]])
    return get_generated_frames(Interpolator.load("demo")(photos, steps=10).frames)


def run_imported_model(switches: Switches) -> np.ndarray:
    """Samples a small random model with the conditioning of CameraCtrl or MotionCtrl."""
    config = ModelConfig(
        UNetConfig((64, 128), (1, 2), (True, False), layers_per_block=1, id_features=8),
        switches,
        autoencoder=AutoencoderConfig((32, 32), layers_per_block=2),
        clip=MODELS["tiny"].clip,
        max_frames=14,
    )
    model = Model(config, runtime.compute_dtype())
    params = make_random_params(with_dtype(Model.get_param_shapes(config), model.dtype))
    result = Pipeline(model, params)(make_photo()[0], CAMERA_PATHS, size=(32, 32), steps=3)
    return get_generated_frames(result.frames)


def run_training(config_name: str, **overrides: Any) -> np.ndarray:
    """Trains for two steps. Returns their losses and gradient norms."""
    overrides |= {"steps": 2, "log_every": 1, "validation.every": 0, "validation.videos_every": 0}
    with tempfile.TemporaryDirectory() as workdir:
        train(read_config(config_name, overrides), workdir, devices=jax.devices()[:1])
        lines = Path(workdir, "metrics.jsonl").read_text().splitlines()
    return np.array([[row["loss"], row["grad_norm"]] for row in map(json.loads, lines)])


def run_distillation() -> np.ndarray:
    """Distils a small random teacher, which compiles in a fraction of the demo model's time."""
    unet = UNetConfig((64,), (1,), (False,), layers_per_block=0, id_features=8)
    config = ModelConfig(unet, CAVIA, autoencoder=None, clip=None)
    params = make_random_params(Model.get_param_shapes(config))
    with tempfile.TemporaryDirectory() as directory:
        write_model(directory, config, named_tensors(params), {})
        overrides = {"frames": 4, "size": (32, 32), "optimizer.name": "adamw"}
        return run_training("distill_demo", init_from=directory, **overrides)


def run_reconstruction() -> np.ndarray:
    """Fits Gaussians to a synthetic scene. Returns the PSNR and SSIM of the fitted frames."""
    reconstruction = reconstruct(render_videos(6), SplatSettings(steps=100))
    scores = reconstruction.orbit_video.record["fitted"]
    return np.array([scores["psnr"], scores["ssim"]])


def compare_with_cpu(workdir: Path, name: str) -> str:
    """Checks the workload `name` against a CPU's run. A few metrics are compared one by one."""
    command = [sys.executable, "-m", __spec__.name, str(workdir), name, "--reference"]
    with subprocess.Popen(command, env=os.environ | {"JAX_PLATFORMS": "cpu"}) as process:
        actual = WORKLOADS[name]()
    if process.returncode:
        sys.exit("The CPU's reference run failed.")
    expected = np.load(workdir / f"{name}.npy")
    if expected.size < 10:
        return require_close(np.abs(actual / expected - 1).max(), "the CPU's metrics")
    return require_close(compute_relative_error(actual, expected), "the CPU's output")


def require_close(error: float, reference_name: str) -> str:
    """Returns a summary of the relative `error`, or exits if it exceeds `TOLERANCE`."""
    summary = f"{error:.1e} from {reference_name}"
    if not error <= TOLERANCE:
        sys.exit(f"{summary}, and the tolerance is {TOLERANCE}")
    return summary


def check_attention(shapes: list[tuple[int, int]], masked: bool) -> str:
    """Checks the kernel for each (tokens, head_dim) in `shapes`, with its gradients."""
    dtype = runtime.compute_dtype()
    errors = []
    for tokens, head_dim in shapes:
        kernel = attention.choose_kernel(tokens, head_dim, dtype)
        errors.append(preflight.compute_kernel_error(kernel, tokens, head_dim, dtype, masked))
    return f"{kernel.__name__}: {require_close(np.max(errors), 'float32')}"


def check_memory_budget() -> str:
    """Checks that a request that fits no chip is refused before anything is allocated for it."""
    model = Model(ModelConfig(switches=CAVIA), runtime.compute_dtype())
    pipeline = Pipeline(model, {"unet": {}})  # a refused request needs no weights
    try:
        pipeline(np.zeros((64, 64, 3), np.uint8), "dolly-in", size=(4096, 4096))
    except CaviaError as error:
        if "need about" not in str(error):
            raise
        return str(error).removesuffix(f". {pipeline.out_of_memory_advice}")
    sys.exit("The request was not refused.")


def check_resume(model_config: ModelConfig) -> str:
    """Saves and restores a model's whole training state, and compares the checksums."""
    config = MultiViewRunConfig()
    experiment = MultiView(config, ModelFolder(Path(), model_config, {}, []))
    mesh = sharding.make_mesh(sharding.MeshConfig(), jax.devices()[:1])
    shapes = experiment.get_state_shapes(mesh)
    state_bytes = sharding.count_bytes_per_device(shapes)
    if state_bytes > 0.9 * (jax.devices()[0].memory_stats() or {}).get("bytes_limit", np.inf):
        return f"skipped: one device cannot hold the {state_bytes / GIB:.1f} GiB of state"

    state = experiment.train_step.init(make_random_params(shapes.params))
    state = jax.device_put(state, sharding.get_weight_shardings(shapes, mesh))
    expected = int(checkpoints.compute_checksum(state))
    with tempfile.TemporaryDirectory() as directory:
        start_time = time.perf_counter()
        writer = checkpoints.CheckpointWriter(Path(directory), config)
        writer.save(1, state)
        writer.close()
        del state
        save_end_time = time.perf_counter()
        restored = checkpoints.restore_newest(Path(directory), shapes)
        restore_seconds = time.perf_counter() - save_end_time
    if restored is None or int(checkpoints.compute_checksum(restored)) != expected:
        sys.exit("The restored state differs from the saved one.")
    return (
        f"{state_bytes / GIB:.1f} GiB saved in {save_end_time - start_time:.0f} s, "
        f"and restored in {restore_seconds:.0f} s"
    )


# Workloads whose output is compared with a CPU's.
WORKLOADS: dict[str, Callable[[], np.ndarray]] = {
    "distillation": run_distillation,
    "keyframe-training": partial(run_training, "keyframes_smoke"),
    "warp": run_warp,
    "photo-model": run_photo_model,
    "fast-sampler": run_fast_sampler,
    "keyframe-model": run_keyframe_model,
    "cameractrl": partial(run_imported_model, Switches(ray_encoder=True)),
    "motionctrl": partial(run_imported_model, Switches(pose_vector=True)),
    "reconstruct": run_reconstruction,
}
# Checks that need no second process. Each takes the config that --model names.
DIRECT_CHECKS: dict[str, Callable[[ModelConfig], str]] = {
    "attention": lambda _: check_attention([(448, 64), (3584, 64)], masked=False),
    "key-mask": lambda _: check_attention([(130, 64), (3584, 64)], masked=True),
    "autoencoder-attention": lambda _: check_attention([(1024, 512), (9216, 512)], masked=False),
    "memory-check": lambda _: check_memory_budget(),
    "resume": check_resume,
}
CHECKS = (*DIRECT_CHECKS, *WORKLOADS)


def main() -> None:
    workdir, name = Path(sys.argv[1]), sys.argv[2]
    configure_process()
    if "--reference" in sys.argv:
        np.save(workdir / f"{name}.npy", WORKLOADS[name]())
        return
    with lock_device(workdir):
        if name in WORKLOADS:
            summary = compare_with_cpu(workdir, name)
        else:
            summary = DIRECT_CHECKS[name](MODELS[workdir.name])
        result = runtime.get_provenance() | {"summary": summary}
        write_text_atomically(workdir / f"{name}.json", json.dumps(result, indent=1))
        os._exit(0)  # so that the lock is not released before the device's memory is


if __name__ == "__main__":
    main()
