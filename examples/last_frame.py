"""A new per-frame condition: each view's last frame, as well as the first that all share.

cavia train --config=examples/last_frame.py
python examples/last_frame.py runs/last_frame first.png last.png out/last_frame
"""

import sys

from ml_collections import ConfigDict

import cavia_jax as cavia
from cavia_jax.configs import smoke
from cavia_jax.io.media import fit_image, read_image
from cavia_jax.multiview.experiment import MultiView


class LastFrame(MultiView):
    def inputs(self, batch: dict) -> dict:
        # [sample, view, 1, height, width, 3]: one map, which all of a view's frames get.
        return {"last_frame": batch["frames"][:, :, -1:] / 127.5 - 1}


def get_config() -> ConfigDict:
    config = smoke.get_config()
    config.experiment = LastFrame
    config.inputs = {"last_frame": 3}  # its channels
    return config


def generate(model: str, first: str, last: str, out: str) -> None:
    pipeline = cavia.Pipeline.load(model)
    last_frame = fit_image(read_image(last), pipeline.model.config.settings.size)
    inputs = {"last_frame": last_frame[None, None] / 127.5 - 1}
    pipeline(first, ["truck-left"], inputs=inputs).save(out)


if __name__ == "__main__":
    generate(*sys.argv[1:])
