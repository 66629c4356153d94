"""Mixes a run's sources into streams of batches.

The samples of each step depend only on the seed and the step, so a run resumes on any number of
processes with the same data. A stored sample goes from its `Store`, through a `ClipSampler` and
that sampler's `ClipPacker`, into a `Stream`.
"""

import contextlib
import logging
import math
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import grain
import numpy as np

from cavia_jax.data.clip import SPLITS, Batch, Kind
from cavia_jax.data.record import CorruptRecordError, Record
from cavia_jax.data.store import MANIFEST_FILENAME, WORK_DIRECTORY_NAME, Store, format_build_command
from cavia_jax.errors import CaviaError, MissingInputsError
from cavia_jax.io.outputs import resolve_path
from cavia_jax.io.storage import is_transient_error

MAX_CORRUPT_FRACTION = 0.01  # of a split's clips; one corrupt clip is always tolerated

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Stream:
    """An endless, indexed sequence of samples of one shape. Each step reads from one stream."""

    weight: float
    views: int
    get_batch: Callable[[np.ndarray], Batch]  # stacks the samples with the given indices
    latents: bool = False  # whether the batches hold cached latents
    stores: Mapping[str, Store] = field(default_factory=dict, compare=False)  # by source name
    shape_name: str = ""  # its key in `config.shapes`, if the run lists any


class SourceConfig(Protocol):
    """The keys of a run's config that say what to read."""

    @property
    def data_dir(self) -> str: ...
    @property
    def sources(self) -> Mapping[str, float]: ...
    @property
    def size(self) -> tuple[int, int]: ...
    @property
    def seed(self) -> int: ...


class ClipPacker(Protocol):
    """A frozen dataclass that turns a stored clip into one sample, without the batch axis."""

    @property
    def views(self) -> int: ...
    @property
    def latents(self) -> bool: ...
    @property
    def label(self) -> tuple[int, ...]:
        """Identifies the shape of the samples, and seeds their order."""

    def __call__(self, record: Record, rng: np.random.Generator) -> Batch: ...


class ClipSelection(NamedTuple):
    """The clips of one store that `packer` can use."""

    packer: ClipPacker
    clip_indices: list[int]
    weight: float  # relative to the store's other selections


@dataclass(frozen=True)
class ClipSampler:
    """Draws packed samples from some clips of one store, and replaces corrupt clips."""

    source_name: str
    store: Store
    split: str
    records: Any  # `store.records(split)`, shared with the store's other samplers
    corrupt_indices: set[int]  # those found so far by this process, shared likewise
    packer: ClipPacker
    clip_indices: list[int]
    weight: float
    seed: int

    def make_dataset(self) -> grain.MapDataset[Batch]:
        """Returns the samples as an endless sequence, reshuffled in each epoch."""
        # Grain derives each generator from the number of stages, so saved runs need the `map`.
        indices = grain.MapDataset.source(self.clip_indices).seed(self.seed).shuffle().repeat()
        return indices.map(int).random_map(self._pack_clip)

    def _pack_clip(self, clip_index: int, rng: np.random.Generator) -> Batch:
        """Packs the clip at `clip_index` or, if it is corrupt, another that `rng` picks."""
        while True:
            try:
                return self.packer(self.records[clip_index], rng)
            except CorruptRecordError as error:
                self._record_corrupt_clip(clip_index, error)
                clip_index = self.clip_indices[int(rng.integers(len(self.clip_indices)))]

    def _record_corrupt_clip(self, clip_index: int, error: CorruptRecordError) -> None:
        """Warns once for each clip, and raises CaviaError when too many are corrupt."""
        path, clips = self.store.path, self.store.index[self.split]
        if clip_index not in self.corrupt_indices:
            self.corrupt_indices.add(clip_index)
            name = clips[clip_index].name
            log.warning(f"Skipping {name!r}, clip {clip_index} of {path}: it is corrupt.")
        corrupt_count = len(self.corrupt_indices)
        exceeds_limit = corrupt_count > max(MAX_CORRUPT_FRACTION * len(clips), 1)
        if exceeds_limit or self.corrupt_indices.issuperset(self.clip_indices):
            raise CaviaError(
                f"{corrupt_count} of the {len(clips)} clips in {path} are corrupt, and training "
                f"skips at most {MAX_CORRUPT_FRACTION:.0%}. Copy or build the set again."
            ) from error


class StoreMixture:
    """Collects the stored sources of one split, and groups their clips into streams.

    For each of `store_names`, inside `defer_errors`, call `open_store` and then `add_clips`.

    Args:
        config: the sources and their weights.
        split: "train" or "test".
        live_source_names: the sources that are generated on demand, and have no store.
    """

    def __init__(
        self, config: SourceConfig, split: str, live_source_names: Collection[str]
    ) -> None:
        if split not in SPLITS:
            raise CaviaError(f"The split is one of {', '.join(SPLITS)}, not {split!r}.")
        weights = _get_nonzero_weights(config)
        if not weights or not all(0 < weight < math.inf for weight in weights.values()):
            raise CaviaError(f"sources needs positive weights, unlike {dict(config.sources)}.")
        # Sorted, so that a config with its keys in another order gives the same samples.
        self.live_names = [name for name in sorted(weights) if name in live_source_names]
        self.store_names = [name for name in sorted(weights) if name not in live_source_names]
        self._config = config
        self._split = split
        self._samplers_by_label: dict[tuple[int, ...], list[ClipSampler]] = defaultdict(list)
        self._errors: list[CaviaError] = []

    @contextlib.contextmanager
    def defer_errors(self) -> Iterator[None]:
        """Holds one source's error until `build_streams`, which reports those of all sources."""
        try:
            yield
        except CaviaError as error:
            if is_transient_error(error):
                raise
            self._errors.append(error)

    def open_store(self, name: str) -> Store:
        """Opens the source `name`. Raises CaviaError for small frames or only test clips."""
        store = Store.open(_find_store(self._config.data_dir, name, len(self.store_names)))
        height, width = self._config.size
        if height > store.size[0] or width > store.size[1]:
            command = format_build_command(store.path, store.format, f" --size {height}x{width}")
            raise CaviaError(
                f"{store.path} holds frames of {store.size[0]}x{store.size[1]}, too small for "
                f"{height}x{width}.",
                hint=f"Move it away, and make it again: {command}",
            )
        if self._split == "train" and not store.index["train"]:
            command = format_build_command(store.path, store.format)
            raise CaviaError(
                f"{store.path} has only test clips.",
                hint=f"Make a set from training scenes: {command}",
            )
        return store

    def add_clips(self, name: str, store: Store, selections: Sequence[ClipSelection]) -> None:
        """Divides the weight of the source `name` among the `selections` from its `store`."""
        if not selections:
            return
        records = store.records(self._split)
        corrupt_indices: set[int] = set()
        total_weight = sum(selection.weight for selection in selections)
        for packer, clip_indices, weight in selections:
            sampler = ClipSampler(
                source_name=name,
                store=store,
                split=self._split,
                records=records,
                corrupt_indices=corrupt_indices,
                packer=packer,
                clip_indices=clip_indices,
                weight=self._config.sources[name] * weight / total_weight,
                seed=zlib.crc32(repr((self._config.seed, name, *packer.label)).encode()),
            )
            sampler.make_dataset()[0]  # an unreadable store fails now, before the model is loaded
            self._samplers_by_label[packer.label].append(sampler)

    def build_streams(self) -> list[Stream]:
        """Returns one stream per sample shape. Raises MissingInputsError for deferred errors."""
        if self._errors:
            raise MissingInputsError(self._errors)
        return [_mix_samplers(samplers) for samplers in self._samplers_by_label.values()]


def compute_kind_fractions(
    config: SourceConfig, live_kinds: Mapping[str, Kind]
) -> tuple[dict[Kind, float], str]:
    """Returns each clip kind's fraction of the samples, and the names of the unbuilt stores.

    Args:
        config: the sources and their weights.
        live_kinds: the clip kind of each source that has no store.
    """
    fractions: dict[Kind, float] = defaultdict(float)
    unbuilt_names = []
    weights = _get_nonzero_weights(config)
    store_count = len(weights.keys() - live_kinds.keys())
    for name, weight in weights.items():
        directory = _find_store(config.data_dir, name, store_count)
        if name in live_kinds:
            kinds = [live_kinds[name]]
        elif (directory / MANIFEST_FILENAME).exists():
            kinds = [clip.kind for clip in Store.open(directory).index["train"]]
        else:
            unbuilt_names.append(name)
            continue
        for kind, clip_count in Counter(kinds).items():
            fractions[kind] += weight / sum(weights.values()) * clip_count / len(kinds)
    return fractions, ", ".join(unbuilt_names)


def make_stream_schedule(streams: Sequence[Stream]) -> grain.MapDataset[tuple[int, int]]:
    """Maps each step to the index of its stream, and the index of its batch in that stream."""
    batch_indices = [
        grain.MapDataset.range(2**31).map(lambda batch_index, index=index: (index, batch_index))
        for index in range(len(streams))
    ]
    return grain.MapDataset.mix(batch_indices, [stream.weight for stream in streams])


def _get_nonzero_weights(config: SourceConfig) -> dict[str, float]:
    return {name: weight for name, weight in config.sources.items() if weight != 0}


def _find_store(data_dir: str, name: str, store_count: int) -> Path:
    """Returns data_dir/name or, for a run with one store, `data_dir` if that is itself a store."""
    root = resolve_path(data_dir)
    if store_count == 1 and any(
        (root / x).exists() for x in (MANIFEST_FILENAME, WORK_DIRECTORY_NAME)
    ):
        return root
    return root / name


def _mix_samplers(samplers: Sequence[ClipSampler]) -> Stream:
    """Mixes `samplers` within each batch, which holds cached latents only if all provide them."""
    uncached_names = [sampler.source_name for sampler in samplers if not sampler.packer.latents]
    if 0 < len(uncached_names) < len(samplers):
        log.warning(
            f"Not every clip of {', '.join(uncached_names)} has cached latents, so the sources "
            "that share its batches are encoded anew too."
        )
        samplers = [_disable_cached_latents(sampler) for sampler in samplers]
    weights = [sampler.weight for sampler in samplers]
    samples = grain.MapDataset.mix([sampler.make_dataset() for sampler in samplers], weights)
    return Stream(
        weight=sum(weights),
        views=samplers[0].packer.views,
        get_batch=partial(_stack_samples, samples),
        latents=not uncached_names,
        stores={sampler.source_name: sampler.store for sampler in samplers},
    )


def _disable_cached_latents(sampler: ClipSampler) -> ClipSampler:
    packer: Any = sampler.packer  # a dataclass, which its protocol cannot declare
    return replace(sampler, packer=replace(packer, latents=False))


def _stack_samples(samples: grain.MapDataset[Batch], sample_indices: np.ndarray) -> Batch:
    """Copies each sample into the batch as it is read, so the next can reuse its memory."""
    batch: Batch = {}
    for row, sample_index in enumerate(sample_indices):
        for key, value in samples[int(sample_index)].items():
            if key not in batch:
                batch[key] = np.empty((len(sample_indices), *value.shape), value.dtype)
            batch[key][row] = value
    return batch
