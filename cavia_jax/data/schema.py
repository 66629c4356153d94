"""Converts records to and from TFDS examples."""

from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from google.protobuf.message import DecodeError
from tensorflow_datasets.proto import tf_example_pb2

from cavia_jax.cameras import Cameras
from cavia_jax.data.record import Record

__all__ = ["DATASET", "FEATURES", "DecodeError", "deserialize", "serialize"]

DATASET = "clips"


def _make_bytes_feature() -> Any:
    """Returns the feature for a sequence of byte strings."""
    # Not a Sequence of Image, which would decode every frame of a clip to deliver a few.
    return tfds.features.Sequence(tfds.features.Tensor(shape=(), dtype=np.str_))


def _make_matrix_feature(side: int) -> Any:
    """Returns the feature for a sequence of float64 `side` × `side` matrices."""
    # As bytes, because an example's own floats have 32 bits: too few for geo-referenced poses.
    return tfds.features.Tensor(shape=(None, side, side), dtype=np.float64, encoding="bytes")


FEATURES = tfds.features.FeaturesDict(
    {
        "name": tfds.features.Text(),
        "kind": tfds.features.Text(),
        "views": np.int64,
        "frames": _make_bytes_feature(),
        "camera_to_world": _make_matrix_feature(4),
        "intrinsics": _make_matrix_feature(3),
        "masks": _make_bytes_feature(),
        "latents": _make_bytes_feature(),
        "inverse_depths": tfds.features.Tensor(shape=(None, 2), dtype=np.float64, encoding="bytes"),
    }
)


def serialize(record: Record) -> bytes:
    """Returns `record` as a serialised tf.train.Example."""
    cameras, inverse_depths = record.cameras, record.inverse_depths
    return FEATURES.serialize_example(
        {
            "name": record.name.encode(errors="replace"),
            "kind": record.kind,
            "views": record.views,
            "frames": list(record.frames),
            "camera_to_world": cameras.camera_to_world if cameras else np.empty((0, 4, 4)),
            "intrinsics": cameras.intrinsics if cameras else np.empty((0, 3, 3)),
            "masks": list(record.masks),
            "latents": list(record.latents),
            "inverse_depths": np.empty((0, 2)) if inverse_depths is None else inverse_depths,
        }
    )


def deserialize(example: bytes) -> Record:
    """Parses the serialised `example`, and leaves the frames inside the protobuf message.

    TFDS's decoding would copy every frame to deliver a few.
    """
    features = tf_example_pb2.Example.FromString(example).features.feature
    blobs = {key: features[key].bytes_list.value for key in FEATURES}
    poses, intrinsics = (
        np.frombuffer(blobs[key][0], np.float64).reshape(-1, side, side)
        for key, side in (("camera_to_world", 4), ("intrinsics", 3))
    )
    inverse_depths = np.frombuffer(b"".join(blobs["inverse_depths"]), np.float64).reshape(-1, 2)
    return Record(
        blobs["name"][0].decode(),
        blobs["kind"][0].decode(),
        features["views"].int64_list.value[0],
        blobs["frames"],
        Cameras(poses, intrinsics) if len(poses) else None,
        blobs["masks"],
        blobs["latents"],
        inverse_depths if len(inverse_depths) else None,
    )
