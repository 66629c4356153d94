"""Generated videos with their cameras, and the result directory that stores them."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np
from einops import rearrange
from PIL import Image

from cavia_jax.cameras import Cameras
from cavia_jax.cameras.files import read_views, to_nerfstudio_frames
from cavia_jax.cameras.files.posed_images import get_natural_sort_key
from cavia_jax.errors import CaviaError
from cavia_jax.io import media
from cavia_jax.io.json_files import parse_dataclass, read_json
from cavia_jax.io.outputs import create_output_directory, open_local_copy, resolve_path

RECORD_FILENAME = "run.json"


def get_source_name(source: object) -> str | None:
    """Returns a path or a preset as text for run.json, and None for an in-memory input."""
    return str(source) if isinstance(source, str) or hasattr(source, "__fspath__") else None


@dataclass(frozen=True, eq=False)
class Result:
    """Generated videos, with their cameras and the inputs that produced them.

    Args:
        frames: uint8 [V, F, H, W, 3].
        cameras: one `Cameras` of F frames for each view. Empty for a video between photos.
        fps: frames per second.
        record: the options and the model that produced it, as stored in run.json.
        image: the input image after cropping and resizing, uint8 [H, W, 3].
        noise: the initial noise [V, F, h, w, c], if it was given in place of a seed.
        keyframes: for a video between photos, the indices of the frames that are the photos.
        depth: the image's depth [H, W], in the cameras' units.
        inputs: the model's extra per-frame conditions, by name.

    Raises:
        CaviaError: if `frames` has another dtype or shape, or `cameras` or `keyframes` do not
            match it.
    """

    frames: np.ndarray = field(repr=False)
    cameras: Sequence[Cameras] = field(repr=False)
    fps: int = 7
    record: dict[str, Any] = field(default_factory=dict)
    image: np.ndarray | None = field(default=None, repr=False)
    noise: np.ndarray | None = field(default=None, repr=False)
    keyframes: Sequence[int] = ()
    depth: np.ndarray | None = field(default=None, repr=False)
    inputs: Mapping[str, Any] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        frames = np.asarray(self.frames)
        object.__setattr__(self, "frames", frames)
        if frames.dtype != np.uint8 or frames.shape[4:] != (3,) or not frames.size:
            raise CaviaError(
                f"frames must be uint8 [V, F, H, W, 3], not {frames.dtype} {list(frames.shape)}."
            )
        view_count, frame_count = frames.shape[:2]
        if any(not 0 <= index < frame_count for index in self.keyframes):
            raise CaviaError(f"keyframes must be frame indices from 0 to {frame_count - 1}.")
        is_unposed = len(self.keyframes) and not len(self.cameras)
        if not is_unposed and [len(view) for view in self.cameras] != [frame_count] * view_count:
            raise CaviaError(f"cameras must be {view_count} Cameras of {frame_count} frames each.")

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> "Result":
        """Reads a result directory.

        Args:
            folder: a directory that `save` wrote, local or gs://.

        Returns:
            A result with everything that `save` stored.

        Raises:
            CaviaError: if a file is missing or invalid, or the views differ in shape.
        """
        with open_local_copy(resolve_path(folder)) as directory:
            return cls._read(directory)

    @classmethod
    def _read(cls, directory: Path) -> "Result":
        """Reads the local result `directory`."""
        record = read_json(directory / RECORD_FILENAME)
        layout_values = {key: record[key] for key in record.keys() & _LAYOUT_KEYS}
        layout = parse_dataclass(_Layout, layout_values, RECORD_FILENAME)
        frames = [_read_frames(directory / f"frames/view_{view}") for view in range(layout.views)]
        if len({view.shape for view in frames}) != 1:
            raise CaviaError(f"The views in {directory} differ in size or length.")
        camera_file = directory / "transforms.json"
        is_unposed = layout.keyframes and not camera_file.exists()
        cameras = [] if is_unposed else read_views(camera_file)
        inputs = _read_inputs(directory)
        return cls(
            np.stack(frames), cameras, layout.fps, record, keyframes=layout.keyframes, **inputs
        )

    def grid(self) -> np.ndarray:
        """Tiles the views into one video: in a row for up to three, and in a square for more.

        Returns:
            Uint8 [F, rows × H, columns × W, 3]. Unused tiles are black.
        """
        view_count = len(self.frames)
        columns = view_count if view_count <= 3 else math.ceil(math.sqrt(view_count))
        tiles = np.pad(self.frames, [(0, -view_count % columns)] + [(0, 0)] * 4)
        return rearrange(tiles, "(row column) f h w c -> f (row h) (column w) c", column=columns)

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Writes the videos, PNG frames, cameras, inputs and run.json, all or nothing.

        Args:
            folder: a new or empty directory, local or gs://.

        Returns:
            `folder` as a path.

        Raises:
            CaviaError: if `folder` is not empty, or cannot be written.
        """
        with create_output_directory(folder) as directory, ThreadPoolExecutor() as pool:
            futures = [pool.submit(media.write_gif, directory / "grid.gif", self.grid(), self.fps)]
            camera_entries = []
            for view, frames in enumerate(self.frames):
                video_file = directory / f"view_{view}.mp4"
                futures.append(pool.submit(media.write_video, video_file, frames, self.fps))
                names = [f"frames/view_{view}/{index:03d}.png" for index in range(len(frames))]
                (directory / names[0]).parent.mkdir(parents=True)
                for name, frame in zip(names, frames, strict=True):
                    save_frame = Image.fromarray(frame).save
                    futures.append(pool.submit(save_frame, directory / name, compress_level=1))
                if self.cameras:
                    size = frames.shape[1:3]
                    camera_entries += to_nerfstudio_frames(self.cameras[view], names, size)
            if camera_entries:
                transforms = {"camera_model": "OPENCV", "frames": camera_entries}
                (directory / "transforms.json").write_text(json.dumps(transforms, indent=1))
            self._write_inputs_and_record(directory)
            for future in futures:
                future.result()
        return resolve_path(folder)

    def _write_inputs_and_record(self, directory: Path) -> None:
        """Writes each input array that is present, and a run.json that names its file."""
        record = {key: value for key, value in self.record.items() if key not in _FILE_KEYS}
        record |= {"views": len(self.frames), "fps": self.fps}
        if len(self.keyframes):
            record["keyframes"] = [int(index) for index in self.keyframes]
        if self.image is not None:
            record["fitted_image"] = "input.png"
            Image.fromarray(self.image).save(directory / "input.png", compress_level=1)
        if self.depth is not None:
            record["fitted_depth"] = "depth.npy"
            np.save(directory / "depth.npy", self.depth)
        if self.inputs:
            record["inputs"] = "inputs.npz"
            np.savez_compressed(directory / "inputs.npz", **self.inputs)
        if self.noise is not None:
            record["noise"] = "noise.npy"
            np.save(directory / "noise.npy", self.noise)
        (directory / RECORD_FILENAME).write_text(json.dumps(record, indent=2))


@dataclass(frozen=True)
class _Layout:
    """The keys of run.json that `Result.load` needs."""

    views: int
    fps: int
    keyframes: tuple[int, ...] = ()


_LAYOUT_KEYS = {key.name for key in fields(_Layout)}
_FILE_KEYS = {"fitted_image", "fitted_depth", "inputs", "noise"}  # in run.json, they name files
_ARRAY_FILENAMES = ("depth.npy", "noise.npy", "inputs.npz")


def _read_inputs(directory: Path) -> dict[str, Any]:
    """Reads the input files that `directory` has, by the names of their fields in `Result`."""
    inputs: dict[str, Any] = {}
    if (directory / "input.png").exists():
        inputs["image"] = np.asarray(media.read_image(directory / "input.png"))
    for file in filter(Path.exists, map(directory.joinpath, _ARRAY_FILENAMES)):
        try:
            with file.open("rb") as stream:
                arrays = np.load(stream)
                inputs[file.stem] = arrays if file.suffix == ".npy" else dict(arrays)
        except Exception as error:  # zipfile and NumPy raise many types for a corrupt file
            raise CaviaError(f"{file} is corrupt, or does not hold NumPy arrays.") from error
    return inputs


def _read_frames(directory: Path) -> np.ndarray:
    """Reads the numbered PNG files in `directory`, in order, as uint8 [F, H, W, 3]."""
    files = sorted(directory.glob("[0-9]*.png"), key=lambda file: get_natural_sort_key(file.name))
    frames = [np.asarray(media.read_image(file)) for file in files]
    if len({frame.shape for frame in frames}) != 1:
        raise CaviaError(f"{directory} must hold the view's frames, as PNG files of one size.")
    return np.stack(frames)
