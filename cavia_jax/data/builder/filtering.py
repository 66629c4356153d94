"""The stage before a build, for inputs that are slow to filter and may crash or hang.

Each input writes one file for each candidate clip, and finally its row of the report, so an
interruption loses only the candidates in progress. File names hash the input's settings, and its
fingerprint is stored beside them, so a rerun filters only what has changed. The accepted clips then
go to the builder as scenes.
"""

import contextlib
import functools
import itertools
import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from cavia_jax.data import schema, store
from cavia_jax.data.builder import FILTER_DIRECTORY_NAME, BuildSettings
from cavia_jax.data.builder.isolation import (
    SubprocessError,
    SubprocessTimeoutError,
    iterate_in_subprocess,
    stop_child,
)
from cavia_jax.data.builder.runners import Runner, show_file_progress
from cavia_jax.data.builder.shards import hash_text
from cavia_jax.data.clip import Clip, Scene
from cavia_jax.data.record import Record, to_records
from cavia_jax.io.fingerprint import are_files_unchanged, compute_file_fingerprint
from cavia_jax.io.outputs import write_bytes_atomically

MAX_TASKS = 2**14

Row = dict[str, Any]


class FilterResult(NamedTuple):
    """The outcome for one candidate clip: a window of a video, or an animation of an asset."""

    clip: Clip | None  # None if it was dropped
    reasons: Sequence[str]
    measurements: dict[str, Any]
    not_run: dict[str, str]  # why each filter did not run, by its name


class FilterInput(Protocol):
    """A video or asset to filter. It must pickle, and its `repr` must determine its clips."""

    @property
    def source(self) -> str: ...

    @property
    def group(self) -> str:
        """The name shared by inputs that must get the same split."""

    @property
    def file(self) -> Path:
        """The file or directory that it is."""

    def list_files(self) -> list[Path]:
        """Returns the files and directories whose contents it reads. It raises no error."""

    def run_filters(self, is_requested: Callable[[int], bool]) -> Iterable[FilterResult | None]:
        """Yields each candidate's result in order; None may stand for one not requested."""


@dataclass(frozen=True)
class FilterRun:
    """The filtering of `inputs`, with its resumable state in `output_directory`."""

    inputs: Sequence[FilterInput]
    output_directory: Path
    settings: BuildSettings

    @property
    def state_directory(self) -> Path:
        return self.output_directory / store.WORK_DIRECTORY_NAME / FILTER_DIRECTORY_NAME

    @functools.cached_property
    def keys(self) -> list[str]:
        """For each input, a hash of its path and of the settings that determine its results."""
        return [hash_text(repr((self.settings.size, item)))[:24] for item in self.inputs]

    def run(
        self, runner: Runner, timeout: float, progress: bool = False, workers_per_input: int = 1
    ) -> None:
        """Filters the inputs that have no row yet, have changed, or failed.

        Args:
            runner: runs the tasks.
            timeout: the seconds allowed for each candidate.
            progress: whether to show progress bars.
            workers_per_input: the number of tasks that divide one input's candidates.
        """
        for _, row_file in self._pair_with_row_files():
            if _is_outdated(row_file):
                # The fingerprint goes last, so that an interruption here leaves no stale result.
                candidate_files = list(row_file.parent.glob(f"{row_file.stem}.*.*"))
                for stale_file in (*candidate_files, row_file, _get_sources_file(row_file)):
                    stale_file.unlink(missing_ok=True)
        jobs = [
            _Job(item, row_file, self.settings.size, timeout)
            for item, row_file in self._pair_with_row_files()
            if not row_file.exists()
        ]
        if not jobs:
            return
        self.state_directory.mkdir(exist_ok=True)
        progress_file = self.state_directory / "progress"
        progress_file.write_bytes(b"." * (len(self.inputs) - len(jobs)))
        jobs_per_task = math.ceil(len(jobs) / MAX_TASKS)
        row_tasks = [
            partial(_write_rows, jobs[start : start + jobs_per_task], progress_file)
            for start in range(0, len(jobs), jobs_per_task)
        ]
        try:
            if workers_per_input > 1:  # after these, `row_tasks` only have to write the rows
                candidates_file = self.state_directory / "candidates"
                partition_tasks = [
                    partial(_filter_partition, job, partition, workers_per_input, candidates_file)
                    for partition, job in itertools.product(range(workers_per_input), jobs)
                ]
                with show_file_progress([candidates_file], None, "Examining", "clips", progress):
                    runner(partition_tasks)
            input_count = len(self.inputs)
            with show_file_progress([progress_file], input_count, "Examining", "files", progress):
                runner(row_tasks)
        finally:
            stop_child()

    def read_rows(self) -> Iterator[Row]:
        """Yields each input's row of the report, in order. A copy of another has no clips."""
        for _, row_file in self._pair_with_row_files():
            row = json.loads(row_file.read_bytes())
            original = self._originals_by_row_file.get(row_file)
            yield _reject_duplicate(row, original) if original else row

    @functools.cached_property
    def _originals_by_row_file(self) -> dict[Path, str]:
        """For each accepted input with the contents of a shorter-named one, that one's source.

        Keeping both could put the same frames into the training and the test split.
        """
        sources_by_contents: dict[str, str] = {}
        originals = {}
        pairs = sorted(self._pair_with_row_files(), key=lambda pair: len(pair[0].file.name))
        for item, row_file in pairs:
            if json.loads(row_file.read_bytes())["kept"]:
                _, fingerprint = json.loads(_get_sources_file(row_file).read_bytes())
                source = sources_by_contents.setdefault(fingerprint["contents"], item.source)
                if source != item.source:
                    originals[row_file] = source
        return originals

    def list_scenes(self) -> Iterator[Scene]:
        """Yields a scene for each accepted clip."""
        for (item, file), row in zip(self._pair_with_row_files(), self.read_rows(), strict=True):
            for index, candidate in enumerate(row["measurements"]):
                if "clip" in candidate:
                    clip_file = _get_candidate_file(file, index, "clip")
                    read = partial(_read_clip, clip_file)
                    yield Scene(candidate["clip"], read, group=item.group, files=[clip_file])

    def _pair_with_row_files(self) -> Iterator[tuple[FilterInput, Path]]:
        for item, key in zip(self.inputs, self.keys, strict=True):
            yield item, self.state_directory / key[:2] / f"{key}.json"


def _reject_duplicate(row: Row, original_source: str) -> Row:
    """Returns `row` with its accepted candidates rejected as duplicates of `original_source`."""
    for candidate in row["measurements"]:
        if candidate.pop("clip", None):
            candidate["reasons"] = ["duplicate"]
    return row | {"kept": False, "reasons": ["duplicate"], "duplicate_of": original_source}


def _get_sources_file(row_file: Path) -> Path:
    """Returns the file with the paths and fingerprint of the input whose row is `row_file`."""
    return row_file.with_suffix(".sources")


def _is_outdated(row_file: Path) -> bool:
    """Returns whether the input of `row_file` has changed, or failed and may have been fixed."""
    if not _get_sources_file(row_file).exists():
        return False
    if row_file.exists() and "error" in json.loads(row_file.read_bytes()):
        return True
    paths, fingerprint = json.loads(_get_sources_file(row_file).read_bytes())
    return not are_files_unchanged(fingerprint, map(Path, paths))


def _record_sources(job: "_Job") -> None:
    """Stores the paths and fingerprint of the input of `job`, before its first result."""
    if not (file := _get_sources_file(job.row_file)).exists():
        paths = job.item.list_files()
        _write_result_file(
            file, json.dumps([[*map(str, paths)], compute_file_fingerprint(paths)]).encode()
        )


class _Job(NamedTuple):
    """One input to filter, and the file for its row."""

    item: FilterInput
    row_file: Path
    size: tuple[int, int]
    timeout: float


def _write_rows(jobs: Sequence[_Job], progress_file: Path) -> None:
    """Filters each of `jobs`, writes its row, and counts it in `progress_file`."""
    for job in jobs:
        if not job.row_file.exists():  # Beam repeats a task whose worker was lost
            _write_result_file(job.row_file, json.dumps(_build_row(job)).encode())
            _increment_progress(progress_file)


def _filter_partition(job: _Job, partition: int, partition_count: int, progress_file: Path) -> None:
    """Filters one `partition` of the candidates of `job`, and counts each in `progress_file`."""
    with contextlib.suppress(SubprocessError):  # it recurs in `_build_row`, which reports it
        for _ in _filter_candidates(job, partition, partition_count):
            _increment_progress(progress_file)


def _increment_progress(progress_file: Path) -> None:
    """Appends one byte to `progress_file`, whose size is the count of finished items."""
    with progress_file.open("ab") as file:
        file.write(b".")


def _build_row(job: _Job) -> Row:
    """Filters the remaining candidates of `job`, and returns its row of the report.

    Clips that precede a failure are kept: most of a truncated download is usable.
    """

    def list_result_files() -> list[Path]:
        files = (_get_candidate_file(job.row_file, index, "json") for index in itertools.count())
        return list(itertools.takewhile(Path.exists, files))

    row: Row = {"source": job.item.source, "kept": False, "reasons": [], "not_run": {}}
    failure_reasons = []
    try:
        if not _get_candidate_file(job.row_file, len(list_result_files()), "end").exists():
            list(_filter_candidates(job))
    except SubprocessError as error:
        failure_reasons = ["timeout" if isinstance(error, SubprocessTimeoutError) else "error"]
        row["error"] = error.format_with_hint()
    candidates = []
    for result_file in list_result_files():
        candidate, not_run = json.loads(result_file.read_bytes())
        candidates.append(candidate)
        row["kept"] |= "clip" in candidate
        row["reasons"] += candidate["reasons"]
        row["not_run"] |= not_run
    row["reasons"] = [] if row["kept"] else list(dict.fromkeys(row["reasons"] + failure_reasons))
    return row | {"measurements": candidates}


def _filter_candidates(job: _Job, partition: int = 0, partition_count: int = 1) -> Iterator[int]:
    """Writes the missing results of one `partition` of the candidates, and yields their indices."""
    _record_sources(job)
    is_pending = partial(_is_pending, job.row_file, partition, partition_count)
    index = -1
    results = iterate_in_subprocess(
        partial(_encode_results, job.item, is_pending, job.size), job.timeout
    )
    for index, (record, result_json) in enumerate(results):
        if record:
            _write_result_file(
                _get_candidate_file(job.row_file, index, "clip"), schema.serialize(record)
            )
        if result_json:
            _write_result_file(_get_candidate_file(job.row_file, index, "json"), result_json)
            yield index
    _write_result_file(_get_candidate_file(job.row_file, index + 1, "end"), b"")


def _is_pending(row_file: Path, partition: int, partition_count: int, index: int) -> bool:
    """Returns whether candidate `index` is in `partition` and has no result file yet."""
    return (
        index % partition_count == partition
        and not _get_candidate_file(row_file, index, "json").exists()
    )


def _encode_results(
    item: FilterInput, is_pending: Callable[[int], bool], size: tuple[int, int]
) -> Iterator[tuple[Record | None, bytes | None]]:
    """Yields (record, JSON result) for each candidate of `item`, with frames fitted to `size`.

    The record is None for a rejected candidate, and both are None for a skipped one.
    """
    for index, result in enumerate(item.run_filters(is_pending)):
        if result is None:
            yield None, None
            continue
        record = None
        candidate = {"reasons": result.reasons, **result.measurements}
        if result.clip:
            candidate["clip"] = f"{item.source}#{index}" if index else item.source
            [record] = to_records(result.clip, candidate["clip"], size, max_frames=2**31)
        yield record, json.dumps([candidate, result.not_run]).encode()


def _get_candidate_file(row_file: Path, index: int, suffix: str) -> Path:
    """Returns the path of the file with `suffix` for the candidate at `index`."""
    return row_file.with_suffix(f".{index}.{suffix}")


def _read_clip(file: Path) -> list[Any]:
    return [schema.deserialize(file.read_bytes())]


def _write_result_file(file: Path, contents: bytes) -> None:
    """Writes `file` atomically, because a Beam runner may run one input twice concurrently."""
    file.parent.mkdir(exist_ok=True)
    write_bytes_atomically(file, contents)
