"""Several sample shapes in one run. Each has its own `DataConfig`, and so its own streams."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from cavia_jax.data.mixture import Stream
from cavia_jax.data.streams import DataConfig
from cavia_jax.errors import CaviaError, MissingInputsError


@dataclass(frozen=True)
class SampleShape:
    """The keys under `config.shapes.NAME`. One that is None has the run's own value.

    Args:
        weight: its fraction of the steps, relative to the other shapes'.
        views: the number of views in a sample.
        frames: the number of frames in a view.
        size: (height, width) in pixels.
        sources: the names of those of the run's sources that it reads.
    """

    weight: float = 1.0
    views: int | None = None
    frames: int | None = None
    size: tuple[int, int] | None = None
    sources: tuple[str, ...] | None = None

    def reads(self, source_name: str) -> bool:
        return self.sources is None or source_name in self.sources

    def make_data_config(self, name: str, run_data: DataConfig) -> DataConfig:
        """Returns `run_data` for the shape `name`, with source weights that sum to `weight`."""
        weights = {source: self.reads(source) * value for source, value in run_data.sources.items()}
        scale = self.weight / (sum(weights.values()) or 1)
        return replace(
            run_data,
            sources={source: scale * value for source, value in weights.items()},
            views=self.views or run_data.views,
            frames=self.frames or run_data.frames,
            size=self.size or run_data.size,
            # With one seed, every shape would draw the same clips in the same order.
            seed=zlib.crc32(repr((run_data.seed, name)).encode()) % 2**31,
        )


def open_shape_streams(
    data_by_shape: Mapping[str, DataConfig], open_streams: Callable[[DataConfig], list[Stream]]
) -> list[Stream]:
    """Returns the streams that `open_streams` gives for each shape in `data_by_shape`.

    Raises:
        MissingInputsError: naming each unusable store once, with the shapes that cannot use it.
    """
    streams = []
    shape_keys_by_error = defaultdict(list)
    for name, data in data_by_shape.items():
        try:
            streams += [replace(stream, shape_name=name) for stream in open_streams(data)]
        except MissingInputsError as missing:
            if not name:
                raise
            for error in missing.errors:
                shape_keys_by_error[str(error), error.hint].append(f"shapes.{name}")
    if errors := [
        CaviaError(f"{', '.join(shape_keys)}: {message}", hint)
        for (message, hint), shape_keys in shape_keys_by_error.items()
    ]:
        raise MissingInputsError(errors)
    return streams
