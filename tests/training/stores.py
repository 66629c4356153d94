"""Builds and corrupts small data sets for the trainer's tests."""

from cavia_jax.data.builder import BuildSettings, build_store
from cavia_jax.data.store import Store
from tests.data.footage import make_indexed_clip, make_scenes


def build_small_store(directory, kind="static", clips=1):
    views = 2 if kind == "dynamic" else 1
    source_clips = [make_indexed_clip(5, kind, views, tint=40 * n, seed=n) for n in range(clips)]
    return build_store(
        make_scenes(*source_clips), directory, BuildSettings((8, 8), test_fraction=0)
    )


def corrupt_clip(directory, clip_index):
    """Changes one byte of a clip's record, in a store of one shard."""
    store = Store.open(directory)
    (shard,) = (store.path / name for name in store.shards)
    data = bytearray(shard.read_bytes())
    data[data.index(store.index["train"][clip_index].name.encode())] ^= 1
    shard.write_bytes(data)
