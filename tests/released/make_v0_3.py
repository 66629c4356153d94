"""Creates the contents of v0_3.tar.xz. Run it in an empty directory, with commit 5504cd4's code.

Each workdir trains for four steps and keeps its checkpoint of step 2. runs.json has the losses of
all four steps, and each result directory was generated from the unfinished workdir.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image

import cavia_jax

SHORT_RUN = {"steps": 4, "checkpoint_every": 2, "log_every": 1, "batch_size": 2}
SHORT_RUN |= {"frames": 2, "size": 8}
FINE_TUNING = SHORT_RUN | {"init_from": "base-model"}
WARP = {"sources": "synthetic-rooms", "switches.warp": True}
CAMERAS = ["orbit-left", "dolly-in"]

# Workdir name: (config, overrides).
RUNS = {
    "warp": ("smoke", FINE_TUNING | WARP),
    "inpainting": ("smoke", FINE_TUNING | WARP | {"inpaints": True}),
    "predicts_clean": ("smoke", SHORT_RUN | {"predicts_clean": True}),
    "lora": ("smoke", FINE_TUNING | {"lora.rank": 2}),
    "student": ("distill_demo", FINE_TUNING),
    "min_snr": ("examples/min_snr.py", SHORT_RUN | {"gamma": 2}),
    "live_source": ("examples/live_source.py", SHORT_RUN),
    "last_frame": ("examples/last_frame.py", SHORT_RUN),
}


def run_training(config, workdir, overrides):
    flags = [f"--config.{key}={value}" for key, value in overrides.items()]
    command = [sys.executable, "-m", "cavia_jax.cli", "train", f"--config={config}"]
    subprocess.run([*command, f"--workdir={workdir}", *flags], check=True)


def create_unfinished_run(config, workdir, overrides):
    run_training(config, workdir, overrides)
    rows = Path(workdir, "metrics.jsonl").read_text().splitlines()
    for directory in ("checkpoints/4", "tensorboard", "model"):
        shutil.rmtree(Path(workdir, directory))
    losses = [json.loads(row)["loss"] for row in rows]
    return {"config": config, "keys": overrides, "losses": losses}


def create_result(workdir):
    pipeline = cavia_jax.Pipeline.load(workdir)
    options = {}
    if pipeline.model.config.switches.warp:
        options["depth"] = "depth.npy"
    if pipeline.model.config.inputs:
        options["inputs"] = dict(np.load("inputs.npz"))
    pipeline("photo.png", CAMERAS, **options).save(f"{workdir}-result")


def make_recorded_paths_relative():
    """Lets the archive be unpacked anywhere: a LoRA workdir finds its base model by its path."""
    for pattern in ("*/config.json", "*/run.json", "**/commit_success.txt"):
        for file in Path().glob(pattern):
            file.write_text(file.read_text().replace(f"{Path.cwd()}/", ""))


if __name__ == "__main__":
    shutil.copytree(Path(cavia_jax.__file__).parent.parent / "examples", "examples")
    rng = np.random.default_rng(0)
    Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8)).save("photo.png")
    np.save("depth.npy", np.linspace(4, 1, 64).reshape(8, 8))
    np.savez("inputs.npz", last_frame=rng.uniform(-1, 1, (1, 1, 8, 8, 3)))

    run_training("smoke", "base", SHORT_RUN | {"steps": 30, "checkpoint_every": 30})
    shutil.move("base/model", "base-model")
    shutil.rmtree("base")
    runs = {}
    for workdir, (config, overrides) in RUNS.items():
        runs[workdir] = create_unfinished_run(config, workdir, overrides)
        create_result(workdir)
    Path("runs.json").write_text(json.dumps(runs))
    make_recorded_paths_relative()
    shutil.rmtree("examples/__pycache__", ignore_errors=True)
