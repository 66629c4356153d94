"""Made v1.tar.gz, at commit e33deb5: cd into an empty folder, and run it with that commit's code.

Each run trains for four steps. Its first checkpoint is kept, with the losses of all four.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

from tests.data import footage, layouts

RUN = {"steps": 4, "checkpoint_every": 2, "log_every": 1, "batch_size": 2}
CAVIA = RUN | {"sources": "store", "data_dir": ".", "frames": 2, "init_from": "cavia-model"}


def cavia(*words, **keys):
    flags = [f"--config.{key}={value}" for key, value in keys.items()]
    subprocess.run([sys.executable, "-m", "cavia_jax.cli", *map(str, words), *flags], check=True)


def halfway(config, workdir, keys):
    cavia("train", "--config", config, "--workdir", workdir, **keys)
    rows = Path(workdir, "metrics.jsonl").read_text().splitlines()
    for part in ("checkpoints/4", "tensorboard"):
        shutil.rmtree(Path(workdir, part))
    return {"config": config, "keys": keys, "losses": [json.loads(row)["loss"] for row in rows]}


if __name__ == "__main__":
    layouts.re10k_cut_video(footage.room(8, 32, 32), Path("download"))
    cavia("data", "build", "re10k", "download", "--out", "store", "--size", 16)
    cavia("train", "--config=smoke", "--workdir=first", **RUN, frames=2)
    shutil.move("first/model", "cavia-model")
    runs = {
        "cavia-run": halfway("smoke", "cavia-run", CAVIA),
        "keyframes-run": halfway("keyframes_smoke", "keyframes-run", RUN),
    }
    Path("runs.json").write_text(json.dumps(runs))
    shutil.move("keyframes-run/model", "keyframes-model")
    for part in ("download", "first", "cavia-run/model"):
        shutil.rmtree(part)
    footage.room(1, 32, 32).images[0].save("photo.png")
    cavia("generate", "photo.png", "--model=cavia-model", "--steps=2", "--out=cavia-result")
    photos = ["photo.png", "cavia-result/frames/view_0/001.png"]
    cavia("interpolate", *photos, "--model=keyframes-model", "--steps=2", "--out=keyframes-result")
