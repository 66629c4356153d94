"""Measures the loader's speed on one core, and a build's memory at two numbers of scenes.

python benchmarks/loader.py [--video FILE]

Clips have 300 frames at 256×256. Their frames come from the video, or else are noise that
compresses worse than most footage.
"""

import argparse
import itertools
import multiprocessing
import os
import resource
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from cavia_jax.cameras import Cameras, pinhole
from cavia_jax.data.clip import Clip, Scene, View
from cavia_jax.io.media import fit_image, read_video

SIZE = (256, 256)
CLIP_LENGTH = 300
DISTINCT_FRAME_COUNT = 30
SCENE_COUNTS = (8, 80)
SAMPLE_COUNT = 400
BATCH_SIZE = 8


def read_clip(frames: list[np.ndarray]) -> Iterator[Clip]:
    """Yields one clip that cycles through `frames` while its camera moves sideways."""
    poses = np.tile(np.eye(4), (CLIP_LENGTH, 1, 1))
    poses[:, 0, 3] = np.linspace(0, 5, CLIP_LENGTH)
    images = map(Image.fromarray, itertools.islice(itertools.cycle(frames), CLIP_LENGTH))
    yield Clip([View(images, Cameras(poses, pinhole(1, 1)))])


def load_source_frames(video: Path | None) -> list[np.ndarray]:
    """Returns the first frames of `video` at `SIZE`, or smooth noise if it is None."""
    if video:
        first_frames = itertools.islice(read_video(video), DISTINCT_FRAME_COUNT)
        return [fit_image(frame, SIZE) for _, frame in first_frames]
    noise = np.random.default_rng(0).integers(
        256, size=(DISTINCT_FRAME_COUNT, 48, 48, 3), dtype="u1"
    )
    return [fit_image(Image.fromarray(frame), SIZE) for frame in noise]


def measure_build(video: Path | None, scene_count: int, output_directory: Path) -> str:
    """Builds a store of `scene_count` clips. Returns a line with its memory and speed."""
    from cavia_jax.data.builder import BuildSettings, build_store

    read = partial(read_clip, load_source_frames(video))
    start_time = time.process_time()
    scenes = [Scene(str(index), read) for index in range(scene_count)]
    store = build_store(
        scenes, output_directory, BuildSettings(SIZE, test_fraction=0), trust_cameras=True
    )
    frames_per_second = scene_count * CLIP_LENGTH / (time.process_time() - start_time)
    peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
    kilobytes_per_frame = sum(store.shards.values()) / scene_count / CLIP_LENGTH / 1e3
    return (
        f"Build of {scene_count} scenes: peak memory {peak_mib:.0f} MiB, "
        f"{frames_per_second:.0f} frames per CPU second, {kilobytes_per_frame:.0f} kB a frame"
    )


def measure_loading(directory: Path) -> str:
    """Reads samples from the store in `directory` on one core. Returns a line with the speed."""
    from cavia_jax.data.packing import Strides
    from cavia_jax.data.streams import DataConfig, open_streams

    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    [stream] = open_streams(
        DataConfig(str(directory), {"clips": 1}, 2, 14, SIZE, Strides(), seed=0)
    )
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    for sample_indices in np.arange(SAMPLE_COUNT).reshape(-1, BATCH_SIZE):
        stream.get_batch(sample_indices)
    wall_rate = SAMPLE_COUNT / (time.perf_counter() - wall_start)
    cpu_rate = SAMPLE_COUNT / (time.process_time() - cpu_start)
    return (
        f"Samples of 2 × 14 frames: {wall_rate:.1f} a second on one "
        f"core, {cpu_rate:.1f} per CPU second"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--video", type=Path, help="real footage to fill the clips with")
    video = parser.parse_args().video
    # A new process for each measurement, since peak memory never falls.
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool,
    ):
        for scene_count in SCENE_COUNTS:
            print(
                pool.submit(
                    measure_build, video, scene_count, Path(temporary_directory, str(scene_count))
                ).result(),
                flush=True,
            )
        print(
            pool.submit(measure_loading, Path(temporary_directory, str(SCENE_COUNTS[-1]))).result()
        )


if __name__ == "__main__":
    main()
