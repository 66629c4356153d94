"""Formats the README.md of an exported model, which the hub shows as its model card."""

import json
from typing import Any

from cavia_jax.diffusion.sampling_plan import resolve_sampling
from cavia_jax.models.config import ModelConfig

_CAVIA_USAGE = """\
```python
import cavia_jax as cavia

pipeline = cavia.Pipeline.load("hf://OWNER/NAME"{code})  # or this folder's path
pipeline("photo.jpg"{paths}).save("out/photo")
```"""
_DIFFUSERS_USAGE = """\
With torch, diffusers and transformers installed, run this in the folder:

```python
import numpy as np
from PIL import Image

from cavia_diffusers import Cavia

model = Cavia()
# model.pipeline.to("cuda")
poses = np.tile(np.eye(4), (2, {frames}, 1, 1))  # camera-to-world, OpenCV axes
poses[:, :, 0, 3] = np.linspace([0, 0], [-1, 1], {frames}).T  # one view slides left, one right
intrinsics = [[0.866, 0, 0.5], [0, {fy:.3f}, 0.5], [0, 0, 1]]  # fractions of the width and height
frames = model(Image.open("photo.jpg"), poses, intrinsics)  # uint8 [view, frame, height, width, 3]
```

`StableVideoDiffusionPipeline` alone loads the folder too, but then the model gets no cameras."""
_SVD_LICENSE = (
    "The weights come from Stable Video Diffusion, so Stability AI's licence for that model "
    "governs them: read it before you share or use them."
)
_METHOD_LICENSES = {
    "CameraCtrl": " CameraCtrl's code is under Apache-2.0, and its weights declare no licence.",
    "MotionCtrl": " MotionCtrl is under Apache-2.0.",
}


def format_model_card(
    config: ModelConfig, origin: dict[str, Any], library: str, class_name: str | None = None
) -> str:
    """Returns the Markdown card for a model of `config` whose weights came from `origin`.

    `library` is "cavia_jax" or "diffusers", and selects the usage example. `class_name` is that of
    a custom model class.
    """
    settings, switches, unit = config.settings, config.switches, config.unit
    height, width = settings.size
    paths = ', ["orbit-left", "orbit-right"]' if switches.takes_cameras else ""
    code = f', code="FILE_THAT_DEFINES_{class_name}.py"' if class_name else ""
    usage = _CAVIA_USAGE.format(paths=paths, code=code)
    if library == "diffusers":
        usage = _DIFFUSERS_USAGE.format(frames=settings.frames, fy=0.866 * width / height)
    size = f"{height}×{width}"
    if settings.longer_side:
        size = f"the image's shape, {settings.longer_side} pixels on the longer side"
    travel = f"The pivot of an orbit is {3 * unit.reach:g} units ahead"
    if unit.normalized:
        travel = f"Paths are scaled together until the farthest camera is at {unit.reach:g}"
    facts = {
        "Output": f"{settings.frames} frames a view, at {size}",
        "Switches": ", ".join(name for name, enabled in vars(switches).items() if enabled)
        or "none",
        "Inputs": ", ".join(["an image", *dict(config.inputs)]),
        "Travel": travel if switches.takes_cameras else "It does not follow cameras",
        "Sampling": resolve_sampling(config).description,
        "Origin": f"`{json.dumps(origin)}`",
    }
    license_text = (
        "The model has none of SVD's networks. Those that come with cavia_jax are under "
        "Apache-2.0, and for any other, its trainer chooses the licence."
    )
    if config.autoencoder:
        license_text = _SVD_LICENSE
        if switches.ray_encoder:
            license_text += _METHOD_LICENSES["CameraCtrl"]
        elif config.inverse_poses:
            license_text += _METHOD_LICENSES["MotionCtrl"]
    lines = [
        "---",
        f"library_name: {library}",
        "pipeline_tag: image-to-video",
        *(["license: other"] if config.autoencoder else []),
        "---\n",
        "# A video model made with cavia_jax\n",
        f"{usage}\n",
        "| | |\n|---|---|",
        *(f"| {name} | {text} |" for name, text in facts.items()),
        f"\n## Licence\n\n{license_text}\n",
    ]
    return "\n".join(lines)
