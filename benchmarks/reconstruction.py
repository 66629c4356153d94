"""Measures how well `cavia reconstruct` recovers static synthetic scenes, on held-out views.

python -m benchmarks.reconstruction
"""

import argparse
import time
from pathlib import Path

import numpy as np
from einops import rearrange
from PIL import Image

from cavia_jax import Cameras
from cavia_jax.cameras.presets import preset
from cavia_jax.data import synthetic
from cavia_jax.evaluation.pixels import compute_detail_ratio, compute_psnr
from cavia_jax.evaluation.videos import Videos
from cavia_jax.reconstruction.run import SplatSettings, reconstruct

FRAMES = 14
HOLD_OUT = 4


def render_ground_truth(scene_index: int, cameras: Cameras, size: tuple[int, int]) -> np.ndarray:
    """Ray-traces a static scene from `cameras`. Returns uint8 [F, H, W, 3]."""
    matrices = (x.astype(np.float32) for x in (cameras.camera_to_world, cameras.intrinsics))
    return np.asarray(
        synthetic.render_scene(synthetic.get_scene(scene_index, moving=False), *matrices, size)
    )


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--scenes", type=int, nargs="+", default=[0, 1, 2], metavar="NUMBER")
    add("--cameras", nargs="+", default=["orbit-left", "orbit-right"], metavar="PRESET")
    add("--side", type=int, default=128)
    add("--steps", type=int, default=SplatSettings.steps)
    add("--picture", type=Path, metavar="FILE.png", help="the truth above the ellipse's views")
    args = parser.parse_args(argv)

    size = (args.side, args.side)
    strips = []
    cameras = [preset(name, FRAMES) for name in args.cameras]
    print("PSNR in dB\nscene  Gaussians  fitted  held out  ellipse  first frame  detail  seconds")
    for scene_index in args.scenes:
        videos = Videos(
            np.stack([render_ground_truth(scene_index, view, size) for view in cameras]), cameras
        )
        start_time = time.process_time()
        orbit_video = reconstruct(videos, SplatSettings(args.steps, hold_out=HOLD_OUT)).orbit_video
        seconds = time.process_time() - start_time
        record = orbit_video.record
        truth = render_ground_truth(scene_index, orbit_video.cameras[0], size)
        frames = orbit_video.frames[0]
        print(
            f"{scene_index:5}{record['gaussians']:11,}{record['fitted']['psnr']:8.1f}"
            f"{record['held_out']['psnr']:10.1f}{compute_psnr(frames, truth).mean():9.1f}"
            f"{compute_psnr(videos.frames[0, :1], truth).mean():13.1f}"
            f"{compute_detail_ratio(frames, truth):8.2f}{seconds:9.0f}",
            flush=True,
        )
        strips += [truth[::2], frames[::2]]
    if args.picture:
        sheet = rearrange(strips, "row view h w c -> (row h) (view w) c")
        Image.fromarray(sheet).save(args.picture)


if __name__ == "__main__":
    main()
