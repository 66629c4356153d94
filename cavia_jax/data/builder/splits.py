"""Assigns scenes to the training and test splits."""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NoReturn

from cavia_jax.data.builder.shards import hash_text
from cavia_jax.data.clip import Scene, SceneDroppedError
from cavia_jax.errors import CaviaError

MIN_TAIL_FRACTION = 0.1  # the fraction of its clips that a single video holds out


def assign_splits(scenes: Iterable[Scene], test_fraction: float) -> list[Scene]:
    """Returns `scenes` with a split each; about `test_fraction` of those without one get "test".

    A hash of the group or name determines the split, so adding scenes moves none from test to
    train.
    """
    if not (scenes := list(scenes)):
        raise CaviaError("There are no scenes to build from.")
    splits = [
        scene.split or ("test" if _hash_group(scene) < test_fraction else "train")
        for scene in scenes
    ]
    if "train" not in splits and test_fraction < 1:  # a single scene is meant for training
        splits = [scene.split or "train" for scene in scenes]
    return [
        dataclasses.replace(scene, split=split) for scene, split in zip(scenes, splits, strict=True)
    ]


def assign_nonempty_splits(scenes: Sequence[Scene], test_fraction: float) -> list[Scene]:
    """Splits chronological clips as `assign_splits` does, but gives a small set test clips too.

    It holds out one whole group or, if there is only one, that group's last clips.
    """
    scenes = assign_splits(scenes, test_fraction)
    if not test_fraction or any(scene.split == "test" for scene in scenes):
        return scenes
    group_sizes = Counter(map(_hash_group, scenes))
    if len(group_sizes) > 1:
        test_group = min(
            group_hash for group_hash, size in group_sizes.items() if size <= len(scenes) / 2
        )
        return [
            dataclasses.replace(scene, split="test") if _hash_group(scene) == test_group else scene
            for scene in scenes
        ]
    if len(scenes) < 3:
        return scenes
    test_count = min(
        math.ceil(max(test_fraction, MIN_TAIL_FRACTION) * len(scenes)), len(scenes) - 2
    )
    *train, gap = scenes[:-test_count]
    test = [dataclasses.replace(scene, split="test") for scene in scenes[-test_count:]]
    return [*train, dataclasses.replace(gap, read=_drop_gap_scene), *test]


def _hash_group(scene: Scene) -> float:
    """Returns a number from 0 to 1 that depends only on the group or name of `scene`."""
    return int(hash_text(scene.group or scene.name)[:8], 16) / 16**8


def _drop_gap_scene() -> NoReturn:
    raise SceneDroppedError(
        "It is the gap between the training clips and the test clips of one video."
    )
