"""Times each basic command on a small input and on one ten times as large.

python -m benchmarks.commands [NAME...]
"""

import dataclasses
import resource
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.speed.rows import MODELS
from cavia_jax import Cameras, Result
from cavia_jax.cameras.files import write_cameras
from cavia_jax.cameras.resolve import resolve_cameras
from cavia_jax.data import synthetic
from cavia_jax.models.config import UNetConfig

# (unit, base amount, command). They run in order, in one directory for each input size.
CASES = {
    "cameras": ("poses", 300, "cameras path.txt --out out/path.json"),
    "plot": ("poses", 300, "cameras path.txt --out out/path.png"),
    "build": ("scenes of 27 frames", 4, "data build nerfstudio scenes --out out/store"),
    "show": ("scenes in the store", 4, "data show store --out out/show.png"),
    "generate": ("views", 1, "generate in.png --model demo --steps 5 --out out/result{cameras}"),
    "photo": ("views", 2, "generate in.png --out out/result{cameras}"),
    "large": ("megapixels in the photo", 12, "generate large.jpg --out out/result"),
    "album": ("images", 2, "generate album --out out/album"),
    "convert": ("million weights", 60, "convert svd --out out/model"),
    "export": ("million weights", 60, "export model --format diffusers --out out/svd"),
    "train": ("steps", 20, "train --config=smoke --config.steps={amount} --workdir out/run"),
    "plan": ("samples", 32, "plan --config=re10k --config.batch_size={amount} --hardware v5p-64"),
}


def write_weights(directory: Path, factor: int) -> None:
    """Writes the narrow SVD, or for a `factor` of 10 a wider one. It needs the parity extra."""
    from benchmarks.speed.peer import write_random_model

    narrow = MODELS["narrow"]
    widths = narrow.unet.widths if factor == 1 else (192, 384, 832, 832)
    unet = UNetConfig(widths, heads=tuple(width // 64 for width in widths))
    write_random_model(dataclasses.replace(narrow, unet=unet), directory / "svd")
    time_command(directory, "convert svd --out model")


def write_inputs(directory: Path, factor: int) -> None:
    """Writes the commands' cameras, images and scenes, at `factor` times the base amounts."""
    [path] = resolve_cameras(["spiral"], 14, (256, 256), 1.0, True)
    write_cameras(path[np.arange(300 * factor) % 14], directory / "path.txt")
    batch = synthetic.generate_samples(
        np.arange(1), views=1, frames=27, size=(256, 256), moving=False
    )
    frames, poses, intrinsics = (
        np.asarray(batch[key][0]) for key in ("frames", "camera_to_world", "intrinsics")
    )
    Image.fromarray(frames[0, 0]).save(directory / "in.png")
    side = round((12e6 * factor) ** 0.5)
    Image.fromarray(frames[0, 0]).resize((side, side)).save(directory / "large.jpg")
    (directory / "album").mkdir()
    for index in range(2 * factor):
        Image.fromarray(frames[0, index]).save(directory / f"album/{index}.png")
    scene = Result(frames, [Cameras(poses[0], intrinsics[0])]).save(directory / "scenes/0")
    for index in range(1, 4 * factor):
        shutil.copytree(scene, directory / f"scenes/{index}")
    time_command(directory, "data build nerfstudio scenes --out store")


def time_command(directory: Path, arguments: str) -> float:
    """Runs `cavia ARGUMENTS` in `directory`. Returns CPU seconds, which ignore other load."""
    shutil.rmtree(directory / "out", ignore_errors=True)
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [sys.executable, "-m", "cavia_jax.cli", *arguments.split()]
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=False)
    if process.returncode:
        sys.exit(f"cavia {arguments}: {process.stderr[-1000:]}")
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main(names: list[str]) -> None:
    if unknown := set(names) - CASES.keys():
        sys.exit(f"{unknown.pop()} is not one of {', '.join(CASES)}.")
    with tempfile.TemporaryDirectory() as temporary_directory:
        directories = {factor: Path(temporary_directory, str(factor)) for factor in (1, 10)}
        for factor, directory in directories.items():
            write_inputs(directory, factor)
            if {"convert", "export"} & set(names or CASES):
                write_weights(directory, factor)
        for name in names or CASES:
            unit, base_amount, template = CASES[name]
            for factor, directory in directories.items():
                amount = base_amount * factor
                arguments = template.format(amount=amount, cameras=" --camera orbit-left" * amount)
                compiles_once = factor == 1 and name in ("large", "album")
                if compiles_once or name in ("generate", "photo", "train"):
                    time_command(directory, arguments)  # fills the compilation cache
                print(
                    f"{name}, {amount} {unit}: {time_command(directory, arguments):.1f} s",
                    flush=True,
                )


if __name__ == "__main__":
    main(sys.argv[1:])
