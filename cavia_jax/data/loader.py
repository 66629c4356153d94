"""Loads batches onto the mesh. Each process loads only the samples that its devices hold."""

from collections.abc import Sequence
from typing import Any

import grain
import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from cavia_jax import sharding
from cavia_jax.data.clip import Batch
from cavia_jax.data.mixture import Stream, make_stream_schedule


def load_batch(stream: Stream, sample_indices: np.ndarray, mesh: Mesh) -> Batch:
    """Returns the samples of `stream` at `sample_indices`, as global arrays sharded on `mesh`."""
    shape = (len(sample_indices), stream.views)
    batch_sharding = NamedSharding(mesh, sharding.get_batch_spec(shape, mesh))
    local_slices = batch_sharding.addressable_devices_indices_map(shape).values()
    local_rows = np.unique(
        [np.arange(len(sample_indices))[index[0]] for index in local_slices if index]
    )

    def to_global(local_array: Any) -> jax.Array:
        if batch_sharding.is_fully_addressable:
            return jax.device_put(local_array, batch_sharding)

        def get_shard(index: Any) -> Any:
            shard_rows = np.arange(len(sample_indices))[index[0]]
            return np.asarray(local_array)[np.searchsorted(local_rows, shard_rows), index[1]]

        return jax.make_array_from_callback(
            (len(sample_indices), *local_array.shape[1:]), batch_sharding, get_shard
        )

    return jax.tree.map(to_global, stream.get_batch(sample_indices[local_rows]))


def iterate_batches(
    streams: Sequence[Stream], batch_size: int, steps: range, mesh: Mesh, threads: int
) -> grain.IterDataset[Batch]:
    """Returns one global batch for each of `steps`, prefetched by `threads` threads."""

    def load_scheduled_batch(schedule_entry: tuple[int, int]) -> Batch:
        stream_index, batch_index = schedule_entry
        sample_indices = batch_index * batch_size + np.arange(batch_size)
        return load_batch(streams[stream_index], sample_indices, mesh)

    options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=threads)
    schedule = make_stream_schedule(streams)[steps.start : steps.stop]
    return schedule.map(load_scheduled_batch).to_iter_dataset(options)
