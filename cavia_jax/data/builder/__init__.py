"""Builds a store from scenes. An interrupted build resumes from its finished shard tasks."""

import contextlib
import dataclasses
import json
import math
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import tensorflow_datasets as tfds

from cavia_jax.data import schema, store
from cavia_jax.data.builder import dry_run
from cavia_jax.data.builder.runners import (
    Runner,
    make_beam_runner,
    make_local_runner,
    show_file_progress,
)
from cavia_jax.data.builder.shards import (
    BuildSettings,
    ShardTask,
    hash_text,
    join_sentences,
    write_shard,
)
from cavia_jax.data.builder.splits import assign_splits
from cavia_jax.data.check import CameraCheck
from cavia_jax.data.clip import SPLITS, Scene
from cavia_jax.data.store import Store
from cavia_jax.errors import CaviaError
from cavia_jax.io import lock
from cavia_jax.io.fingerprint import combine_digests
from cavia_jax.io.outputs import check_output_directory, is_bucket_path, write_text_atomically

__all__ = [
    "BuildSettings",
    "build_store",
    "check_build_directory",
    "make_beam_runner",
    "make_local_runner",
]

MAX_SHARD_TASKS = 256  # training keeps every shard open
MIN_SCENES_PER_TASK = 8
# In an unfinished build: the hash of its plan, and the directory of filter results.
PLAN_FILENAME = "plan"
FILTER_DIRECTORY_NAME = "screened"


def check_build_directory(output_directory: str | os.PathLike[str]) -> Path:
    """Returns `output_directory` as a path, if it is new, empty, or holds an unfinished build."""
    if is_bucket_path(output_directory):
        raise CaviaError("Build into a directory or a mounted bucket, and copy that to gs://.")
    path = Path(output_directory).expanduser()
    marker_files = (
        path / store.WORK_DIRECTORY_NAME / name
        for name in (lock.LOCK_FILENAME, PLAN_FILENAME, FILTER_DIRECTORY_NAME)
    )
    is_unfinished = (
        any(map(Path.exists, marker_files)) and not (path / store.MANIFEST_FILENAME).exists()
    )
    return path if is_unfinished else check_output_directory(path)


@contextlib.contextmanager
def lock_build_directory(output_directory: str | os.PathLike[str]) -> Iterator[Path]:
    """Locks `output_directory` against other builds, and yields its absolute path.

    If the block succeeds, it removes the build's temporary files.
    """
    work_directory = check_build_directory(output_directory).absolute() / store.WORK_DIRECTORY_NAME
    work_directory.mkdir(parents=True, exist_ok=True)
    with lock.lock_directory(
        work_directory, "Wait for that build, stop it, or choose another --out."
    ):
        # The last holder may have finished it.
        yield check_build_directory(output_directory).absolute()
    shutil.rmtree(work_directory)


def build_store(
    scenes: Iterable[Scene],
    out: str | os.PathLike[str],
    settings: BuildSettings | None = None,
    *,
    source_format: str = "custom",
    reader_options: Sequence[str] = (),
    runner: Runner | None = None,
    max_failures: float = 0.5,
    progress: bool = False,
    trust_cameras: bool = False,
    on_check: Callable[[CameraCheck], object] = lambda check: None,
) -> Store:
    """Reads scenes, fits their frames to one size, and writes them as a data set.

    A scene that fails is skipped, and listed in skipped.jsonl. After an interruption, the same call
    resumes the build.

    Args:
        scenes: the scenes to store. Each may be read more than once.
        out: a local directory that is new, empty, or holds an unfinished build.
        settings: the frame size, clip lengths and test fraction. The default is `BuildSettings()`.
        source_format: the name that the manifest records as the data's format.
        reader_options: whatever else determines the scenes' clips. A resumed build must match.
        runner: runs the shard tasks. The default runs them in this process.
        max_failures: the largest tolerated fraction of failed scenes, from 0 to 1.
        progress: whether to show a progress bar.
        trust_cameras: whether to skip the epipolar check of the cameras before the build.
        on_check: called with the result of that check.

    Returns:
        The finished store.

    Raises:
        CaviaError: if `out` is unusable or locked, the cameras fail the check, or too many scenes
            fail.
    """
    check_build_directory(out)
    settings = settings or BuildSettings()
    encoder = check_build_settings(settings, max_failures)
    scenes = assign_splits(scenes, settings.test_fraction)
    if max_failures < 1 or len(scenes) <= dry_run.DRY_RUN_SCENE_COUNT:
        dry_run.check_scenes_readable(scenes, settings)
    if not trust_cameras:
        check = dry_run.check_sampled_cameras(scenes, settings)
        on_check(check)
        if check.error_message:
            raise CaviaError(
                f"{check.error_message} Nothing was built.",
                hint="Fix the cameras, or add --trust-cameras.",
            )
    with lock_build_directory(out) as directory:
        # This file remains from a build that ran to its end with too many failures.
        may_restart = (directory / store.SKIPPED_FILENAME).exists()
        tasks = plan_shard_tasks(
            scenes, directory, settings, (encoder, *reader_options), may_restart
        )
        write_store(tasks, directory, source_format, encoder, runner, max_failures, progress)
    return Store.open(out)


def check_build_settings(settings: BuildSettings, max_failures: float) -> str | None:
    """Validates the arguments, and returns the encoder's fingerprint if latents are cached."""
    if not 0 <= max_failures <= 1:
        raise CaviaError(f"max_failures must be from 0 to 1, not {max_failures}.")
    if not settings.latents:
        return None
    from cavia_jax.data.latents import check_encoder

    return check_encoder(settings.latents, settings.size)


def plan_shard_tasks(
    scenes: Sequence[Scene],
    directory: Path,
    settings: BuildSettings,
    fingerprints: Sequence[str | None],
    may_restart: bool,
) -> list[ShardTask]:
    """Divides `scenes` into shard tasks. Adjacent scenes, which often share a file, stay together.

    Args:
        scenes: the scenes, with their splits assigned.
        directory: the locked output directory.
        settings: the build's settings.
        fingerprints: whatever else determines the clips, such as the encoder's fingerprint.
        may_restart: whether to delete an unfinished build with another plan, instead of raising
            CaviaError.
    """
    settings = dataclasses.replace(
        settings, latents=settings.latents and settings.latents.absolute()
    )
    work_directory = directory / store.WORK_DIRECTORY_NAME
    plan_hash = hash_text(repr((settings, *fingerprints, [(s.name, s.split) for s in scenes])))
    if (work_directory / PLAN_FILENAME).exists() and (
        work_directory / PLAN_FILENAME
    ).read_text() != plan_hash:
        if not may_restart:
            raise CaviaError(
                f"{directory} holds an unfinished build of other scenes or settings.",
                hint="Repeat its command exactly, or choose another directory.",
            )
        _remove_task_files(work_directory, "part-*")
        for shard_file in list(directory.glob(f"{schema.DATASET}-*.array_record-*")):
            shard_file.unlink()
    (directory / store.SKIPPED_FILENAME).unlink(missing_ok=True)
    write_text_atomically(work_directory / PLAN_FILENAME, plan_hash)
    scenes_per_task = max(MIN_SCENES_PER_TASK, math.ceil(len(scenes) / MAX_SHARD_TASKS))
    tasks = []
    for task_index, start in enumerate(range(0, len(scenes), scenes_per_task)):
        stem = work_directory / f"part-{task_index:05d}"
        tasks.append(ShardTask(stem, scenes[start : start + scenes_per_task], settings))
    return tasks


def write_store(
    tasks: Sequence[ShardTask],
    directory: Path,
    source_format: str,
    encoder: str | None,
    runner: Runner | None,
    max_failures: float = 0.5,
    progress: bool = False,
) -> None:
    """Runs the unfinished `tasks`, and publishes all their shards in the locked `directory`.

    `encoder` is the fingerprint from `check_build_settings`. The other arguments are as for
    `build_store`.
    """
    scene_count = sum(len(task.scenes) for task in tasks)
    max_failure_count = max_failures * scene_count
    if pending_tasks := _reset_pending_tasks(tasks, max_failure_count):
        runner = runner or make_local_runner()
        progress_files = [task.progress_file for task in tasks]
        with show_file_progress(progress_files, scene_count, "Building", "scenes", progress):
            runner([partial(write_shard, task) for task in pending_tasks])
    reports = [task.read_report() for task in tasks]
    skipped = [row for report in reports for row in report["skipped"]]
    _report_skipped_scenes(skipped, scene_count, max_failure_count, directory)

    index = {split: [row for report in reports for row in report[split]] for split in SPLITS}
    manifest = {
        "format_version": store.FORMAT_VERSION,
        "format": source_format,
        "size": tasks[0].settings.size,
        "scene_units": tasks[0].settings.scene_units,
        "encoder": encoder,
        "skipped": len(skipped),
        "shards": _publish_shards(tasks, reports, directory),
        "digests": {
            split: combine_digests(
                digest for report in reports for digest in report[f"{split}_digests"]
            )
            for split in SPLITS
        },
    }
    (directory / store.INDEX_FILENAME).write_text(json.dumps(index))
    manifest_text = json.dumps(manifest, indent=2) + "\n"
    write_text_atomically(directory / store.MANIFEST_FILENAME, manifest_text)


def _reset_pending_tasks(tasks: Sequence[ShardTask], max_failure_count: float) -> list[ShardTask]:
    """Returns the `tasks` that must run, after deleting their files.

    Those are the tasks that are not up to date. If more than `max_failure_count` scenes have
    failed, they are also the tasks with a failure, whose cause may have been fixed.
    """
    failure_counts = {
        task.stem: sum(row["failed"] for row in task.read_report()["skipped"])
        for task in tasks
        if task.is_up_to_date()
    }
    should_retry = sum(failure_counts.values()) > max_failure_count
    pending_tasks = [
        task
        for task in tasks
        if task.stem not in failure_counts or (should_retry and failure_counts[task.stem])
    ]
    for task in pending_tasks:
        _remove_task_files(task.stem.parent, f"{task.stem.name}.*")
    return pending_tasks


def _remove_task_files(directory: Path, pattern: str) -> None:
    """Deletes the files that match `pattern`, and their hidden temporary files.

    A killed worker leaves those behind, and each may be as large as a shard.
    """
    for file in (*directory.glob(pattern), *directory.glob(f".{pattern}")):
        file.unlink()


def _report_skipped_scenes(
    skipped: list[dict[str, Any]], scene_count: int, max_failure_count: float, directory: Path
) -> None:
    """Lists the `skipped` rows in skipped.jsonl. Raises CaviaError if too many scenes failed."""
    if len(skipped) == scene_count:
        shutil.rmtree(directory / store.WORK_DIRECTORY_NAME)
        first = skipped[0]
        raise CaviaError(
            f"No scene of {scene_count} is usable. {first['scene']}: {first['reason']}",
            hint=first.get("hint"),
        )
    lines = []
    for row in skipped:
        reason = join_sentences(row["reason"], row.get("hint"))
        entry = {"scene": row["scene"], "failed": row["failed"], "reason": reason}
        lines.append(json.dumps(entry, ensure_ascii=False) + "\n")
    skipped_file = directory / store.SKIPPED_FILENAME
    skipped_file.write_text("".join(lines), encoding="utf-8", errors="replace")

    failed = [row for row in skipped if row["failed"]]
    if len(failed) > max_failure_count:
        first = failed[0]
        raise CaviaError(
            f"{len(failed)} of {scene_count} scenes failed, as {skipped_file} lists. "
            f"{first['scene']}: {first['reason']}",
            hint=join_sentences(
                first.get("hint"),
                "Fix those scenes and run this again, or add --max-failures 1 to keep the rest.",
            ),
        )


def _publish_shards(
    tasks: Sequence[ShardTask], reports: Sequence[dict[str, list[Any]]], directory: Path
) -> dict[str, int]:
    """Moves the non-empty shards into `directory` under TFDS's names, and writes its metadata.

    Returns each shard's size in bytes, by file name.
    """
    shard_sizes = {}
    split_infos = []
    for split in SPLITS:
        shards = [
            (task.get_shard_file(split), len(report[split]))
            for task, report in zip(tasks, reports, strict=True)
            if report[split]
        ]
        total_bytes = 0
        for shard_index, (shard_file, _) in enumerate(shards):
            name = f"{schema.DATASET}-{split}.array_record-{shard_index:05d}-of-{len(shards):05d}"
            if shard_file.exists():  # or an interrupted build has moved it already
                shard_file.replace(directory / name)
            shard_sizes[name] = (directory / name).stat().st_size
            total_bytes += shard_sizes[name]
        if shards:
            clip_counts = [clip_count for _, clip_count in shards]
            split_infos.append(tfds.core.SplitInfo(split, clip_counts, total_bytes))
    tfds.folder_dataset.write_metadata(
        data_dir=directory,
        features=schema.FEATURES,
        split_infos=split_infos,
        version=f"{store.FORMAT_VERSION}.0.0",
        check_data=False,
    )
    return shard_sizes
