"""Assigns a result directory to each of many images, and finds those that are complete."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from cavia_jax.cameras.files import read_views
from cavia_jax.errors import CaviaError
from cavia_jax.io.fingerprint import is_same_content
from cavia_jax.io.json_files import read_json
from cavia_jax.io.media import HEIF_SUFFIXES, read_image
from cavia_jax.io.outputs import check_output_directory, open_local_copy
from cavia_jax.multiview.request import Request
from cavia_jax.sampling.result import RECORD_FILENAME

_OTHER_OUTPUT_HINT = "Choose another --out."


def assign_output_directories(sources: Sequence[Path], output_directory: Path) -> dict[Path, Path]:
    """Maps each image among the files and directories `sources` to output_directory/STEM."""
    if (output_directory / RECORD_FILENAME).exists():
        raise CaviaError(f"{output_directory} holds the result of one image.", _OTHER_OUTPUT_HINT)
    images_by_stem: dict[str, Path] = {}
    for image in (image for source in sources for image in _list_images(source.expanduser())):
        # Some file systems ignore letter case.
        previous_image = images_by_stem.setdefault(image.stem.casefold(), image)
        if previous_image.resolve() != image.resolve():
            raise CaviaError(
                f"{previous_image} and {image} would share a result directory: rename one."
            )
    return {image: output_directory / image.stem for image in images_by_stem.values()}


def _list_images(source: Path) -> list[Path]:
    """Returns `source` if it is a file, or else the images directly inside it."""
    if not source.is_dir():
        return [source]
    if (source / RECORD_FILENAME).exists():
        raise CaviaError(f"{source} is a result. To add views to it, name it alone.")
    readable_suffixes = {
        suffix
        for suffix, image_format in Image.registered_extensions().items()
        if image_format in Image.OPEN
    }
    non_image_suffixes = {".mpg", ".mpeg", ".h5", ".hdf", ".ps", ".eps"}  # which Pillow lists too
    suffixes = readable_suffixes.union(HEIF_SUFFIXES) - non_image_suffixes
    files = [file for file in sorted(source.iterdir()) if not file.name.startswith(".")]
    if not (images := [file for file in files if file.suffix.lower() in suffixes]):
        raise CaviaError(f"{source} holds no images.")
    return images


def is_result_complete(directory: Path, request: Request, record: dict[str, Any]) -> bool:
    """Returns whether `directory` holds the result of `request`, whose run.json would be `record`.

    Raises:
        CaviaError: if it holds anything else.
    """
    if not (directory / RECORD_FILENAME).exists():
        check_output_directory(directory)
        return False
    stored_record = read_json(directory / RECORD_FILENAME)
    expected_record = json.loads(json.dumps(record))
    stored_fingerprint = stored_record.get("model", {}).pop("fingerprint", None)
    if not is_same_content(stored_fingerprint, expected_record["model"].pop("fingerprint")):
        raise CaviaError(f"{directory} was made with another model's weights.", _OTHER_OUTPUT_HINT)

    # An earlier release lacks some switches, which were then off.
    switches = dict.fromkeys(record["switches"], False) | stored_record.get("switches", {})
    stored_record["switches"] = switches

    # The files may have moved, so their contents are compared and not their names.
    changed_keys = [
        key
        for key, value in expected_record.items()
        if key not in ("image", "cameras", "scene_scale") and stored_record.get(key) != value
    ]
    with open_local_copy(directory / "input.png") as file:
        if not np.array_equal(np.asarray(read_image(file)), request.image):
            changed_keys.append("image")
    with open_local_copy(directory / "transforms.json") as file:
        stored_views = read_views(file)
    stored_cameras, expected_cameras = (
        np.concatenate([x for view in views for x in (view.camera_to_world, view.intrinsics)], None)
        for views in (stored_views, request.cameras)
    )
    if stored_cameras.shape != expected_cameras.shape or not np.allclose(
        stored_cameras, expected_cameras, atol=1e-4
    ):
        changed_keys.append("cameras")
    if changed_keys:
        raise CaviaError(
            f"{directory} was made with another value of {changed_keys[0]}.", _OTHER_OUTPUT_HINT
        )
    return True
