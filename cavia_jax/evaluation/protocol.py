"""Generates a model's videos for test clips, on every device and host."""

import dataclasses
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
from tqdm import tqdm

from cavia_jax.cameras.path import Unit
from cavia_jax.cameras.scale import scale_paths
from cavia_jax.data.store import Store
from cavia_jax.diffusion.sampling_plan import resolve_sampling
from cavia_jax.errors import CaviaError
from cavia_jax.evaluation.clips import TestClips
from cavia_jax.evaluation.measuring import map_in_threads
from cavia_jax.evaluation.videos import SCENE_UNITS_KEY
from cavia_jax.io.fingerprint import is_same_content
from cavia_jax.io.json_files import read_versioned_json
from cavia_jax.io.outputs import get_absolute_path, remove_directory, write_text_atomically
from cavia_jax.multiview.pipeline import Pipeline, override_switches
from cavia_jax.multiview.request import Request, make_request
from cavia_jax.sampling.result import RECORD_FILENAME, Result
from cavia_jax.sharding import MeshConfig, make_mesh
from cavia_jax.training import multihost
from cavia_jax.weights.finding import get_canonical_name, open_model
from cavia_jax.weights.model_classes import Code

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Protocol:
    """The settings that determine each generated video. None means the model's default."""

    model: str
    data: str
    views: int = 1
    frames: int = 14
    stride: int | None = None
    seed: int = 0
    size: tuple[int, int] | None = None
    steps: int | None = None
    sampler: str | None = None
    dtype: str = "auto"
    general: str | None = None  # a store that gives the images, while `data` gives the cameras


def find_common_size(
    models: Sequence[str], stores: Sequence[str], code: Code = None
) -> tuple[int, int]:
    """Returns a (height, width) within the default sizes of `models` and the frames of `stores`.

    It is the largest such size that is a multiple of every model's `size_multiple`. `code` defines
    their custom classes.
    """
    configs = [open_model(name, code=code).config for name in models]
    store_sizes = [Store.open(store).size for store in stores]
    multiple = math.lcm(*(config.size_multiple for config in configs))
    sizes = [*store_sizes, *(config.size_for(store_sizes[0]) for config in configs)]
    height, width = (
        max(min(sides) // multiple, 1) * multiple for sides in zip(*sizes, strict=True)
    )
    return height, width


class Benchmark:
    """Generates one model's videos for the first `count` test clips of a `protocol`."""

    def __init__(self, protocol: Protocol, count: int, code: Code = None) -> None:
        _check_minimum("count", count, 1)
        _check_minimum("views", protocol.views, 1)
        _check_minimum("seed", protocol.seed, 0)
        _check_minimum("frames", protocol.frames, 2)
        _check_minimum("stride", protocol.stride, 1)
        self.protocol = protocol
        self._code = code
        self.stored_model = open_model(protocol.model, code=code)
        size = protocol.size or find_common_size([protocol.model], [protocol.data], code)
        shape = protocol.frames, size
        self.camera_clips = TestClips(
            protocol.data, protocol.views, *shape, protocol.stride, protocol.seed
        )
        self.image_clips = self.camera_clips
        if protocol.general:
            self.image_clips = TestClips(protocol.general, 1, *shape, 1, protocol.seed)
        self.count = min(count, len(self.camera_clips.order), len(self.image_clips.order))
        self.description: dict[str, Any] = dataclasses.asdict(protocol) | {
            "model": get_canonical_name(self.stored_model),
            "model_origin": self.stored_model.origin,
            "data": get_absolute_path(protocol.data),
            "general": protocol.general and get_absolute_path(protocol.general),
            "size": size,
            "stride": self.camera_clips.stride,
            "test_clips": len(self.camera_clips.index),
            "usable_clips": len(self.camera_clips.order),
            "fingerprints": {
                "weights": self.stored_model.fingerprint,
                "cameras": self.camera_clips.store.get_fingerprint("test"),
                "images": self.image_clips.store.get_fingerprint("test"),
            },
        }
        if not self.stored_model.config.unit.normalized:
            self.description["scale_rule"] = "scene depth"  # earlier releases normalised
        self._make_request(0)  # validates the settings before the weights load

    def generate(
        self, work_directory: Path, label: str = "", clips_per_device: int = 1
    ) -> dict[Path, Path | None]:
        """Generates the results that `work_directory` lacks.

        Args:
            work_directory: holds the results, their references and the protocol's record.
            label: a suffix that separates this model's files from another model's.
            clips_per_device: how many clips each device generates at once.

        Returns:
            The reference directory of each result directory.
        """
        with multihost.propagate_errors():
            if multihost.is_process_zero():
                work_directory.mkdir(exist_ok=True)
                self._record_protocol(work_directory / f"protocol{label}.json")
        names = map(self.image_clips.get_name, range(self.count))
        directories = [
            (work_directory / f"results{label}" / name, work_directory / "references" / name)
            for name in names
        ]
        local_positions = range(jax.process_index(), self.count, jax.process_count())
        with multihost.propagate_errors():
            pending = [
                position
                for position in local_positions
                if not all(map(_is_saved, directories[position]))
            ]
            if pending:
                self._generate_clips(pending, directories, clips_per_device)
        return dict(directories)

    def _generate_clips(
        self, positions: list[int], directories: list[tuple[Path, Path]], clips_per_device: int
    ) -> None:
        """Generates the clips at `positions` into their (result, reference) `directories`."""
        # Hosts work independently, since each device holds the whole model.
        devices = jax.local_devices()[: len(positions)]
        mesh = make_mesh(MeshConfig(fsdp=1), devices) if len(devices) > 1 else None
        pipeline = Pipeline.load(
            self.protocol.model, self.protocol.dtype, code=self._code, mesh=mesh
        )
        batch_size = len(devices) * min(clips_per_device, math.ceil(len(positions) / len(devices)))

        def save_result(job: tuple[int, Result]) -> None:
            """Saves the (position, result) `job` and its reference, unless they exist."""
            position, result = job
            ground_truth = self.image_clips.read_clip(position)
            result_directory, reference_directory = directories[position]
            if not _is_saved(reference_directory):
                record = {SCENE_UNITS_KEY: not self.protocol.general}
                cameras = scale_paths(ground_truth.cameras, Unit(), ground_truth.scene_depth)
                reference = Result(ground_truth.frames, cameras, record=record, image=result.image)
                _replace_incomplete_result(reference, reference_directory)
            if not _is_saved(result_directory):
                _replace_incomplete_result(result, result_directory)

        with tqdm(
            desc=f"Generating with {self.protocol.model}", total=len(positions), unit="clip"
        ) as bar:
            for start in range(0, len(positions), batch_size):
                batch_positions = positions[start : start + batch_size]
                requests = map_in_threads(
                    self._make_request, batch_positions, batch_size, "Reading"
                )
                # The last batch is padded, so that only one shape is compiled.
                results = pipeline.run_batch(
                    requests + requests[-1:] * (batch_size - len(batch_positions))
                )
                map_in_threads(
                    save_result,
                    list(zip(batch_positions, results, strict=False)),
                    batch_size,
                    "Saving",
                )
                bar.update(len(batch_positions))

    def _record_protocol(self, file: Path) -> None:
        """Writes `description` to `file`. Raises CaviaError if it records other settings."""
        text = json.dumps({"format_version": FORMAT_VERSION, **self.description}, indent=2)
        if file.exists():
            previous = read_versioned_json(file, FORMAT_VERSION)
            current = json.loads(text)
            fingerprints = current.pop("fingerprints")
            if changed_keys := [key for key in current if previous.get(key) != current[key]]:
                raise CaviaError(
                    f"{file.parent} holds videos made with another {changed_keys[0]}.",
                    hint="Choose another --out.",
                )
            for name, fingerprint in fingerprints.items():
                if not is_same_content(previous.get("fingerprints", {}).get(name), fingerprint):
                    raise CaviaError(
                        f"{file.parent} holds videos made with other {name} than the model and "
                        "the data set have now.",
                        hint="Choose another --out.",
                    )
        write_text_atomically(file, text)

    def _make_request(self, position: int) -> Request:
        """Returns the generation request for the clip at `position` in the seeded order."""
        protocol = self.protocol
        ground_truth = self.image_clips.read_clip(position)
        camera_clip = self.camera_clips.read_clip(position) if protocol.general else ground_truth
        config = self.stored_model.config
        is_distilled = resolve_sampling(config).is_distilled  # its sampling is fixed
        return make_request(
            # Plain SVD is a baseline too: it ignores the cameras, and is scored against them.
            config if config.switches.takes_cameras else override_switches(config, plucker=True),
            ground_truth.frames[0, 0],
            camera_clip.cameras,
            seed=protocol.seed * 2**32 + self.camera_clips.order[position],
            frames=protocol.frames,
            window=protocol.frames,
            size=self.camera_clips.packer.size,
            scene_depth=camera_clip.scene_depth,
            steps=None if is_distilled else protocol.steps,
            sampler=None if is_distilled else protocol.sampler,
        )


def _check_minimum(name: str, value: int | None, minimum: int) -> None:
    """Raises CaviaError if the option `name` has a `value` below `minimum`."""
    if value is not None and value < minimum:
        raise CaviaError(
            f"{name} must be {minimum} or more, not {value}.", hint=f"Change --{name}."
        )


def _is_saved(directory: Path) -> bool:
    """Returns whether `directory` holds a complete result. Its record is written last."""
    return (directory / RECORD_FILENAME).exists()


def _replace_incomplete_result(result: Result, directory: Path) -> None:
    """Saves `result`, in place of what an interrupted upload may have left in `directory`."""
    remove_directory(directory)
    result.save(directory)
