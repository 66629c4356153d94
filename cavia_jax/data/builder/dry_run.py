"""Builds a few scenes in memory first, to reject a bad source before the full build."""

import itertools
import math
from collections.abc import Iterator, Sequence

from cavia_jax.data.builder.shards import (
    BuildSettings,
    describe_error,
    get_hint,
    hash_text,
    iterate_clips,
    join_sentences,
    read_scene_records,
)
from cavia_jax.data.check import CameraCheck, check_cameras
from cavia_jax.data.clip import Clip, Scene, SceneDroppedError
from cavia_jax.data.record import Record
from cavia_jax.errors import CaviaError

DRY_RUN_SCENE_COUNT = 50
CHECKED_CLIP_COUNT = 8
MAX_SEARCHED_SCENES = 1000  # to search for those clips: a partial download lacks most


def check_scenes_readable(scenes: Sequence[Scene], settings: BuildSettings) -> None:
    """Raises CaviaError if every scene in a sample of `scenes` fails before its first frame."""
    failures = []
    for scene in _shuffle_by_name(scenes)[:DRY_RUN_SCENE_COUNT]:
        try:
            clip = next(iterate_clips(scene, settings), None)
            if isinstance(clip, Clip):
                next(iter(clip.views[0].frames), None)
            return
        except SceneDroppedError:
            return
        except Exception as error:
            failures.append((f"{scene.name}: {describe_error(error)}", get_hint(error)))
    reason, hint = failures[0]
    if len(scenes) > len(failures):
        hint = join_sentences(hint, "For a partial download, add --max-failures 1.")
    raise CaviaError(f"No scene can be read ({len(failures)} tried). {reason}", hint=hint)


def check_sampled_cameras(scenes: Sequence[Scene], settings: BuildSettings) -> CameraCheck:
    """Returns the epipolar check of a sample of the clips of `scenes`."""

    def iterate_records() -> Iterator[Record]:
        for scene in _shuffle_by_name(scenes)[:MAX_SEARCHED_SCENES]:
            scene_records = read_scene_records(scene, settings, [])
            yield from scene_records[: math.ceil(CHECKED_CLIP_COUNT / len(scenes))]

    sample = itertools.islice(iterate_records(), CHECKED_CLIP_COUNT)
    posed_records = itertools.takewhile(lambda record: record.cameras, sample)
    return check_cameras(record for record in posed_records if record.length > 1)


def _shuffle_by_name(scenes: Sequence[Scene]) -> list[Scene]:
    """Returns `scenes` in a pseudo-random order that depends only on their names."""
    return sorted(scenes, key=lambda scene: hash_text(scene.name))
